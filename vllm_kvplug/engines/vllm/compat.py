"""All that differs between vLLM versions, found by feature."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched import output

from vllm_kvplug.errors import ConfigError, GeometryError
from vllm_kvplug.projection.geometry import GroupKind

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

    kind: GroupKind
    specs: dict[str, Any]
    """By layer name. Empty on a pipeline stage that holds none of the group's layers."""
    block_size: int
    """Before DCP."""
    dcp_sharded: bool
    window_tokens: int = 0
    checkpoints_in_kernel: bool = False
    """Whether a prefill step can leave a state from before its end."""


def read_groups(kv_cache_config: Any) -> list[EngineGroup]:
    return [_read_group(*indexed) for indexed in enumerate(kv_cache_config.kv_cache_groups)]


def lookahead_tokens(vllm_config: Any) -> int:
    """How many tokens past a position a draft layer's KV depends on."""
    hashed: int = getattr(vllm_config, "num_hash_lookahead_tokens", 0)
    return max(int(vllm_config.num_prefill_lookahead_tokens), hashed)


def mislabels_mid_block_states() -> bool:
    """Whether a step that starts inside a block, and leaves an in-kernel checkpoint, can make vLLM
    cache the state that it started from as the one at that block's end."""
    since_fixed = ("_record_mid_block_states", "Params")
    return not any(hasattr(managers.MambaManager, name) for name in since_fixed)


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


def _read_group(index: int, group: Any) -> EngineGroup:
    if hasattr(group, "manager_config"):
        manager, policy, shape = group.manager_cls, group.manager_config.params, group
        specs = dict(group.kv_cache_specs)
    else:
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", None)
        policy = shape = next(iter(by_layer.values())) if by_layer else group.kv_cache_spec
        specs = {name: by_layer[name] if by_layer else shape for name in group.layer_names}
        manager = _manager_of(shape)

    # Exact classes: subclasses of these keep other things in their blocks.
    kind = {
        managers.FullAttentionManager: GroupKind.FULL,
        managers.SlidingWindowManager: GroupKind.WINDOW,
        managers.MambaManager: GroupKind.STATE,
    }.get(manager)
    replayed = kind is GroupKind.WINDOW and not shape.prefix_cacheable
    if kind is None or replayed or group.host_resident or not group.enable_kv_transfer:
        raise GeometryError(
            f"group {index} ({manager.__name__}, blocks of {shape.block_size:,} tokens) is a kind "
            "of cache that kvplug cannot restore; it knows full attention, sliding windows and "
            "recurrent states. Where the model allows it, --disable-hybrid-kv-cache-manager "
            "turns local attention into full attention"
        )
    window_tokens = 0
    if kind is GroupKind.WINDOW:
        window_tokens = policy.sliding_window - 1 + policy.extra_retained_tokens
    checkpoints = getattr(policy, "num_prefill_checkpoint_blocks", 0) > 0
    return EngineGroup(kind, specs, shape.block_size, shape.dcp_sharded, window_tokens, checkpoints)


def _manager_of(spec: Any) -> Any:
    if find_spec("vllm.v1.kv_cache_spec_registry") is None:
        raise ConfigError(f"vLLM {vllm.__version__} describes its cache groups in an unknown way")
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    return KVCacheSpecRegistry.get_manager_class(spec) or type(spec)
