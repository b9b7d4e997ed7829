"""Converts a sibling's records into this rank's pages: as tables of strided copies.

A *move* copies the heads that one of the sibling's tiles has in common with one of ours. It applies
to any row, so a load needs only *segments*: which rows of which record go to which rows of a page.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.tiling import TiledShard
from vllm_kvplug.projection.layout import Plane
from vllm_kvplug.projection.tiles import ITEM_BYTES, Band, Tile, placed_tiles, planes_of
from vllm_kvplug.transfer.copier import Pages
from vllm_kvplug.transfer.plan import Table, plane_table
from vllm_kvplug.transfer.strided import columns

COPY, NARROW, WIDEN = range(3)
"""What a move does to its values. The last two are between float32 and bfloat16."""
_CASTS = {("float32", "bfloat16"): NARROW, ("bfloat16", "float32"): WIDEN}
_MIN_LOOP = 16
"""An inner loop over single values is slow if it is shorter."""


class Axis(NamedTuple):
    """A record's lanes are as long as it has rows, so a distance in it has a part per row."""

    size: int
    source_bytes: int
    source_bytes_per_row: int
    target_bytes: int


@dataclass(frozen=True, slots=True)
class Move:
    """Copies `run_bytes` for each index of its axes. Its fields are in the kernel's order."""

    source_offset_bytes: int
    source_offset_bytes_per_row: int
    source_row_bytes: int
    target_address: int
    target_row_bytes: int
    page_stride_bytes: int
    run_bytes: int
    cast: int
    axes: tuple[Axis, ...]
    """The outermost first."""

    def with_longest_runs(self) -> "Move":
        axes, run_bytes = list(self.axes), self.run_bytes
        while axes and self.cast == COPY and axes[-1][1:] == (run_bytes, 0, run_bytes):
            run_bytes *= axes.pop().size
        if axes and run_bytes <= 4 and axes[-1].size < _MIN_LOOP:  # Such as a conv state's taps.
            axes.sort(key=lambda axis: axis.size)
        return replace(self, run_bytes=run_bytes, axes=tuple(axes))

    def joined(self, after: "Move") -> "Move | None":
        """One move for both if `after` continues each of our runs, as values do keys."""
        continued = replace(
            self,
            source_offset_bytes=self.source_offset_bytes + self.run_bytes,
            target_address=self.target_address + self.run_bytes,
            run_bytes=after.run_bytes,
        )
        if self.cast != COPY or continued != after:
            return None
        return replace(self, run_bytes=self.run_bytes + after.run_bytes).with_longest_runs()

    def fields(self) -> list[int]:
        padded = [Axis(1, 0, 0, 0)] * (3 - len(self.axes)) + list(self.axes)
        scalars = (getattr(self, name) for name in self.__slots__[:-1])
        return [*scalars, *(field for axis in padded for field in axis)]


class Moves(NamedTuple):
    """From those of a sibling's parts that hold the same tokens, and so differ only in heads or
    layers."""

    parts: list[int]
    table: Table
    """The fields of each `Move` in layer order, and last its part's index in `parts`."""


class Segments(NamedTuple):
    """The rows that one of our shards takes from some entries."""

    table: Table
    """An entry's index, the first row in its records, the page and its first row, and a count."""
    source_step_rows: int
    target_step_rows: int
    """From one row of a segment to the next. Under DCP, either side may skip rows."""

    @classmethod
    def of(cls, entries: Table, source_rows: Table, pages: Table, page_rows: Table) -> "Segments":
        """From one element per row."""
        source_steps = source_rows[1:] - source_rows[:-1]
        target_steps = page_rows[1:] - page_rows[:-1]
        continues = (entries[1:] == entries[:-1]) & (pages[1:] == pages[:-1])
        first = int(continues.argmax()) if continues.any() else None
        steps = (1, 1) if first is None else (int(source_steps[first]), int(target_steps[first]))
        continues &= (source_steps == steps[0]) & (target_steps == steps[1])
        edges = np.flatnonzero(np.concatenate([[True], ~continues, [True]]))
        starts = edges[:-1]
        fields = entries[starts], source_rows[starts], pages[starts], page_rows[starts]
        return cls(columns(*fields, edges[1:] - starts), *steps)


