"""The differences between vLLM versions, detected by feature, and the methods that we wrap."""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched import output

from vllm_kvplug.engines.vllm.interfaces import KVCacheManager, VllmRequest
from vllm_kvplug.errors import ConfigError, GeometryError
from vllm_kvplug.projection.kinds import (
    ChunkedLocalAttention,
    FullAttention,
    Group,
    RecurrentState,
    ReplayedWindow,
    RingBuffer,
    SlidingWindow,
)

logger = logging.getLogger(__name__)

TESTED_VERSIONS = ("0.32", "0.35")
_NEEDED = (
    (base, "CacheHitSource"),
    (base, "KVConnectorHandshakeMetadata"),
    (base, "KVConnectorTransferResults"),
    (base, "KVConnectorWorkerMetadata"),
    (base, "SupportsHMA"),
    (base.KVConnectorBase_V1, "bind_kv_cache_manager"),
    (base.KVConnectorBase_V1, "get_loaded_kv_cache_group_ids"),
    (base.KVConnectorBase_V1, "has_pending_push_work"),
    (base.KVConnectorBase_V1, "set_xfer_handshake_metadata_pp_aware"),
    (output, "KVConnectorBlockState"),
)
# By exact class: subclasses of these keep other things in their blocks.
_KINDS: dict[str, type[Group]] = {
    "ChunkedLocalAttentionManager": ChunkedLocalAttention,
    "CircularBufferManager": RingBuffer,
    "DFlashSlidingWindowManager": SlidingWindow,
    "FullAttentionManager": FullAttention,
    "MambaManager": RecurrentState,
    "SlidingWindowManager": SlidingWindow,
}
_STEP_END = "kvplug_step_end"
_PAUSED = "kvplug_is_paused"
_JOIN = "kvplug_join"
_RELEASE_PARAMETERS = ["request_id", "processed_computed_tokens", "num_prompt_tokens"]


def require_hooks() -> None:
    """Refuse a vLLM that lacks a hook we rely on."""
    if missing := [name for owner, name in _NEEDED if not hasattr(owner, name)]:
        raise ConfigError(
            f"vLLM {vllm.__version__} lacks {', '.join(missing)}; "
            f"install vLLM {' or '.join(TESTED_VERSIONS)}"
        )


def warn_if_untested() -> None:
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        logger.warning(
            "kvplug is tested on vLLM %s, not %s", " and ".join(TESTED_VERSIONS), vllm.__version__
        )


@dataclass(frozen=True, slots=True)
class EngineGroup:
    """One of vLLM's KV cache groups, as this process sees it."""

    kind: type[Group]
    specs: dict[str, Any]
    """By layer name. Empty on a pipeline stage that holds none of the group's layers."""
    block_size: int
    """Tokens per block on one DCP rank."""
    dcp_sharded: bool
    window_tokens: int = 0
    checkpoints_in_kernel: bool = False
    """Whether a prefill step can leave a state from before its end."""
    only_at_step_ends: bool = False
    """Whether vLLM gives it blocks only for the window before each step's end, as a DFlash or
    DSpark drafter reads no other."""


def read_groups(kv_cache_config: Any) -> list[EngineGroup]:
    return [_read_group(*indexed) for indexed in enumerate(kv_cache_config.kv_cache_groups)]


def lookahead_tokens(vllm_config: Any) -> int:
    """How many tokens past a position a draft layer's KV depends on."""
    return max(int(vllm_config.num_prefill_lookahead_tokens), hashed_lookahead_tokens(vllm_config))


def hashed_lookahead_tokens(vllm_config: Any) -> int:
    """How many tokens past a block vLLM's hash of it covers."""
    return getattr(vllm_config, "num_hash_lookahead_tokens", 0)


