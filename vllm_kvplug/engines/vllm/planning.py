"""Reads from vLLM what the shared code needs: the deployment, the planner and each prompt."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.deployment import Deployment, WorkerInfo, join_groups
from vllm_kvplug.connector.points import load_chat_marks
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.interfaces import KVCacheManager, VllmRequest
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.planner import EngineLimits, Planner, Prompt
from vllm_kvplug.prefix.requested import read_requested
from vllm_kvplug.prefix.tiling import Keying


def deploy(
    vllm_config: Any,
    settings: Settings,
    manager: KVCacheManager,
    workers: Mapping[tuple[int, int], WorkerInfo],
) -> Deployment:
    """`workers` is keyed by PP and TP rank."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    if len(workers) != tp * pp or any(w.rank % tp != rank for (_, rank), w in workers.items()):
        raise ConfigError(
            f"the workers that reported, {sorted(workers)}, are not PP {pp} x TP {tp}"
        )

    block_tokens = [each.block_size for each in manager.coordinator.single_type_managers]
    dcp, cache = parallel.decode_context_parallel_size, vllm_config.cache_config
    drafts = vllm_config.num_speculative_tokens
    flags = EngineFlags(tp, dcp, pp, cache.cache_dtype, None, drafts, cache.mamba_ssm_cache_dtype)
    groups = list(join_groups(workers.values(), block_tokens))
    geometry = choose_geometry(groups, model.hf_config.to_dict(), settings, flags)
    keying = Keying(0, compat.lookahead_tokens(vllm_config)) if settings.portable else None
    deployment = Deployment.of(geometry, workers.values(), model.served_model_name, keying)
    deployment.log()
    return deployment


def planner_for(
    vllm_config: Any,
    settings: Settings,
    deployment: Deployment,
    manager: KVCacheManager,
    cuts_steps: bool,
) -> Planner:
    geometry, kinds = deployment.schema.geometry, frozenset(settings.resume_points)
    blocks = [g.tokens_per_block for g in geometry.groups if g.is_recurrent]
    hash_tokens = manager.block_pool.hash_block_size
    step_tokens = 1
    if blocks and not cuts_steps:
        # States lie only where vLLM's own cache retains them.
        kinds -= {PointKind.MESSAGE, PointKind.REQUESTED}
        step_tokens = hash_tokens if manager.mamba_shared_prefix_checkpoint else max(blocks)
    limits = EngineLimits(
        step_tokens,
        hash_tokens if blocks and vllm_config.cache_config.enable_prefix_caching else None,
        compat.lookahead_tokens(vllm_config),
        deployment.capacity_tokens,
    )
    marks = (
        load_chat_marks(lambda: _learn_marks(vllm_config)) if PointKind.MESSAGE in kinds else None
    )
    return Planner(geometry, limits, marks, kinds, settings.min_resume_tokens)


def read_prompt(request: VllmRequest, planner: Planner, chain: Chain) -> tuple[Prompt, int]:
    """The prompt, and how many of the positions that its client asked for are invalid."""
    length = request.num_prompt_tokens
    allowed = range(planner.first_position, min(length, chain.last_position) + 1)
    requested = read_requested(request.kv_transfer_params, allowed)
    places = [item.mm_position for item in request.mm_features]
    media = [range(place.offset, place.offset + place.length) for place in places]
    return Prompt(request.all_token_ids, length, requested.positions, media), requested.ignored


def _learn_marks(vllm_config: Any) -> ChatMarks | None:
    """With the renderer that the API server uses, since some models have code for a template."""
    if vllm_config.model_config.skip_tokenizer_init:
        return None
    from vllm.renderers import ChatParams, renderer_from_config

    # For text only: a multimodal renderer would start processors and shared-memory caches.
    config = copy.copy(vllm_config)
    config.model_config = copy.copy(config.model_config)
    config.model_config.multimodal_config = None
    renderer = renderer_from_config(config)

    def render(messages: list[dict[str, str]], generation_prompt: bool) -> Sequence[int]:
        params = ChatParams(chat_template_kwargs={"add_generation_prompt": generation_prompt})
        _, (prompt,) = renderer.render_chat([copy.deepcopy(messages)], params)
        return list(prompt["prompt_token_ids"])

    try:
        return ChatMarks.learn(render)
    finally:
        renderer.shutdown()