def moves_into(pages: Pages, ours: Sequence[Band], theirs: Sequence[TiledShard]) -> list[Moves]:
    """The moves from a sibling's parts that fill `pages`, which are in host memory.

    The tilings must be known to fit: see `Tiling.sources_in`.
    """
    planes = pages.layout.planes
    if [(plane.lanes, plane.row_bytes) for plane in planes] != planes_of(ours):
        raise GeometryError("a shard's tiles do not describe its pages")
    addresses = plane_table(pages, pages.buffers[0].device)[0][:, 0].tolist()
    sources, by_layer = _sources(theirs), defaultdict[str, dict[int, list[Move]]](dict)
    for layer, tile, plane in placed_tiles(ours):
        for source in sources[layer, tile.component].values():
            if move := _move(source, tile, planes[plane], addresses[plane]):
                earlier = by_layer[layer].setdefault(source.part, [])
                both = earlier[-1].joined(move) if earlier else None
                earlier[len(earlier) - bool(both) :] = [both or move]

    by_tokens = defaultdict[tuple[int, int], list[tuple[int, Move]]](list)
    for part, moves in (item for by_part in by_layer.values() for item in by_part.items()):
        by_tokens[theirs[part].group_index, theirs[part].dcp_rank] += ((part, m) for m in moves)
    return list(map(_as_table, by_tokens.values()))


def _as_table(moves: Sequence[tuple[int, Move]]) -> Moves:
    parts = sorted({part for part, _ in moves})
    return Moves(parts, np.array([[*m.fields(), parts.index(part)] for part, m in moves], np.int64))


class _Source(NamedTuple):
    part: int
    tile: Tile
    row_bytes: int
    earlier_row_bytes: int
    """Of all lanes before its plane."""


def _sources(shards: Sequence[TiledShard]) -> Mapping[tuple[str, str], dict[object, _Source]]:
    """By layer and component. Of tiles that repeat each other, it keeps the first."""
    sources = defaultdict[tuple[str, str], dict[object, _Source]](dict)
    for part, shard in enumerate(shards):
        planes = planes_of(shard.bands)
        earlier = [0, *accumulate(plane.lanes * plane.row_bytes for plane in planes)]
        for layer, tile, plane in placed_tiles(shard.bands):
            source = _Source(part, tile, planes[plane].row_bytes, earlier[plane])
            sources[layer, tile.component].setdefault((shard.dcp_rank, tile.heads), source)
    return sources


def _move(source: _Source, ours: Tile, plane: Plane, address: int) -> Move | None:
    theirs = source.tile
    first, stop = max(ours.first_head, theirs.first_head), min(ours.heads.stop, theirs.heads.stop)
    if first >= stop:
        return None
    head, *inner = _axes((stop - first, *ours.shape[1:]), source, ours, plane)
    skipped = first - theirs.first_head
    axes = sorted((a for a in (head, *inner) if a.size > 1), key=lambda a: -a.target_bytes)
    return Move(
        theirs.offset_bytes + skipped * head.source_bytes,
        source.earlier_row_bytes + skipped * head.source_bytes_per_row,
        source.row_bytes,
        address + ours.offset_bytes + (first - ours.first_head) * head.target_bytes,
        plane.row_bytes,
        plane.page_stride_bytes,
        ITEM_BYTES[ours.dtype],
        COPY if theirs.dtype == ours.dtype else _CASTS[theirs.dtype, ours.dtype],
        tuple(axes),
    ).with_longest_runs()


def _axes(sizes: Sequence[int], source: _Source, ours: Tile, plane: Plane) -> Iterator[Axis]:
    for size, theirs, stride in zip(sizes, source.tile.strides, ours.strides, strict=True):
        target_bytes = stride.lanes * plane.lane_stride_bytes + stride.row_bytes
        yield Axis(size, theirs.row_bytes, theirs.lanes * source.row_bytes, target_bytes)
