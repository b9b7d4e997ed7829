"""Turns a `StridedPlan` into the tables and launches of the GPU kernel.

The kernel cuts every run into the same number of *cells*, of which the last may be short or empty.
A *tile* is `TILE_CELLS` consecutive cells of one piece, which a program copies in one step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.transfer.plan import Table
from vllm_kvplug.transfer.strided import FIRST_SPAN, STOP_SPAN, StridedPlan, columns

TILE_CELLS = 64
CELL_BYTES = {16: 512, 1: 32}
"""By alignment. Real caches are aligned to 16 bytes, and anything else is copied byte by byte."""
TABLES_BYTES = 1 << 20
"""Per upload: room for about 32,000 spans."""
_MAX_PIECE_CELLS = 1 << 30
"""The kernel numbers cells in 32 bits, since 64-bit division is slow on a GPU."""


class Launch(NamedTuple):
    """The kernel's arguments, in its order."""

    lanes_address: int
    spans_address: int
    piece_address: int
    """Of the piece that holds `first_tile`."""
    cells_per_run: int
    first_tile: int
    stop_tile: int
    is_store: int
    alignment: int


class KernelPlan:
    """A plan's tables. It can be launched only if it `fits`."""

    def __init__(self, plan: StridedPlan) -> None:
        start, stop, address, slot_rows, first_span, stop_span = plan.pieces.T
        in_bytes = np.concatenate([plan.lanes.ravel(), start, stop, address])
        self._alignment = 1 if np.bitwise_or.reduce(in_bytes) % 16 else 16
        longest_run_bytes = int(plan.spans[:, 3].max() * plan.lanes[:, 2].max())
        self._cells_per_run = -(-longest_run_bytes // CELL_BYTES[self._alignment])

        first_lane, lane_count = plan.lane_ranges()
        span_count = stop_span - first_span
        cells = lane_count * span_count * self._cells_per_run
        tiles = -(-cells // TILE_CELLS)
        self._stop_tiles = tiles.cumsum()
        first_tile = self._stop_tiles - tiles
        self._pieces = columns(
            self._stop_tiles,
            first_tile,
            cells,
            first_lane,
            first_span,
            span_count,
            slot_rows,
            start,
            stop,
            address,
        )
        self.tables: tuple[Table, ...] = plan.lanes, plan.spans, self._pieces
        """To be uploaded back to back."""
        tables_bytes = sum(table.nbytes for table in self.tables)
        self.fits = tables_bytes <= TABLES_BYTES and cells.max() < _MAX_PIECE_CELLS

    def launches(self, address: int, is_store: bool, max_bytes: int) -> Iterator[Launch]:
        """For tables that were uploaded to `address`. Empty cells count toward `max_bytes`."""
        lanes, spans, pieces = self.tables
        tiles, step = int(self._stop_tiles[-1]), max_bytes // (TILE_CELLS * CELL_BYTES[16]) or 1
        for first in range(0, tiles, step):
            piece = int(self._stop_tiles.searchsorted(first, "right"))
            yield Launch(
                address,
                address + lanes.nbytes,
                address + lanes.nbytes + spans.nbytes + piece * pieces.strides[0],
                self._cells_per_run,
                first,
                min(first + step, tiles),
                int(is_store),
                self._alignment,
            )


def kernel_plans(plan: StridedPlan) -> Iterator[KernelPlan]:
    """Usually one. A plan whose tables exceed one upload is halved until its parts fit."""
    whole = KernelPlan(plan)
    if whole.fits:
        yield whole
        return
    if (spans := len(plan.spans)) > 1:
        halves = [_with_spans(plan, 0, spans // 2), _with_spans(plan, spans // 2, spans)]
    elif (pieces := len(plan.pieces)) > 1:
        halves = [plan.only(slice(pieces // 2)), plan.only(slice(pieces // 2, None))]
    else:
        raise GeometryError(f"a cache of {len(plan.lanes):,} lanes is too large for the kernel")
    for half in halves:
        if len(half.pieces):
            yield from kernel_plans(half)


def _with_spans(plan: StridedPlan, first: int, stop: int) -> StridedPlan:
    pieces = plan.pieces.copy()
    pieces[:, FIRST_SPAN:] = pieces[:, FIRST_SPAN:].clip(first, stop) - first
    has_spans = pieces[:, FIRST_SPAN] < pieces[:, STOP_SPAN]
    return StridedPlan(plan.lanes, plan.spans[first:stop], pieces[has_spans])