def mislabels_mid_block_states() -> bool:
    """Whether a step that starts inside a block, and leaves an in-kernel checkpoint, can make vLLM
    cache the state that it started from as the one at that block's end."""
    since_fixed = ("_record_mid_block_states", "Params")
    return not any(hasattr(managers.MambaManager, name) for name in since_fixed)


def step_tokens_taken_for_decoding(vllm_config: Any) -> int | None:
    """The length of a prefill step that this engine would run as a speculative decode, if any.

    The V1 model runner picks its full CUDA graph by a batch's shape alone, and that graph reads
    stale state indices for a prefill.
    """
    graphs = vllm_config.compilation_config.cudagraph_mode
    by_shape = not getattr(vllm_config, "use_v2_model_runner", True)
    drafts: int = vllm_config.num_speculative_tokens
    return 1 + drafts if drafts and by_shape and graphs and graphs.has_full_cudagraphs() else None


def may_reuse(request: Any) -> bool:
    """False where the request needs its prompt computed, as for prompt log-probabilities."""
    if hasattr(request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def drafter(vllm_config: Any) -> Any | None:
    """The model config of a drafter with weights of its own, whose KV is cached too."""
    speculative = vllm_config.speculative_config
    draft = speculative.draft_model_config if speculative else None
    return None if draft is vllm_config.model_config else draft


def hook_step_ends(
    vllm_config: Any, manager: KVCacheManager, step_end: Callable[[VllmRequest, range, range], int]
) -> bool:
    """Let `step_end` say where each prefill step of this engine ends. False if vLLM cannot.

    No connector hook does that, so this wraps `Scheduler._reserve_prefill_lookahead`, which
    sets a step's final length for waiting and running requests, with or without prefix caching.
    `step_end` gets the request, the tokens that vLLM gave that method, and those that it kept.
    """
    name, scheduling = "_reserve_prefill_lookahead", vllm_config.scheduler_config
    owner = next((cls for cls in scheduling.get_scheduler_cls().__mro__ if name in vars(cls)), None)
    if owner is None or not scheduling.enable_chunked_prefill:
        logger.warning(
            "kvplug cannot end a prefill step where it needs a state (%s), so chats resume only "
            "at vLLM's own checkpoints and at the end of a reply",
            "chunked prefill is off" if owner else f"vLLM's scheduler has no {name}",
        )
        return False
    # A connector is never given its scheduler, but they share the cache manager.
    setattr(manager, _STEP_END, step_end)
    if not hasattr(original := getattr(owner, name), _STEP_END):
        setattr(owner, name, _with_step_end(original))
    return True


def set_paused(request: VllmRequest, is_paused: bool) -> None:
    """A paused request keeps its blocks, but gets no step. It needs `hook_step_ends`."""
    setattr(request, _PAUSED, is_paused)


def _with_step_end(original: Callable[[Any, Any, int, int], int]) -> Callable[..., int]:
    @functools.wraps(original)
    def wrapper(
        self: Any, request: VllmRequest, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        if getattr(request, _PAUSED, False):
            return 0
        # This runs per request and step. vLLM never shortens a decode, so we skip the call.
        if num_new_tokens > 0 and num_computed_tokens >= request.num_tokens - 1:
            return num_new_tokens
        start = num_computed_tokens
        kept = original(self, request, start, num_new_tokens)
        step_end = getattr(self.kv_cache_manager, _STEP_END, None)
        if step_end is None or start >= request.num_tokens - 1:
            return kept
        budgeted = range(start, start + num_new_tokens)
        return int(step_end(request, budgeted, range(start, start + kept))) - start

    setattr(wrapper, _STEP_END, True)
    return wrapper


def hook_block_release(manager: KVCacheManager, block_tokens: int, unsettled_tokens: int) -> None:
    """Make a decoding request keep the state and windows of the last block boundary that it passed
    at least `unsettled_tokens` ago, since its reply may end at any step and be stored there.

    vLLM frees them as soon as a request has moved on. This wraps `remove_skipped_blocks` on the
    engine's own coordinator, so the blocks stay the request's, and a preemption frees them.
    """
    coordinator = manager.coordinator
    original = getattr(coordinator, "remove_skipped_blocks", None)
    if original is None or list(inspect.signature(original).parameters) != _RELEASE_PARAMETERS:
        logger.warning(
            "kvplug does not know this vLLM's remove_skipped_blocks, so a reply that ends under "
            "speculation, by a stop string or by an abort may be recomputed on the next turn"
        )
        return

    def wrapper(
        request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        position = processed_computed_tokens
        if num_prompt_tokens is not None and position > num_prompt_tokens:
            # This runs per request and step, so it calls no function, not even `max`.
            position = (position - unsettled_tokens) // block_tokens * block_tokens
            position = position if position > num_prompt_tokens else num_prompt_tokens
        original(request_id, position, num_prompt_tokens)

    coordinator.remove_skipped_blocks = wrapper


def hook_multi_connector() -> None:
    """Have each `MultiConnector` call `kvplug_join` on its child of ours, if it has one.

    A child is given a copy of the config and never its parent, so this wraps the constructor.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    original = MultiConnector.__init__
    if hasattr(original, _JOIN):
        return
    if "vllm_config" not in inspect.signature(original).parameters or not hasattr(
        MultiConnector, "sub_connectors"
    ):
        logger.warning("kvplug does not know this vLLM's MultiConnector, and may not work in one")
        return

    @functools.wraps(original)
    def wrapper(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        original(self, vllm_config, *args, **kwargs)
        for child in self.sub_connectors:
            if join := getattr(child, _JOIN, None):
                join(self, vllm_config)

    setattr(wrapper, _JOIN, True)
    MultiConnector.__init__ = wrapper


def limits_hits_to_routed_experts() -> bool:
    """Whether vLLM refuses an external hit on tokens whose routed experts it has not kept."""
    from vllm.v1.core.sched import scheduler

    return hasattr(getattr(scheduler, "AuxOutputSchedulerConnector", None), "cap_external_hit")


def _read_group(index: int, group: Any) -> EngineGroup:
    if hasattr(group, "manager_config"):
        manager, policy, shape = group.manager_cls, group.manager_config.params, group
        specs = dict(group.kv_cache_specs)
    else:
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", None)
        policy = shape = next(iter(by_layer.values())) if by_layer else group.kv_cache_spec
        specs = {name: by_layer[name] if by_layer else shape for name in group.layer_names}
        manager = _manager_of(shape)

    name = manager.__name__
    kind = _KINDS.get(name) if manager is getattr(managers, name, None) else None
    if kind is SlidingWindow and not shape.prefix_cacheable:
        kind = ReplayedWindow
    if kind is None or group.host_resident or not group.enable_kv_transfer:
        raise GeometryError(
            f"group {index} ({name}, blocks of {shape.block_size:,} tokens) is a kind of cache "
            "that kvplug cannot restore; it knows full, windowed and chunked local attention, "
            "recurrent states and ring buffers. Serve this model without --kv-transfer-config"
        )
    window_tokens = 0
    if kind is SlidingWindow:
        window_tokens = policy.sliding_window - 1 + policy.extra_retained_tokens
    elif kind is ChunkedLocalAttention:
        window_tokens = policy.attention_chunk_size
    return EngineGroup(
        kind,
        specs,
        shape.block_size,
        shape.dcp_sharded,
        window_tokens,
        checkpoints_in_kernel=getattr(policy, "num_prefill_checkpoint_blocks", 0) > 0,
        only_at_step_ends=hasattr(policy, "tail_tokens"),
    )


def _manager_of(spec: Any) -> Any:
    if find_spec("vllm.v1.kv_cache_spec_registry") is None:
        raise ConfigError(f"vLLM {vllm.__version__} describes its cache groups in an unknown way")
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    return KVCacheSpecRegistry.get_manager_class(spec) or type(spec)
