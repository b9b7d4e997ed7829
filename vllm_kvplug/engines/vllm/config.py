"""What the connector refuses in an engine's configuration, and the two values it sets."""

import logging
from collections.abc import Sequence
from typing import Any

from vllm import envs
from vllm.platforms import CpuArchEnum, current_platform

from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.errors import ConfigError

logger = logging.getLogger(__name__)

_PREFIX_LM_LAYER = "PrefillPrefixLMAttention"
_NOT_BATCH_INVARIANT = ("FLASHINFER", "TRITON_MLA")


def refuse_unsupported(vllm_config: Any, groups: Sequence[EngineGroup]) -> None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    layers = vllm_config.compilation_config.static_forward_context.values()  # Only in a worker.
    bidirectional = (
        model.is_diffusion
        or getattr(model.hf_config, "is_causal", True) is False
        or "prefix_lm" in str(vllm_config.scheduler_config.scheduler_cls)
        or any(getattr(spec, "non_causal", False) for g in groups for spec in g.specs.values())
        or any(cls.__name__ == _PREFIX_LM_LAYER for layer in layers for cls in type(layer).__mro__)
    )
    unit = vllm_config.cache_config.prefix_match_unit
    checkpoints_inside_blocks = any(
        group.checkpoints_in_kernel and unit and unit < group.block_size for group in groups
    )
    refusals = {
        "a model whose tokens attend to later ones": bidirectional,
        **_no_partial_prefill(vllm_config),
        "prefill context parallelism; set --prefill-context-parallel-size 1": (
            parallel.prefill_context_parallel_size > 1
        ),
        "a scheduler on every rank; choose another --distributed-executor-backend": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        "--prefix-match-unit with this model on this vLLM, which then caches wrong states; "
        "leave it out, or install vLLM 0.35": (
            checkpoints_inside_blocks and compat.mislabels_mid_block_states()
        ),
    }
    for what, applies in refusals.items():
        if applies:
            raise ConfigError(f"kvplug does not support {what}")


def _no_partial_prefill(vllm_config: Any) -> dict[str, bool]:
    """Where vLLM turns its own prefix cache off, since it cannot start a prefill in the middle."""
    model, aux_output = vllm_config.model_config, getattr(vllm_config, "aux_output_config", None)
    pooler = model.pooler_config
    pooling = f"{pooler.seq_pooling_type}/{pooler.tok_pooling_type}" if pooler else ""
    whole_prompts_on_a_cpu = (
        current_platform.is_cpu() and not vllm_config.scheduler_config.enable_chunked_prefill
    )
    backends = (
        layer.attn_backend.get_name()
        for layer in vllm_config.compilation_config.static_forward_context.values()
        if hasattr(layer, "attn_backend")
    )
    return {
        f"{pooling} pooling with this model, which needs every token of a prompt computed in one "
        "step, so that no cache can help; leave out --kv-transfer-config": (
            pooler is not None and not model.is_chunked_prefill_supported
        ),
        "MLA on this CPU, or a RISC-V CPU, where vLLM computes a prompt only from its start": (
            whole_prompts_on_a_cpu
            and (model.use_mla or current_platform.get_cpu_architecture() is CpuArchEnum.RISCV)
        ),
        f"VLLM_BATCH_INVARIANT with {' or '.join(_NOT_BATCH_INVARIANT)}, where a hit changes the "
        "result; choose another --attention-backend": (
            bool(envs.VLLM_BATCH_INVARIANT) and any(b in _NOT_BATCH_INVARIANT for b in backends)
        ),
        "--enable-return-routed-experts on this vLLM, which has no experts to return for loaded "
        "tokens; install vLLM 0.35": (
            bool(aux_output and aux_output.enabled) and not compat.limits_hits_to_routed_experts()
        ),
    }


def recompute_failed_loads(vllm_config: Any) -> None:
    """Call while the scheduler is being constructed, before it reads the policy."""
    transfer = vllm_config.kv_transfer_config
    if transfer.kv_load_failure_policy != "recompute":
        transfer.kv_load_failure_policy = "recompute"
        logger.info("kvplug set kv_load_failure_policy to recompute: a failed load is a miss")


def prepare_scheduler(vllm_config: Any, groups: Sequence[EngineGroup]) -> None:
    """Call while the scheduler is being constructed, before it reads the values set here."""
    recompute_failed_loads(vllm_config)
    cache = vllm_config.cache_config  # A `MultiConnector`'s children share this with the engine.
    if cache.enable_prefix_caching and any(group.kind.is_recurrent for group in groups):
        # Otherwise the CPU platform resets the block size once the engine is up. Steps would end
        # off the real grid, and vLLM would cache states under positions that they are not from.
        cache.user_specified_block_size = True
