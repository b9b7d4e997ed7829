"""A `CopyPlan` regrouped by extent, with strides on both sides: what both GPU methods read."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from vllm_kvplug.transfer.plan import CopyPlan, Table

START, STOP, ADDRESS, SLOT_ROWS, FIRST_SPAN, STOP_SPAN = range(6)
"""The columns of `StridedPlan.pieces`."""


class StridedPlan(NamedTuple):
    """A *piece* is a part of one slot that is contiguous in host memory.

    Each span of the slot makes one *run* per lane, which a piece copies as far as it covers it:

        in pages     address + page * page stride + page row * row bytes
        in the slot  row offset * slot rows + slot row * row bytes

    So the tables grow with lanes plus spans, where a list of runs grows with their product.
    """

    lanes: Table
    """Address, page stride, row bytes, and row offset: the row bytes of all earlier lanes."""
    spans: Table
    """The fields of each `Span`."""
    pieces: Table
    """Start and stop in the slot, host address, and the slot's rows, first span and stop span."""

    @classmethod
    def of(cls, plan: CopyPlan) -> Self:
        slot = plan.slots[:, 0].searchsorted(plan.extents[:, 0], "right") - 1
        position, slot_rows, stop_span = plan.slots[slot].T
        first_span = plan.slots[slot - 1, 2] * (slot > 0)
        start, stop, address = plan.extents.T
        pieces = columns(
            start - position, stop - position, address, slot_rows, first_span, stop_span
        )
        return cls(_lanes(plan.planes.tobytes()), plan.spans, pieces[first_span < stop_span])

    @classmethod
    def of_zeros(cls, plan: CopyPlan, address: int, size_bytes: int) -> Self:
        """A blank, as a load from a slot that is one buffer of zeros, repeated."""
        lanes, spans = _lanes(plan.planes.tobytes()), plan.spans.copy()
        rows = spans[:, 3].sum()
        spans[:, 2] = sums_before(spans[:, 3])
        slot_bytes = rows * lanes[:, 2].sum()
        start = np.arange(0, slot_bytes, size_bytes)
        stop = np.minimum(start + size_bytes, slot_bytes)
        return cls(lanes, spans, columns(start, stop, address, rows, 0, len(spans)))

    @property
    def piece_bytes(self) -> Table:
        return self.pieces[:, STOP] - self.pieces[:, START]

    def only(self, which: slice | np.ndarray) -> Self:
        """Some of the pieces."""
        return self._replace(pieces=self.pieces[which])

    def at(self, addresses: Table) -> Self:
        """The same pieces at other host addresses."""
        pieces = self.pieces.copy()
        pieces[:, ADDRESS] = addresses
        return self._replace(pieces=pieces)

    def cut(self, origin: int, step_bytes: int) -> Self:
        """Split each piece where its distance from the address `origin` crosses a step."""
        offsets = self.pieces[:, ADDRESS] - origin
        first, last = offsets // step_bytes, (offsets + self.piece_bytes - 1) // step_bytes
        if (first == last).all():
            return self
        piece, part = repeat(last - first + 1)
        pieces = self.pieces[piece]
        to_step = (first[piece] + part) * step_bytes - offsets[piece]
        pieces[:, STOP] = np.minimum(pieces[:, STOP], pieces[:, START] + to_step + step_bytes)
        skipped = np.maximum(to_step, 0)
        pieces[:, START] += skipped
        pieces[:, ADDRESS] += skipped
        return self._replace(pieces=pieces)

    def lane_ranges(self) -> tuple[Table, Table]:
        """Per piece, the first lane that it touches and how many."""
        start, stop, _, slot_rows, _, _ = self.pieces.T
        offsets = self.lanes[:, 3]
        first = offsets.searchsorted(start // slot_rows, "right") - 1
        return first, offsets.searchsorted((stop - 1) // slot_rows, "right") - first

    def has_gaps(self) -> bool:
        """Whether some slot has rows that no span copies."""
        rows_before = np.concatenate([[0], np.cumsum(self.spans[:, 3])])
        rows = rows_before[self.pieces[:, STOP_SPAN]] - rows_before[self.pieces[:, FIRST_SPAN]]
        return bool((rows != self.pieces[:, SLOT_ROWS]).any())


@functools.lru_cache(maxsize=256)
def _lanes(packed_planes: bytes) -> Table:
    planes = np.frombuffer(packed_planes, np.int64).reshape(-1, 5)
    plane, lane = repeat(planes[:, 3])
    address, page_stride, row_bytes, _, lane_stride = planes[plane].T
    return columns(address + lane * lane_stride, page_stride, row_bytes, sums_before(row_bytes))


def columns(first: Table, *others: Table | int) -> Table:
    """A table from its columns. A number fills a whole column."""
    table = np.empty((len(first), 1 + len(others)), np.int64)
    for index, column in enumerate((first, *others)):
        table[:, index] = column
    return table


def repeat(counts: Table) -> tuple[Table, Table]:
    """For counts [2, 3]: the indices [0, 0, 1, 1, 1] and the repeat numbers [0, 1, 0, 1, 2]."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - sums_before(counts)[index]


def sums_before(values: Table) -> Table:
    return np.cumsum(values) - values


def batches(sizes: Table, max_size: int, max_count: int | None = None) -> Iterator[slice]:
    """Cut a list into batches within both limits. An item over `max_size` goes alone."""
    start, totals = 0, sizes.cumsum()
    while start < len(sizes):
        fitting = int(totals.searchsorted(totals[start] - sizes[start] + max_size, "right"))
        stop = start + min(max(fitting - start, 1), max_count or len(sizes))
        yield slice(start, stop)
        start = stop
