"""The kinds of cache, one class each.

A kind answers three questions: what goes in a chunk (`in_chunks`), what goes in a resume point
(`point_span`), and where a request can resume (`position_step_tokens`). To add one, subclass
`Group` here and map the engine's cache to it in that engine's adapter.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from vllm_kvplug.errors import GeometryError

if TYPE_CHECKING:  # Commands start faster without numpy.
    import numpy as np
    import numpy.typing as npt


@dataclass(frozen=True)
class Group(ABC):
    """Layers of one kind that share a block table.

    A *row* is the unit of copying on one rank: usually one token's KV, but a whole block
    where the page layout is opaque, and the whole state for a recurrent layer.
    """

    kind: ClassVar[str]
    """Goes into shard labels, and so into stored keys: never reword it."""
    in_chunks: ClassVar[bool] = False
    """Whether chunks hold its rows."""
    is_stored: ClassVar[bool] = True
    """Whether a hit restores it. If not, the engine rebuilds it, as after a hit of its own."""
    is_recurrent: ClassVar[bool] = False
    """Whether each step overwrites it, so that it is valid only where a step ended."""

    tokens_per_block: int
    """Across all DCP ranks."""
    dcp: int = 1
    interleave: int = 1
    """Consecutive tokens that one DCP rank holds."""
    tokens_per_row: int = 1
    opaque: bool = False
    """Whether the order of bytes in a page is unknown, so that blocks cannot be split."""
    stores_blocks: bool = field(default=False, kw_only=True)
    """Whether a record of whole blocks holds them as an opaque layout's does, and not by row."""

    @abstractmethod
    def point_span(self, position: int, chunk_tokens: int) -> range:
        """The tokens whose rows a resume point at `position` holds."""

    @property
    def needs_point(self) -> bool:
        """Whether only a resume point can restore it."""
        return self.is_stored and not self.in_chunks

    @property
    def position_step_tokens(self) -> int:
        """A request can resume at the multiples of this, since they split no row."""
        return self.chunk_step_tokens if self.opaque or self.tokens_per_row > 1 else 1

    @property
    def chunk_step_tokens(self) -> int:
        """The fewest tokens that give every rank the same whole number of rows."""
        if self.opaque:
            return self.tokens_per_block
        return self.dcp * math.lcm(self.interleave, self.tokens_per_row)

    @property
    def rows_per_block(self) -> int:
        return len(self.rows(range(self.tokens_per_block), 0))

    def rows(self, tokens: range, dcp_rank: int) -> range:
        """The rows that one rank holds for `tokens`, counted from the start of the request."""
        return range(*(self._rows_before(at, dcp_rank) for at in (tokens.start, tokens.stop)))

    def holds(self, tokens: "npt.NDArray[np.int64]", dcp_rank: int) -> "npt.NDArray[np.bool_]":
        turns = tokens // self.interleave
        is_held: npt.NDArray[np.bool_] = turns // self.dcp * self.dcp + dcp_rank == turns
        return is_held

    def row_of(self, tokens: "npt.NDArray[np.int64]") -> "npt.NDArray[np.int64]":
        """Each token's row on the rank that holds it, for a group whose rows are tokens."""
        if self.dcp == 1:
            return tokens
        return tokens // (self.dcp * self.interleave) * self.interleave + tokens % self.interleave

    def columns(self, tokens: range) -> range:
        """The columns of a block table that `tokens` touch."""
        if not tokens:
            return range(0)
        size = self.tokens_per_block
        return range(tokens.start // size, (tokens.stop - 1) // size + 1)

    def check(self, name: str) -> None:
        """Refuse impossible sizes. `name` says which group this is."""
        for size in ("tokens_per_block", "dcp", "interleave", "tokens_per_row"):
            if (value := getattr(self, size)) < 1:
                raise GeometryError(f"{name} has {size}={value:,}; it must be at least 1")
        block, step = self.tokens_per_block, self.chunk_step_tokens
        if block % step:
            raise GeometryError(
                f"{name} has blocks of {block:,} tokens, not a multiple of {step:,} "
                f"({self.explain_step()}); {math.ceil(block / step) * step:,} works"
            )

    def explain_step(self) -> str:
        """Why `chunk_step_tokens` has its value, for an error message."""
        if self.opaque:
            return "its page layout is opaque, so blocks cannot be split"
        compression = f", {self.tokens_per_row} tokens per row" if self.tokens_per_row > 1 else ""
        return f"DCP {self.dcp} x interleave {self.interleave}{compression}"

    def _rows_before(self, position: int, dcp_rank: int) -> int:
        if self.opaque:
            return position // self.tokens_per_block
        rounds, rest = divmod(position, self.dcp * self.interleave)
        in_last_round = min(max(rest - dcp_rank * self.interleave, 0), self.interleave)
        return (rounds * self.interleave + in_last_round) // self.tokens_per_row


class FullAttention(Group):
    """Every token's KV. Chunks hold it, and a resume point holds the tail after the last chunk."""

    kind = "full attention"
    in_chunks = True

    def point_span(self, position: int, chunk_tokens: int) -> range:
        return range(position - position % chunk_tokens, position)


@dataclass(frozen=True)
class SlidingWindow(Group):
    """The KV of the latest tokens. A resume point holds one whole window."""

    kind = "sliding window"

    window_tokens: int = 0
    """How many tokens before a position are needed in order to continue there."""

    def point_span(self, position: int, chunk_tokens: int) -> range:
        # From the block's first row: the engine may serve local hits from that block.
        first = max(position - self.window_tokens, 0)
        return range(first - first % self.tokens_per_block, position)

    def check(self, name: str) -> None:
        super().check(name)
        if self.window_tokens < 1:
            raise GeometryError(f"{name} has a window of {self.window_tokens:,} tokens")


@dataclass(frozen=True)
class ChunkedLocalAttention(Group):
    """Attention within fixed runs of tokens, as in Llama 4. A resume point holds the open run."""

    kind = "chunked local attention"

    window_tokens: int = 0
    """The length of a run: the model's `attention_chunk_size`."""

    def point_span(self, position: int, chunk_tokens: int) -> range:
        first = position - position % self.window_tokens
        return range(first - first % self.tokens_per_block, position)

    def check(self, name: str) -> None:
        super().check(name)
        if self.window_tokens < 1:
            raise GeometryError(f"{name} attends within {self.window_tokens:,} tokens")


class RecurrentState(Group):
    """A Mamba, GDN or KDA state: one row, in the block of the last token that it has seen."""

    kind = "recurrent state"
    is_recurrent = True

    def point_span(self, position: int, chunk_tokens: int) -> range:
        return range(position - 1, position)

    def rows(self, tokens: range, dcp_rank: int) -> range:
        return self.columns(tokens)

    def row_of(self, tokens: "npt.NDArray[np.int64]") -> "npt.NDArray[np.int64]":
        return tokens // self.tokens_per_block

    def check(self, name: str) -> None:
        if self.dcp != 1:
            raise GeometryError(f"{name} has dcp={self.dcp}; DCP does not split a state, use 1")
        super().check(name)


@dataclass(frozen=True)
class Unstored(Group):
    """A cache that no entry holds. It only limits where a request can resume."""

    is_stored = False

    step_tokens: int = 1
    """The engine can do without its contents at the multiples of this."""

    def point_span(self, position: int, chunk_tokens: int) -> range:
        return range(position, position)

    @property
    def position_step_tokens(self) -> int:
        return self.step_tokens


class RingBuffer(Unstored):
    """The raw rows of the tokens that have yet to be compressed into one. It has one block per
    request, and is empty where a compressed row ends."""

    kind = "ring buffer"


class ReplayedWindow(Unstored):
    """A sliding window that the engine fills again by recomputing the last tokens of a hit."""

    kind = "replayed window"
