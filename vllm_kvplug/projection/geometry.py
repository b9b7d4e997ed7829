"""How an engine spreads tokens over blocks and ranks, and how we cut them into chunks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.kinds import Group

DEFAULT_CHUNK_TOKENS = 256
MAX_CHUNK_TOKENS = 65_536


@dataclass(frozen=True, slots=True)
class Geometry:
    """An engine's groups and our chunk size. Only a valid one can be constructed."""

    groups: tuple[Group, ...]
    chunk_tokens: int

    def __post_init__(self) -> None:
        _check_groups(self.groups)
        _check_chunk(self.groups, self.chunk_tokens)

    @classmethod
    def of(
        cls,
        groups: Iterable[Group],
        chunk_tokens: int | None = None,
        preferred_chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
    ) -> "Geometry":
        """An explicit `chunk_tokens` must fit the groups. The preferred size is rounded to fit."""
        groups = tuple(groups)
        if chunk_tokens is None:
            _check_groups(groups)
            chunk_tokens = _nearest_chunk_tokens(groups, preferred_chunk_tokens)
        return cls(groups, chunk_tokens)

    @property
    def needs_point(self) -> bool:
        """Whether resuming a request needs a resume point (a state or window) as well as chunks."""
        return any(group.needs_point for group in self.groups)

    @property
    def has_states(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    @property
    def position_step_tokens(self) -> int:
        """Resume points lie at multiples of this."""
        return math.lcm(*(group.position_step_tokens for group in self.groups))

    @property
    def cell_tokens(self) -> int:
        """Tiers index resume points by cell, which is about the square root of a chunk long.

        A lookup asks which cells of a chunk have a point, and then tries each position in those.
        """
        step = self.position_step_tokens
        return step * (math.isqrt(max(self.chunk_tokens // step, 1) - 1) + 1)

    def cell_start(self, position: int) -> int:
        """Each chunk's cells start at its first position that a resume point can take."""
        chunk_start = position - position % self.chunk_tokens
        first = chunk_start + -chunk_start % self.position_step_tokens
        return position - (position - first) % self.cell_tokens

    def has_point_at(self, position: int) -> bool:
        """Whether a resume point can lie at `position`, and would restore more than chunks do."""
        if position <= 0 or position % self.position_step_tokens:
            return False
        return self.needs_point or position % self.chunk_tokens != 0

    def chunk_span(self, depth: int) -> range:
        """The tokens of the `depth`-th chunk, counting from 1."""
        return range((depth - 1) * self.chunk_tokens, depth * self.chunk_tokens)

    def point_span(self, group: Group, position: int) -> range:
        """The tokens of `group` that a resume point at `position` holds."""
        return group.point_span(position, self.chunk_tokens)


def _nearest_chunk_tokens(groups: Sequence[Group], wanted: int) -> int:
    # The size is in every key, so a layout that becomes known keeps its default of whole blocks.
    chunked = (group for group in groups if group.in_chunks)
    step = math.lcm(
        *(g.tokens_per_block if g.stores_blocks else g.chunk_step_tokens for g in chunked)
    )
    steps = min(math.ceil(wanted / step), MAX_CHUNK_TOKENS // step)
    return max(steps, 1) * step


def _check_groups(groups: Sequence[Group]) -> None:
    if not groups:
        raise GeometryError("the engine has no KV cache group, so there is nothing to cache")
    for index, group in enumerate(groups):
        group.check(f"group {index} ({group.kind})")


def _check_chunk(groups: Sequence[Group], chunk_tokens: int) -> None:
    wanted = chunk_tokens if chunk_tokens > 0 else DEFAULT_CHUNK_TOKENS
    advice = f"chunk_tokens={_nearest_chunk_tokens(groups, wanted)} works"
    if not 1 <= chunk_tokens <= MAX_CHUNK_TOKENS:
        raise GeometryError(
            f"chunk_tokens={chunk_tokens} is not between 1 and {MAX_CHUNK_TOKENS:,}; {advice}"
        )
    for index, group in enumerate(groups):
        if group.in_chunks and chunk_tokens % group.chunk_step_tokens:
            raise GeometryError(
                f"chunk_tokens={chunk_tokens} does not fit group {index} ({group.kind}, blocks of "
                f"{group.tokens_per_block:,} tokens): it is not a multiple of "
                f"{group.chunk_step_tokens:,} ({group.explain_step()}); {advice}"
            )
