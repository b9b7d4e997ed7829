"""The copier that needs nothing but torch: the fallback on any device, and the reference."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch

from vllm_kvplug.projection.layout import Plane
from vllm_kvplug.projection.regions import Span
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer.copier import Blank, Copier, Copy, Pages
from vllm_kvplug.transfer.plan import plan_blanks, plan_copies


class PlainCopier(Copier):
    """One synchronous strided copy for each span of each plane."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> object:
        if self._device.type == "cpu":
            return None
        return torch.accelerator.current_stream(self._device).record_event()

    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        plan_copies(memory, copies, self._device)  # For its checks.
        _wait(after)
        for copy in copies:
            pieces = _pieces(memory, copy)
            slot = _joined(pieces)
            for paged, pooled in _pairs(copy, slot):
                pooled.copy_(paged)
            if len(pieces) > 1:
                torch.split_with_sizes_copy(slot, [len(piece) for piece in pieces], out=pieces)

    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        plan_copies(memory, copies, self._device)
        plan_blanks(blanks, self._device)
        _wait(after)
        with torch.inference_mode():  # Engines allocate their pages in it.
            for copy in copies:
                for paged, pooled in _pairs(copy, _joined(_pieces(memory, copy))):
                    paged.copy_(pooled)
            for blank in blanks:
                for plane in blank.pages.layout.planes:
                    for span in blank.spans:
                        _rows(blank.pages, plane, span).zero_()
        _wait(self.mark())


def copy_page(pages: Pages, source: int, target: int) -> None:
    """Within the device, on the caller's stream, so later kernels cannot change what is copied."""
    rows = pages.layout.rows_per_page
    from_span, to_span = Span(source, 0, 0, rows), Span(target, 0, 0, rows)
    with torch.inference_mode():
        for plane in pages.layout.planes:
            _rows(pages, plane, to_span).copy_(_rows(pages, plane, from_span))


def _wait(mark: object) -> None:
    if mark is not None:
        cast(torch.Event, mark).synchronize()


def _pieces(memory: PoolMemory, copy: Copy) -> list[torch.Tensor]:
    pool = torch.frombuffer(memory.view, dtype=torch.uint8)
    return [pool.narrow(0, e.offset_bytes, e.length_bytes) for e in copy.extents] or [pool[:0]]


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _pairs(copy: Copy, slot: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the same rows in pages and in `slot`."""
    for plane in copy.pages.layout.planes:
        shape = plane.lanes, copy.region.slot_rows, plane.row_bytes
        size_bytes = shape[0] * shape[1] * shape[2]
        lanes, slot = slot[:size_bytes].view(shape), slot[size_bytes:]
        for span in map(Span._make, copy.region.spans):
            yield _rows(copy.pages, plane, span), lanes.narrow(1, span.slot_row, span.rows)


def _rows(pages: Pages, plane: Plane, span: Span) -> torch.Tensor:
    page = pages.buffers[plane.buffer][plane.offset_bytes + span.page * plane.page_stride_bytes :]
    shape = plane.lanes, pages.layout.rows_per_page, plane.row_bytes
    lanes = page.as_strided(shape, (plane.lane_stride_bytes, plane.row_bytes, 1))
    return lanes.narrow(1, span.page_row, span.rows)
