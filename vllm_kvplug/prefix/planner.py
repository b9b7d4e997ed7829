"""Chooses the positions that get a resume point, for vLLM, SGLang and `kvplug replay` alike.

A recurrent state is many times the size of a chunk, and leaving one inside a prompt costs a
prefill step. So points go only where a later prompt is likely to diverge from this one.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.projection.geometry import DEFAULT_CHUNK_TOKENS, Geometry

DEFAULT_MIN_RESUME_TOKENS = 128


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Sequence[int]
    length: int
    """The prompt's length. `tokens` may also hold the reply."""
    requested: Sequence[int] = ()
    """The positions that the client requested."""
    media: Sequence[range] = ()
    """The tokens of each image, video or sound, in order. A prefill step must not split one."""


@dataclass(frozen=True, slots=True)
class EngineLimits:
    step_tokens: int = 1
    """The engine can leave a point at the multiples of this."""
    checkpoint_tokens: int | None = None
    """The engine keeps a state at a prompt's last multiple of this, with no extra prefill step."""
    lookahead_tokens: int = 0
    """How many tokens past its position a key covers."""
    capacity_tokens: int = sys.maxsize
    """The deepest position that the pool has room for."""


@dataclass(frozen=True, slots=True)
class Planner:
    geometry: Geometry
    limits: EngineLimits = EngineLimits()
    marks: ChatMarks | None = None
    kinds: frozenset[PointKind] = frozenset(PointKind)
    min_resume_tokens: int = DEFAULT_MIN_RESUME_TOKENS
    """The least prefill that a state or window must save."""
    sibling_grid_tokens: int = 1
    """Other deployments can resume from a state or window only at the multiples of this."""

    def plan(self, prompt: Prompt, hit: Hit, local_tokens: int = 0) -> dict[int, PointKind]:
        """The points to leave in a prompt, by position, the shallowest first.

        `hit` is what the pool has of the prompt, and `local_tokens` what the engine's cache has.
        """
        points: dict[int, PointKind] = {}
        for wanted, kind in self._candidates(prompt, hit, local_tokens):
            is_exact = kind is PointKind.REQUESTED
            position = self._place(prompt, wanted, 1 if is_exact else self._shared_step_tokens)
            if position > hit.position and self.allows(position, kind):
                points.setdefault(position, kind)
        return dict(sorted(points.items()))

    def allows(self, position: int, kind: PointKind) -> bool:
        """Whether a point at `position` is worth storing. Engines also ask it for a reply's end."""
        return (
            kind in self.kinds
            and self.geometry.has_point_at(position)
            and self.first_position <= position <= self.limits.capacity_tokens
        )

    def hand_over_position(self, prompt: Prompt) -> int:
        """The deepest position at which another engine can continue the prompt; 0 if none."""
        deepest = min(self._deepest_hit(prompt), self.limits.capacity_tokens)
        return self._place(prompt, max(deepest, 0))

    @property
    def first_position(self) -> int:
        """The lowest position for a point. Only states and windows are large enough to limit."""
        return self.min_resume_tokens if self.geometry.needs_point else 1

    def _candidates(
        self, prompt: Prompt, hit: Hit, local_tokens: int
    ) -> Iterator[tuple[int, PointKind]]:
        """If two candidates fall on one position, the point gets the kind of the first."""
        limit = min(self._deepest_hit(prompt), self.limits.capacity_tokens)
        for position in prompt.requested:
            yield position, PointKind.REQUESTED

        reply_start, system_end = self._messages(prompt)
        if system_end is not None:
            yield system_end, PointKind.MESSAGE
        if reply_start is not None and reply_start <= limit:
            yield reply_start, PointKind.MESSAGE
        else:
            yield self._boundary(limit), PointKind.BOUNDARY

        gain_tokens = hit.matched_tokens - max(hit.position, local_tokens)
        diverges = gain_tokens >= self.min_resume_tokens and hit.matched_tokens <= limit
        if self.geometry.needs_point and diverges:
            yield hit.matched_tokens, PointKind.BRANCH

    def _messages(self, prompt: Prompt) -> tuple[int | None, int | None]:
        """Where the reply opens and where the system prompt ends, if the prompt is a chat."""
        if self.marks is None or PointKind.MESSAGE not in self.kinds:
            return None, None
        search = prompt.tokens, prompt.length, self.limits.lookahead_tokens
        if (reply_start := self.marks.reply_start(*search)) is None:
            return None, None
        return reply_start, self.marks.system_end(*search)

    def _boundary(self, limit: int) -> int:
        """`limit`, rounded down so that a state also serves prompts whose last tokens differ."""
        if not self.geometry.needs_point:
            return limit
        grids = [math.lcm(self.geometry.chunk_tokens, self._step_tokens)]
        if any(group.stores_blocks and group.in_chunks for group in self.geometry.groups):
            # Such chunks are whole blocks by default, which can be thousands of tokens long.
            grids.append(math.lcm(DEFAULT_CHUNK_TOKENS, self._step_tokens))
        if max(self.limits.step_tokens, self.sibling_grid_tokens) > 1:
            grids.append(self._shared_step_tokens)
        if self.limits.checkpoint_tokens:
            grids.append(self.limits.checkpoint_tokens)
        return max(limit - limit % grid for grid in grids)

    def _place(self, prompt: Prompt, position: int, grid_tokens: int = 1) -> int:
        """The nearest position at which the engine can leave a point; 0 if there is none."""
        for item in prompt.media:
            # A prompt that shares part of an item shares all of it, so prefer its end.
            if item.start < position < item.stop:
                position = item.stop if item.stop <= self._deepest_hit(prompt) else item.start
        position -= position % max(grid_tokens, self._step_tokens)
        splits_media = any(item.start < position < item.stop for item in prompt.media)
        return 0 if splits_media else position

    def _deepest_hit(self, prompt: Prompt) -> int:
        """The engine always computes a prompt's last token, and a key needs its lookahead."""
        return prompt.length - max(self.limits.lookahead_tokens, 1)

    @property
    def _step_tokens(self) -> int:
        return math.lcm(self.limits.step_tokens, self.geometry.position_step_tokens)

    @property
    def _shared_step_tokens(self) -> int:
        grid_tokens = self.sibling_grid_tokens if self.geometry.needs_point else 1
        return math.lcm(self._step_tokens, grid_tokens)
