"""Expands a `CopyPlan` into runs: the contiguous copies that a DMA engine takes."""

from typing import NamedTuple

import numpy as np

from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer.plan import CopyPlan, Table


class Runs(NamedTuple):
    """One entry per run. No run is empty, and none crosses the end of a lane or an extent."""

    paged_addresses: Table
    host_addresses: Table
    lengths_bytes: Table


def slot_runs(plan: CopyPlan) -> Runs:
    return _cut(*_lane_runs(plan), plan.extents)


def blank_runs(plan: CopyPlan, zeros: PoolMemory) -> Runs:
    """Runs whose source is the buffer `zeros`, reused as often as needed."""
    paged, _, lengths = _lane_runs(plan)
    starts = np.arange(0, lengths.sum(), zeros.size_bytes)
    extents = np.stack([starts, starts + zeros.size_bytes, np.full_like(starts, zeros.address)], 1)
    return _cut(paged, _sums_before(lengths), lengths, extents)


def _lane_runs(plan: CopyPlan) -> tuple[Table, Table, Table]:
    """The address, position and length of each span in each lane, with adjacent ones merged."""
    plane, lane = _repeat(plan.planes[:, 3])
    address, page_stride, row_bytes, _, lane_stride = plan.planes[plane].T[:, :, None]
    slot, _ = _repeat(np.diff(plan.slots[:, 2], prepend=0))
    slot_position, slot_rows, _ = plan.slots[slot].T
    page, page_row, slot_row, rows = plan.spans.T

    paged = address + lane[:, None] * lane_stride + page * page_stride + page_row * row_bytes
    positions = slot_position + _sums_before(row_bytes) * slot_rows + slot_row * row_bytes
    lengths = rows * row_bytes

    starts = np.ones(lengths.shape, bool)
    starts[:, 1:] = (np.diff(paged) != lengths[:, :-1]) | (np.diff(positions) != lengths[:, :-1])
    lengths = np.add.reduceat(lengths.ravel(), np.flatnonzero(starts))
    filled = lengths > 0
    return paged[starts][filled], positions[starts][filled], lengths[filled]


def _cut(paged: Table, positions: Table, lengths: Table, extents: Table) -> Runs:
    starts, stops, addresses = extents.T
    first = np.searchsorted(stops, positions, "right")
    last = np.searchsorted(stops, positions + lengths, "left")
    run, piece = _repeat(last - first + 1)
    extent = first[run] + piece
    start = np.maximum(positions[run], starts[extent])
    stop = np.minimum((positions + lengths)[run], stops[extent])
    return Runs(
        (paged - positions)[run] + start, (addresses - starts)[extent] + start, stop - start
    )


def _repeat(counts: Table) -> tuple[Table, Table]:
    """For counts [2, 3]: the indices [0, 0, 1, 1, 1] and the repeat numbers [0, 1, 0, 1, 2]."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - _sums_before(counts)[index]


def _sums_before(values: Table) -> Table:
    return np.cumsum(values, axis=0) - values
