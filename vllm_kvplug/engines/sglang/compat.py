"""The hooks that supply what SGLang's linker interface lacks.

A linker is given page hashes and slots, but no position, parent, request or cache. Those are
arguments of the SGLang methods that call it, so `AROUND` hooks put them in context variables.
A linker also cannot end a prefill step, which is where SGLang keeps a state or a window: see
`hook_prefill_cuts`.

The hooks go through SGLang's plugin registry when the linker is built, and not from an entry point.
So a server without our linker gets none, and `SGLANG_PLUGINS` cannot filter them out.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import sglang
from sglang.srt.mem_cache.unified_cache.linker_attachment import LinkerAttachment
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.plugins.hook_registry import HookRegistry, HookType, plugin_hook

from vllm_kvplug.engines.sglang.interfaces import RadixCache, Req
from vllm_kvplug.errors import ConfigError

logger = logging.getLogger(__name__)

TESTED_VERSION = "1.0.1"
_HOOKED = "kvplug_hooked"

LOOKUP_REQUEST = ContextVar[Req]("kvplug_lookup_request")
INSERTING_REQUEST = ContextVar[Req | None]("kvplug_inserting_request", default=None)
NODE = ContextVar[int]("kvplug_node")
"""The node that is being offloaded or published."""
REATTACHMENT = ContextVar[object]("kvplug_reattachment", default=None)
"""Set while SGLang builds a linker for a server that is already running."""

Hook = Callable[..., Any]


def install_hooks() -> None:
    """Refuse an SGLang that lacks one of the methods, and warn of an untested one."""
    wrapper = UnifiedCacheLinkerWrapper
    for owner, method, parameter, hook in (
        (UnifiedRadixCache, "init_cache_linker", "cache_linker", _give_cache),
        (UnifiedRadixCache, "checkpoint_into_tree", "req", _exposes(INSERTING_REQUEST, "req")),
        (wrapper, "prefetch", "req", _exposes(LOOKUP_REQUEST, "req")),
        (wrapper, "_offload_node", "node_id", _exposes(NODE, "node_id")),
        (wrapper, "publish_inserted_kv", "node_id", _exposes(NODE, "node_id")),
        (LinkerAttachment, "attach", "", _exposes(REATTACHMENT, "")),
    ):
        if not _hook(owner, method, parameter.split(), hook):
            raise ConfigError(
                f"kvplug cannot hook {owner.__name__}.{method}({parameter}) in SGLang "
                f"{sglang.__version__}; it works with SGLang {TESTED_VERSION}"
            )
    if sglang.__version__ != TESTED_VERSION:
        logger.warning(
            "kvplug is tested with SGLang %s, not %s", TESTED_VERSION, sglang.__version__
        )


@functools.cache
def hook_prefill_cuts() -> None:
    """Let the linker's `kvplug_cut` shorten prefill steps.

    SGLang asks `PrefillAdder._mamba_branch_cut` whether to end a step at a branch of its tree, and
    runs the rest as a chunked prefill. The hook only ever gives an earlier answer.
    """
    try:
        from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
    except ImportError:
        PrefillAdder = object
    parameters = ["req", "prefix_len", "chunk_limit", "cut_alignment"]
    if not _hook(PrefillAdder, "_mamba_branch_cut", parameters, _cut_earlier):
        logger.warning(
            "SGLang %s lacks the PrefillAdder._mamba_branch_cut of %s, so kvplug cannot end a "
            "prefill step at a message. Fewer chats will hit.",
            sglang.__version__,
            TESTED_VERSION,
        )


def _hook(owner: type, method: str, parameters: list[str], hook: Hook) -> bool:
    """Hook a method whose parameters after `self` start with these, once. False if we cannot."""
    original = getattr(owner, method, None)
    if original is None or hasattr(original, _HOOKED):
        return original is not None
    if list(inspect.signature(original).parameters)[1 : 1 + len(parameters)] != parameters:
        return False
    # The registry skips a target that it has already patched for a plugin. Plugins spell targets
    # with dots alone, so with a colon ours is a new one, and wraps theirs.
    plugin_hook(f"{owner.__module__}:{owner.__name__}.{method}", HookType.AROUND)(hook)
    HookRegistry.apply_hooks()
    if (hooked := getattr(owner, method)) is not original:
        setattr(hooked, _HOOKED, True)
    return hooked is not original


def _exposes(variable: ContextVar[Any], parameter: str) -> Hook:
    """A hook that sets `variable` to a method's first argument, or to `self` if it has none."""

    def hook(original: Hook, self: object, *args: Any, **kwargs: Any) -> Any:
        token = variable.set(args[0] if args else kwargs.get(parameter, self))
        try:
            return original(self, *args, **kwargs)
        finally:
            variable.reset(token)

    return hook


def _give_cache(original: Hook, cache: RadixCache, cache_linker: object, **kwargs: Any) -> Any:
    if attach := getattr(cache_linker, "kvplug_attach", None):
        attach(cache)
    return original(cache, cache_linker, **kwargs)


def _cut_earlier(original: Hook, adder: Any, req: Req, **step: Any) -> int | None:
    theirs: int | None = original(adder, req, **step)
    wrapper = getattr(adder.tree_cache, "linker", None)
    cut = getattr(wrapper.cache_linker, "kvplug_cut", None) if wrapper else None
    if cut is None or step["chunk_limit"] is None or not _may_cut(adder, req):
        return theirs
    start = step["prefix_len"]
    stop = min(start + (theirs or step["chunk_limit"]), len(req.full_untruncated_fill_ids))
    ours: int | None = cut(req, range(start, stop))
    return ours if ours and ours % step["cut_alignment"] == 0 else theirs


def _may_cut(adder: Any, req: Req) -> bool:
    """Whether chunked prefill is on, attention is causal, and the tree will take the step."""
    is_causal = adder.dllm_config is None and req.bidir_prefix_len < 0
    return adder.rem_chunk_tokens is not None and is_causal and not req.skip_radix_cache_insert
