"""Chooses a request's resume points: the planner's, less the kinds that this traffic never hits."""

import logging
from collections.abc import Callable
from dataclasses import replace

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.planner import Planner, Prompt
from vllm_kvplug.prefix.sampling import KindSampler

logger = logging.getLogger(__name__)

Points = dict[int, PointKind]
"""Resume points by position, the shallowest first."""


class PointChooser:
    """One per scheduler. `on_skip` is told the kind of each point that the sampler drops."""

    def __init__(self, planner: Planner, on_skip: Callable[[PointKind], None] | None = None):
        self.planner, self.sampler, self._on_skip = planner, KindSampler(), on_skip

    def in_prompt(
        self, prompt: Prompt, hit: Hit, local_tokens: int = 0, sibling_grid_tokens: int = 1
    ) -> Points:
        planner = replace(self.planner, sibling_grid_tokens=sibling_grid_tokens)
        planned = planner.plan(prompt, hit, local_tokens)
        return {position: kind for position, kind in planned.items() if self._admits(kind)}

    def wants_end(self, position: int) -> bool:
        """Whether to store the end of a reply. Call it once per request."""
        return self.planner.allows(position, PointKind.END) and self._admits(PointKind.END)

    def _admits(self, kind: PointKind) -> bool:
        # A point of attention rows alone is small, so only states and windows are sampled.
        admitted = not self.planner.geometry.needs_point or self.sampler.admits(kind)
        if not admitted and self._on_skip:
            self._on_skip(kind)
        return admitted


def load_chat_marks(learn: Callable[[], ChatMarks | None]) -> ChatMarks | None:
    """Run `learn`, which loads the engine's chat template, and log what came of it."""
    try:
        marks = learn()
    except Exception:  # A tokenizer may be the model's own code, and raise anything.
        logger.warning("kvplug could not load the model's chat template", exc_info=True)
        return None
    if marks:
        logger.info("kvplug resumes chats at their messages, by the model's template: %s", marks)
    else:
        logger.info("kvplug found no chat template, so prompts resume on the chunk grid")
    return marks
