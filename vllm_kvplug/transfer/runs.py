"""Expands a `StridedPlan` into runs: the contiguous copies that a DMA engine takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from vllm_kvplug.transfer.plan import Table
from vllm_kvplug.transfer.strided import FIRST_SPAN, STOP_SPAN, StridedPlan, batches, repeat


class Runs(NamedTuple):
    """One entry per run. No run is empty, and none crosses the end of a lane or a piece."""

    paged_addresses: Table
    host_addresses: Table
    lengths_bytes: Table


def mean_run_bytes(plan: StridedPlan) -> float:
    """Computed without listing the runs."""
    rows = plan.spans[:, 3].sum() / np.count_nonzero(_starts_a_run(plan))
    return float(rows * plan.lanes[:, 2].sum() / len(plan.lanes))


def run_batches(plan: StridedPlan, max_runs: int, max_bytes: int) -> Iterator[Runs]:
    """Lazy, so that the device copies one batch while the next is listed."""
    plan = _merge_spans(plan)
    span_counts = plan.pieces[:, STOP_SPAN] - plan.pieces[:, FIRST_SPAN]
    for pieces in batches(plan.lane_ranges()[1] * span_counts, max_runs):
        runs = _expand(plan.only(pieces))
        for batch in batches(runs.lengths_bytes, max_bytes, max_runs):
            yield Runs(*(column[batch] for column in runs))


def _starts_a_run(plan: StridedPlan) -> npt.NDArray[np.bool_]:
    """Per span: false if it continues the span before it, in the slot and in every lane."""
    starts = np.ones(len(plan.spans), bool)
    _, page_stride, row_bytes, _ = plan.lanes.T
    rows_per_stride = page_stride[0] // max(row_bytes[0], 1)
    if (page_stride == rows_per_stride * row_bytes).all():
        page, page_row, slot_row, rows = plan.spans.T
        row = page * rows_per_stride + page_row
        starts[1:] = (row[1:] != (row + rows)[:-1]) | (slot_row[1:] != (slot_row + rows)[:-1])
        bounds = plan.pieces[:, FIRST_SPAN:].ravel()
        starts[bounds[bounds < len(starts)]] = True
    return starts


def _merge_spans(plan: StridedPlan) -> StridedPlan:
    firsts = np.flatnonzero(_starts_a_run(plan))
    spans, pieces = plan.spans[firsts], plan.pieces.copy()
    spans[:, 3] = np.add.reduceat(plan.spans[:, 3], firsts)
    pieces[:, FIRST_SPAN:] = np.searchsorted(firsts, pieces[:, FIRST_SPAN:])
    return StridedPlan(plan.lanes, spans, pieces)


def _expand(plan: StridedPlan) -> Runs:
    first_lane, lane_count = plan.lane_ranges()
    piece, lane = repeat(lane_count)
    of_run, span = repeat((plan.pieces[:, STOP_SPAN] - plan.pieces[:, FIRST_SPAN])[piece])
    lane, piece = (first_lane[piece] + lane)[of_run], piece[of_run]

    piece_start, piece_stop, host, slot_rows, first_span, _ = plan.pieces.T.take(piece, 1)
    address, page_stride, row_bytes, row_offset = plan.lanes.T.take(lane, 1)
    page, page_row, slot_row, rows = plan.spans.T.take(first_span + span, 1)
    run_start = row_offset * slot_rows + slot_row * row_bytes
    start = np.maximum(run_start, piece_start)
    lengths = np.minimum(run_start + rows * row_bytes, piece_stop) - start
    paged = address + page * page_stride + page_row * row_bytes + start - run_start
    inside = lengths > 0
    return Runs(paged[inside], (host + start - piece_start)[inside], lengths[inside])
