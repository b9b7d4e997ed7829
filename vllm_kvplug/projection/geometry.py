"""How an engine spreads tokens over blocks and ranks, and how we cut them into chunks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from vllm_kvplug.errors import GeometryError

DEFAULT_CHUNK_TOKENS = 256
MAX_CHUNK_TOKENS = 65_536


class GroupKind(StrEnum):
    FULL = "full attention"
    WINDOW = "sliding window"
    STATE = "recurrent state"


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share a block table.

    A *row* is the unit of copying on one rank: usually one token's KV, but a whole block
    where the page layout is opaque, and the whole snapshot for a recurrent state.
    """

    kind: GroupKind
    tokens_per_block: int
    """Across all DCP ranks."""
    dcp: int = 1
    interleave: int = 1
    """Consecutive tokens that one DCP rank holds."""
    tokens_per_row: int = 1
    window_tokens: int = 0
    """Tokens before a position that a sliding window needs in order to continue there."""
    opaque: bool = False

    @property
    def chunk_step_tokens(self) -> int:
        """The shortest run of tokens that gives every rank the same whole number of rows."""
        if self.opaque:
            return self.tokens_per_block
        return self.dcp * math.lcm(self.interleave, self.tokens_per_row)

    @property
    def position_step_tokens(self) -> int:
        """Positions that split no row are the multiples of this."""
        if self.kind is GroupKind.STATE:
            return 1
        return self.chunk_step_tokens if self.opaque or self.tokens_per_row > 1 else 1

    @property
    def rows_per_block(self) -> int:
        return 1 if self.kind is GroupKind.STATE else self.rows_before(self.tokens_per_block, 0)

    def rows_before(self, position: int, dcp_rank: int) -> int:
        """How many rows one rank holds for the tokens before `position`."""
        if self.opaque:
            return position // self.tokens_per_block
        rounds, rest = divmod(position, self.dcp * self.interleave)
        in_last_round = min(max(rest - dcp_rank * self.interleave, 0), self.interleave)
        return (rounds * self.interleave + in_last_round) // self.tokens_per_row

    def rows_in(self, tokens: range, dcp_rank: int) -> int:
        """How many rows one rank holds for `tokens`."""
        if self.kind is GroupKind.STATE:
            return 1
        return self.rows_before(tokens.stop, dcp_rank) - self.rows_before(tokens.start, dcp_rank)

    def columns(self, tokens: range) -> range:
        """The columns of a block table that `tokens` touch."""
        if not tokens:
            return range(0)
        size = self.tokens_per_block
        return range(tokens.start // size, (tokens.stop - 1) // size + 1)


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
        """`chunk_tokens` is taken or refused; the preferred size is rounded up until it fits."""
        groups = tuple(groups)
        if chunk_tokens is None:
            _check_groups(groups)
            chunk_tokens = _nearest_chunk_tokens(groups, preferred_chunk_tokens)
        return cls(groups, chunk_tokens)

    @property
    def needs_point(self) -> bool:
        """Whether chunks alone cannot continue a request."""
        return any(group.kind is not GroupKind.FULL for group in self.groups)

    @property
    def position_step_tokens(self) -> int:
        """Resume points lie at multiples of this."""
        return math.lcm(*(group.position_step_tokens for group in self.groups))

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
        match group.kind:
            case GroupKind.FULL:
                return range(position - position % self.chunk_tokens, position)
            case GroupKind.WINDOW:
                # From the block's first row: the engine may serve local hits from that block.
                first = max(position - group.window_tokens, 0)
                return range(first - first % group.tokens_per_block, position)
            case GroupKind.STATE:
                return range(position - 1, position)


def _nearest_chunk_tokens(groups: Sequence[Group], wanted: int) -> int:
    step = math.lcm(*(g.chunk_step_tokens for g in groups if g.kind is GroupKind.FULL))
    steps = min(math.ceil(wanted / step), MAX_CHUNK_TOKENS // step)
    return max(steps, 1) * step


def _check_groups(groups: Sequence[Group]) -> None:
    if not groups:
        raise GeometryError("the engine has no KV cache group, so there is nothing to cache")
    for index, group in enumerate(groups):
        name = f"group {index} ({group.kind})"
        for field in ("tokens_per_block", "dcp", "interleave", "tokens_per_row"):
            if (value := getattr(group, field)) < 1:
                raise GeometryError(f"{name} has {field}={value:,}; it must be at least 1")
        if group.kind is GroupKind.WINDOW and group.window_tokens < 1:
            raise GeometryError(f"{name} has a window of {group.window_tokens:,} tokens")
        if group.kind is GroupKind.STATE and group.dcp != 1:
            raise GeometryError(f"{name} has dcp={group.dcp}; DCP does not split a state, use 1")
        step = group.chunk_step_tokens
        if group.tokens_per_block % step:
            raise GeometryError(
                f"{name} has blocks of {group.tokens_per_block:,} tokens, not a multiple of "
                f"{step:,} ({_why_step(group)}); "
                f"{math.ceil(group.tokens_per_block / step) * step:,} works"
            )


def _check_chunk(groups: Sequence[Group], chunk_tokens: int) -> None:
    wanted = chunk_tokens if chunk_tokens > 0 else DEFAULT_CHUNK_TOKENS
    advice = f"chunk_tokens={_nearest_chunk_tokens(groups, wanted)} works"
    if not 1 <= chunk_tokens <= MAX_CHUNK_TOKENS:
        raise GeometryError(
            f"chunk_tokens={chunk_tokens} is not between 1 and {MAX_CHUNK_TOKENS:,}; {advice}"
        )
    for index, group in enumerate(groups):
        if group.kind is GroupKind.FULL and chunk_tokens % group.chunk_step_tokens:
            raise GeometryError(
                f"chunk_tokens={chunk_tokens} does not fit group {index} ({group.kind}, blocks of "
                f"{group.tokens_per_block:,} tokens): it is not a multiple of "
                f"{group.chunk_step_tokens:,} ({_why_step(group)}); {advice}"
            )


def _why_step(group: Group) -> str:
    if group.opaque:
        return "its page layout is opaque, so blocks cannot be split"
    compression = f", {group.tokens_per_row} tokens a row" if group.tokens_per_row > 1 else ""
    return f"DCP {group.dcp} x interleave {group.interleave}{compression}"
