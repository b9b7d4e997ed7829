"""What the connector refuses in an engine's configuration, and the two values it sets."""

import logging
from collections.abc import Sequence
from typing import Any

from vllm_kvplug.engines.vllm.compat import EngineGroup, mislabels_mid_block_states
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.projection.geometry import GroupKind

logger = logging.getLogger(__name__)


def refuse_unsupported(vllm_config: Any, groups: Sequence[EngineGroup]) -> None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    bidirectional = (
        model.is_diffusion
        or getattr(model.hf_config, "is_causal", True) is False
        or "prefix_lm" in str(vllm_config.scheduler_config.scheduler_cls)
        or any(getattr(spec, "non_causal", False) for g in groups for spec in g.specs.values())
    )
    unit = vllm_config.cache_config.prefix_match_unit
    checkpoints_inside_blocks = any(
        group.checkpoints_in_kernel and unit and unit < group.block_size for group in groups
    )
    refusals = {
        "a model whose tokens attend to later ones": bidirectional,
        "prefill context parallelism; set --prefill-context-parallel-size 1": (
            parallel.prefill_context_parallel_size > 1
        ),
        "a scheduler on every rank; choose another --distributed-executor-backend": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        "--prefix-match-unit with this model on this vLLM, which then caches wrong states; "
        "leave it out, or install vLLM 0.35": (
            checkpoints_inside_blocks and mislabels_mid_block_states()
        ),
    }
    for what, applies in refusals.items():
        if applies:
            raise ConfigError(f"kvplug does not support {what}")


def prepare_scheduler(vllm_config: Any, groups: Sequence[EngineGroup]) -> None:
    """Call while the scheduler is being constructed, before it reads these."""
    transfer, cache = vllm_config.kv_transfer_config, vllm_config.cache_config
    if transfer.kv_load_failure_policy != "recompute":
        transfer.kv_load_failure_policy = "recompute"
        logger.info("kvplug set kv_load_failure_policy to recompute: a failed load is a miss")

    if not any(group.kind is GroupKind.STATE for group in groups):
        return
    if cache.enable_prefix_caching:
        # Otherwise the CPU platform resets the block size once the engine is up. Steps would end
        # off the real grid, and vLLM would cache states under positions that they are not from.
        cache.user_specified_block_size = True
