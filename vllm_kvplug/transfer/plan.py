"""Copies as tables of integers, bounds-checked here so that the kernels need no checks."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Span
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer.copier import Blank, Copy, Pages

Table: TypeAlias = npt.NDArray[np.int64]


class CopyPlan(NamedTuple):
    """The copies of one `Pages`. A *position* is a byte offset into their slots, concatenated."""

    planes: Table
    """Address, page stride, row bytes, lanes and lane stride."""
    slots: Table
    """The position of each slot, its rows, and where its spans stop in `spans`."""
    spans: Table
    """The fields of each `Span`."""
    extents: Table
    """First position, stop position and address. Blanks have none."""


def plan_copies(memory: PoolMemory, copies: Sequence[Copy], device: torch.device) -> list[CopyPlan]:
    """Raise `GeometryError` if any copy reaches outside its pages, its slot or the pool."""
    by_pages: defaultdict[Pages, list[Copy]] = defaultdict(list)
    for copy in copies:
        by_pages[copy.pages].append(copy)
    return [_plan(memory, pages, group, device) for pages, group in by_pages.items()]


def plan_blanks(blanks: Sequence[Blank], device: torch.device) -> list[CopyPlan]:
    """Raise `GeometryError` if any blank reaches outside its pages."""
    plans = []
    for blank in blanks:
        if not blank.spans:
            continue
        planes, _ = plane_table(blank.pages, device)
        spans = span_table([Span(page, row, 0, rows) for page, row, _, rows in blank.spans])
        _check_spans(blank.pages.layout, spans, blank.pages.layout.rows_per_page)
        plans.append(CopyPlan(planes, _table([(0, 0, len(spans))], 3), spans, _table([], 3)))
    return plans


def _plan(
    memory: PoolMemory, pages: Pages, copies: Sequence[Copy], device: torch.device
) -> CopyPlan:
    planes, row_bytes = plane_table(pages, device)
    slots: list[int] = []
    extents: list[int] = []
    span_tables, position, stop_span = [], 0, 0
    pool_address, pool_bytes = memory.address, memory.size_bytes
    for copy in copies:
        region, start = copy.region, position
        span_tables.append(span_table(region.spans))
        stop_span += len(region.spans)
        slots += start, region.slot_rows, stop_span
        for extent in copy.extents:
            offset, length = extent.offset_bytes, extent.length_bytes
            if not 0 <= offset <= offset + length <= pool_bytes:
                raise GeometryError(f"{extent} is outside a pool of {pool_bytes:,} bytes")
            if length:
                extents += position, position + length, pool_address + offset
            position += length
        if position - start != region.slot_rows * row_bytes:
            raise GeometryError(
                f"a slot of {position - start:,} bytes is not "
                f"{region.slot_rows:,} rows of {row_bytes:,} bytes"
            )
    slot_table, extent_table = (np.array(x, np.int64).reshape(-1, 3) for x in (slots, extents))
    plan = CopyPlan(planes, slot_table, np.concatenate(span_tables), extent_table)
    _check_spans(pages.layout, plan.spans, plan.slots[:, 1].repeat(list(map(len, span_tables))))
    return plan


def span_table(spans: Sequence[Span] | Table) -> Table:
    try:
        return spans if isinstance(spans, np.ndarray) else _table(spans, 4)
    except OverflowError:
        raise GeometryError("a span has a number past 64 bits") from None


def _check_spans(layout: PageLayout, spans: Table, slot_rows: Table | int) -> None:
    pages, page_rows = layout.pages, layout.rows_per_page
    page, page_row, slot_row, rows = spans.T
    outside = (page >= pages) | (page_row > page_rows - rows) | (slot_row > slot_rows - rows)
    if outside.any() or spans.min(initial=0) < 0:
        index = (outside | (spans < 0).any(1)).argmax()
        raise GeometryError(
            f"{Span(*spans[index].tolist())} is outside {pages:,} pages of {page_rows:,} rows, "
            f"or a slot of {np.broadcast_to(slot_rows, len(spans))[index]:,} rows"
        )


_known_pages: WeakKeyDictionary[Pages, tuple[Table, int, set[torch.device]]] = WeakKeyDictionary()


def plane_table(pages: Pages, device: torch.device) -> tuple[Table, int]:
    """The table of planes and the bytes of a row, computed once per `Pages`."""
    if (known := _known_pages.get(pages)) is None:
        rows = [
            (_address(pages, p), p.page_stride_bytes, p.row_bytes, p.lanes, p.lane_stride_bytes)
            for p in pages.layout.planes
        ]
        devices = {buffer.device for buffer in pages.buffers}
        known = _known_pages[pages] = _table(rows, 5), pages.layout.row_bytes, devices
    planes, row_bytes, devices = known
    if strays := devices - {device}:
        raise GeometryError(f"a copier for {device} was given pages on {strays.pop()}")
    return planes, row_bytes


def _address(pages: Pages, plane: Plane) -> int:
    if not 0 <= plane.buffer < len(pages.buffers):
        raise GeometryError(f"{plane} refers to none of the {len(pages.buffers)} buffers")
    buffer, layout = pages.buffers[plane.buffer], pages.layout
    if buffer.dtype != torch.uint8 or buffer.dim() != 1 or not buffer.is_contiguous():
        raise GeometryError(f"buffer {plane.buffer} is not a flat, contiguous uint8 tensor")
    stop_bytes = (
        plane.offset_bytes
        + (layout.pages - 1) * plane.page_stride_bytes
        + (plane.lanes - 1) * plane.lane_stride_bytes
        + layout.rows_per_page * plane.row_bytes
    )
    steps = plane.offset_bytes, plane.page_stride_bytes, plane.lane_stride_bytes
    if min(*steps, plane.row_bytes, plane.lanes) < 0 or stop_bytes > buffer.numel():
        raise GeometryError(
            f"{layout.pages:,} pages of {plane} are outside a buffer of {buffer.numel():,} bytes"
        )
    return buffer.data_ptr() + plane.offset_bytes


def _table(rows: Sequence[Sequence[int]], width: int) -> Table:
    return np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width).reshape(-1, width)
