"""A `Plan` spelled out as the list of contiguous copies that a device's driver takes."""

from typing import NamedTuple

import numpy as np

from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer.plan import Plan, Table


class Runs(NamedTuple):
    """Three columns. No run is empty, and none leaves its lane or its extent."""

    paged_addresses: Table
    host_addresses: Table
    lengths_bytes: Table


def slot_runs(plan: Plan) -> Runs:
    return _cut(*_lane_runs(plan), plan.extents)


def blank_runs(plan: Plan, zeros: PoolMemory) -> Runs:
    """Runs that read `zeros` over and over."""
    paged, _, lengths = _lane_runs(plan)
    starts = np.arange(0, lengths.sum(), zeros.size_bytes)
    extents = np.stack([starts, starts + zeros.size_bytes, np.full_like(starts, zeros.address)], 1)
    return _cut(paged, _sums_before(lengths), lengths, extents)


def _lane_runs(plan: Plan) -> tuple[Table, Table, Table]:
    """The address, position and length of each span in each lane, with neighbours joined."""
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
    """Index `i` `counts[i]` times, and beside it 0, 1, 2... for each repeat."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - _sums_before(counts)[index]


def _sums_before(values: Table) -> Table:
    return np.cumsum(values, axis=0) - values
