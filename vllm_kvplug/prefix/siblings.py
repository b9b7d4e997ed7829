"""A sibling is another deployment of the same model, whose entries this one can read.

It keeps its own keys and records. We look a prompt up under those keys, and convert on load.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.entries import Advert, Point
from vllm_kvplug.prefix.keys import Chain, Key, token_root
from vllm_kvplug.prefix.page_keys import PageChain, PageHashes
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.prefix.tiling import Tiling
from vllm_kvplug.projection.kinds import Group, SlidingWindow

MAX_GRID_TOKENS = 256
"""Resume points are not moved further than this for a sibling's sake."""


@dataclass(frozen=True, slots=True)
class SiblingEntries:
    """What a hit or a load takes from a sibling."""

    advert: Advert
    chain: list[Key]
    point: Point | None


@dataclass(frozen=True, slots=True, eq=False)
class Sibling:
    advert: Advert
    tiling: Tiling
    schema: Schema
    step_tokens: int
    """We can resume at the multiples of this."""
    windows: tuple[tuple[Group, Group], ...]
    """Each of our window groups, with a window group of the sibling's that fills it."""

    @classmethod
    def of(cls, advert: Advert, reader: Tiling) -> Self:
        """Raises `GeometryError`, with the reason, if `reader` cannot use its entries."""
        tiling, schema = read_advert(advert)
        windows = tuple(_windows(reader, tiling))
        return cls(advert, tiling, schema, reader.keying.step_tokens, windows)

    def chain(self, tokens: Sequence[int], salt: str | None) -> Chain:
        """Its keys for a prompt of tokens alone, with no media or adapter."""
        namespace, keying, geometry = (
            self.advert.namespace,
            self.tiling.keying,
            self.schema.geometry,
        )
        if keying.page_tokens:
            return PageChain(namespace, PageHashes(tokens, keying.page_tokens, salt), geometry)
        root = token_root(namespace, None, salt)
        return Chain(root, tokens, geometry.chunk_tokens, (), keying.lookahead_tokens)

    def can_resume_at(self, position: int) -> bool:
        """Whether its resume point at `position` is of use to us."""
        if not self.schema.geometry.needs_point:
            return True  # Such a point can be loaded in part.
        return position % self.step_tokens == 0 and _covers(self.windows, position)


def read_advert(advert: Advert) -> tuple[Tiling, Schema]:
    try:
        tiling = msgspec.msgpack.decode(advert.tiling, type=Tiling)
        return tiling, tiling.schema(advert.scope)
    except (ValueError, IndexError, RecursionError, msgspec.DecodeError) as error:
        raise GeometryError(f"its tiling is damaged, or from a later release: {error}") from None


def grid_for(reader: Tiling, writer: Tiling) -> int:
    """`reader` can use the points that `writer` leaves at multiples of this; 1 if none."""
    try:
        windows = _windows(reader, writer)
    except GeometryError:
        return 1
    step_tokens = reader.keying.step_tokens
    in_blocks = math.lcm(step_tokens, *(ours.tokens_per_block for ours, _ in windows))
    past_windows = max((group.window_tokens for group in reader.groups), default=0)
    for grid_tokens in (step_tokens, in_blocks):
        trials = (grid_tokens * (past_windows + turn) for turn in range(MAX_GRID_TOKENS))
        if grid_tokens <= MAX_GRID_TOKENS and all(_covers(windows, at) for at in trials):
            return grid_tokens
    return step_tokens if step_tokens <= MAX_GRID_TOKENS else 1


def _covers(windows: Iterable[tuple[Group, Group]], position: int) -> bool:
    """An engine may serve local hits from the first block of a window, so it needs all of that."""
    return all(
        theirs.point_span(position, 1).start <= ours.point_span(position, 1).start
        for ours, theirs in windows
    )


def _windows(reader: Tiling, writer: Tiling) -> list[tuple[Group, Group]]:
    pairs = (
        (reader.groups[r].by_token, writer.groups[w].by_token) for r, w in reader.sources_in(writer)
    )
    return [(ours, theirs) for ours, theirs in pairs if isinstance(theirs, SlidingWindow)]
