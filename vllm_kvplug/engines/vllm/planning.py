"""Builds one engine's planner: where vLLM can leave a point, and the chat template's marks."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.messages import Deployment
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.planner import EngineLimits, Planner

logger = logging.getLogger(__name__)


def planner_for(
    vllm_config: Any,
    settings: Settings,
    deployment: Deployment,
    kv_cache_manager: Any,
    cuts_steps: bool,
) -> Planner:
    geometry, kinds = deployment.schema.geometry, frozenset(settings.resume_points)
    blocks = [g.tokens_per_block for g in geometry.groups if g.is_recurrent]
    hash_tokens = int(kv_cache_manager.block_pool.hash_block_size)
    step_tokens = 1
    if blocks and not cuts_steps:
        # States lie only where vLLM's own cache retains them.
        kinds -= {PointKind.MESSAGE, PointKind.REQUESTED}
        step_tokens = (
            hash_tokens if kv_cache_manager.mamba_shared_prefix_checkpoint else max(blocks)
        )
    limits = EngineLimits(
        step_tokens,
        hash_tokens if blocks and vllm_config.cache_config.enable_prefix_caching else None,
        compat.lookahead_tokens(vllm_config),
        deployment.capacity_tokens,
    )
    marks = _chat_marks(vllm_config) if PointKind.MESSAGE in kinds else None
    return Planner(geometry, limits, marks, kinds, settings.min_resume_tokens)


def _chat_marks(vllm_config: Any) -> ChatMarks | None:
    marks = None
    try:
        if not vllm_config.model_config.skip_tokenizer_init:
            marks = _learn_from_renderer(vllm_config)
    except Exception:
        logger.warning("kvplug could not load the model's chat renderer", exc_info=True)
    if marks:
        logger.info("kvplug resumes chats at their messages, by the model's template: %s", marks)
    else:
        logger.info("kvplug found no chat template, so prompts resume on the chunk grid")
    return marks


def _learn_from_renderer(vllm_config: Any) -> ChatMarks | None:
    """With the renderer that the API server uses, since some models have code for a template."""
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
