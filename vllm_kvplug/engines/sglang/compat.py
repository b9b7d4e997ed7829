"""Where SGLang's linker interface falls short, and what is done about it here and nowhere else.

A linker is given page hashes and slots, with no position, parent or request. Chains and chunks
need all three, and they are arguments of the SGLang methods that call the linker. So they are
read from the call stack.

A linker also has no say in where a prefill step ends, which is where SGLang keeps a state or a
window. So one method of the scheduler is wrapped: see `offer_prefill_cuts`.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import sglang
from sglang.srt.mem_cache.unified_cache.linker_attachment import LinkerAttachment
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from vllm_kvplug.errors import ConfigError

logger = logging.getLogger(__name__)

TESTED_VERSION = "1.0.1"


class Argument:
    """One parameter of one of SGLang's methods."""

    def __init__(self, owner: type, method: str, name: str) -> None:
        function: Callable[..., object] | None = getattr(owner, method, None)
        if function is None or name not in inspect.signature(function).parameters:
            raise ConfigError(
                f"SGLang {sglang.__version__} has no {owner.__name__}.{method}({name}); "
                f"kvplug works with SGLang {TESTED_VERSION}"
            )
        self._code, self._name = inspect.unwrap(function).__code__, name

    def get(self) -> Any:
        """Its value in the innermost call that is running on this thread, or None."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not self._code:
            frame = frame.f_back
        return None if frame is None else frame.f_locals[self._name]


LOOKUP_REQUEST = Argument(UnifiedCacheLinkerWrapper, "prefetch", "req")
INSERTING_REQUEST = Argument(UnifiedRadixCache, "checkpoint_into_tree", "req")
OFFLOADED_NODE = Argument(UnifiedCacheLinkerWrapper, "_offload_node", "node_id")
PUBLISHED_NODE = Argument(UnifiedCacheLinkerWrapper, "publish_inserted_kv", "node_id")
LAUNCH = Argument(LinkerAttachment, "launch", "self")
REATTACHMENT = Argument(LinkerAttachment, "attach", "self")


def radix_cache() -> Any:
    """The cache that the linker under construction is for."""
    if (attachment := LAUNCH.get() or REATTACHMENT.get()) is None:
        raise ConfigError("KVPlugLinker is built by SGLang; `kvplug flags sglang` prints its flags")
    return attachment._cache


ChooseCut = Callable[[Any, range], int | None]
"""Given a request and the tokens of its next prefill step, how many to compute; None for all."""

_CUT_PARAMETERS = ["self", "req", "prefix_len", "chunk_limit", "cut_alignment"]
_cut_choosers = WeakKeyDictionary[object, ChooseCut]()


def offer_prefill_cuts(linker: object, choose: ChooseCut) -> None:
    """Let `choose` shorten prefill steps, in the scheduler whose cache `linker` is attached to.

    SGLang asks `PrefillAdder._mamba_branch_cut` whether to end a step at a branch of its tree, and
    runs the rest as a chunked prefill. The wrapper only ever gives an earlier answer.
    """
    _cut_choosers[linker] = choose
    _wrap_branch_cut()


@functools.cache
def _wrap_branch_cut() -> None:
    try:
        from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

        branch_cut = PrefillAdder._mamba_branch_cut
    except (ImportError, AttributeError):
        branch_cut = None
    if branch_cut is None or list(inspect.signature(branch_cut).parameters) != _CUT_PARAMETERS:
        logger.warning(
            "SGLang %s lacks the PrefillAdder._mamba_branch_cut of %s, so kvplug cannot end a "
            "prefill step at a message. Fewer chats will hit.",
            sglang.__version__,
            TESTED_VERSION,
        )
        return

    @functools.wraps(branch_cut)
    def earlier_cut(
        self: Any, req: Any, *, prefix_len: int, chunk_limit: int | None, cut_alignment: int
    ) -> int | None:
        theirs: int | None = branch_cut(
            self, req, prefix_len=prefix_len, chunk_limit=chunk_limit, cut_alignment=cut_alignment
        )
        attached = getattr(self.tree_cache, "linker", None)
        choose = _cut_choosers.get(attached.cache_linker) if attached else None
        if choose is None or chunk_limit is None or not _may_cut(self, req):
            return theirs
        stop = min(prefix_len + (theirs or chunk_limit), len(req.full_untruncated_fill_ids))
        ours = choose(req, range(prefix_len, stop))
        return ours if ours and ours % cut_alignment == 0 else theirs

    PrefillAdder._mamba_branch_cut = earlier_cut


def _may_cut(adder: Any, req: Any) -> bool:
    """Whether chunked prefill is on, attention is causal, and the tree will take the step."""
    is_causal = adder.dllm_config is None and req.bidir_prefix_len < 0
    return adder.rem_chunk_tokens is not None and is_causal and not req.skip_radix_cache_insert


def warn_if_untested() -> None:
    if sglang.__version__ != TESTED_VERSION:
        logger.warning(
            "kvplug is tested with SGLang %s, not %s", TESTED_VERSION, sglang.__version__
        )
