"""Where a token's bytes lie in vLLM's cache tensors.

An attention layer arrives as a strided `[pages, heads, rows, content]` view, but its backend may
order the bytes in a page differently: see `backends`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from vllm_kvplug.engines.vllm.backends import SCALE_BYTES, Order
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.transfer.block_records import Section
from vllm_kvplug.transfer.copier import Pages


def split_pages(layers: Sequence[tuple[torch.Tensor, Order]]) -> Pages:
    """Pages whose rows are tokens. Every layer has the same number of rows per page."""
    names = {_order_name(view, order) for view, order in layers}
    return _pages(
        "+".join(sorted(names)),
        [(view, _PLANES_OF[order](view)) for view, order in layers],
        rows_per_page=layers[0][0].shape[2],
        pages=min(view.shape[0] for view, _ in layers),
    )


def whole_pages(layers: Sequence[torch.Tensor]) -> Pages:
    """Pages whose one row is a block, from each layer's `[blocks, pages, heads, rows, content]`."""
    names = {f"{_order_name(blocks[:, 0], Order.DECLARED)}/{blocks.shape[1]}" for blocks in layers}
    return _pages(
        f"blocks({'+'.join(sorted(names))})",
        [(blocks, _block_planes(blocks)) for blocks in layers],
        rows_per_page=1,
        pages=min(len(blocks) for blocks in layers),
    )


def section_of(layers: Sequence[torch.Tensor], order: Order, rows_joined: int) -> Section:
    """From `[blocks, kernel pages, heads, rows, content]` tensors of one shape and strides.

    `rows_joined` of their rows make one of the section's.
    """
    blocks, pages, _, rows, _ = layers[0].shape
    page_stride = layers[0].stride(1 if pages > 1 else 0)
    block_stride_pages = layers[0].stride(0) // page_stride
    page_bytes = page_stride * layers[0].element_size()

    def planes(layer: torch.Tensor) -> list[Plane]:
        return [
            replace(plane, page_stride_bytes=page_bytes, row_bytes=plane.row_bytes * rows_joined)
            for plane in _PLANES_OF[order](layer[:, 0])
        ]

    in_pages = _pages(
        order,
        [(layer, planes(layer)) for layer in layers],
        rows_per_page=rows // rows_joined,
        pages=(blocks - 1) * block_stride_pages + pages,
    )
    return Section(in_pages, block_stride_pages)


def rows_are_tokens(
    view: torch.Tensor, order: Order, write: Callable[[torch.Tensor, torch.Tensor], None]
) -> bool:
    """Probe a layer: does `order` find tokens where the backend's own writer puts them?

    `write(cache, slots)` writes the same marked tokens each time. We have it fill one scratch
    page in order and another shuffled: if each row is a token, the rows are shuffled alike.
    """
    rows = view.shape[2]
    by_stride = sorted(range(1, 4), key=view.stride, reverse=True)
    scratch = torch.empty_permuted(
        (2, *view.shape[1:]), (0, *by_stride), dtype=view.dtype, device=view.device
    )
    pages = split_pages([(scratch, order)])
    memory = pages.buffers[0].zero_()
    shuffle = torch.randperm(rows, generator=torch.Generator().manual_seed(0)).to(view.device)
    write(scratch, torch.arange(rows, device=view.device))
    write(scratch, rows + shuffle)
    for plane in pages.layout.planes:
        in_order, shuffled = memory.as_strided(
            (2, plane.lanes, rows, plane.row_bytes),
            (plane.page_stride_bytes, plane.lane_stride_bytes, plane.row_bytes, 1),
            plane.offset_bytes,
        )
        if not in_order.any() or not torch.equal(in_order, shuffled[:, shuffle]):
            return False
    return True


def _order_name(view: torch.Tensor, order: Order) -> str:
    if order is not Order.DECLARED:
        return order
    return "token-major" if _declared_planes(view)[0].lanes == 1 else "head-major"


def _declared_planes(view: torch.Tensor) -> list[Plane]:
    _, heads, rows, content = view.shape
    page, head, row, element = (stride * view.element_size() for stride in view.stride())
    offset = int(view.storage_offset()) * view.element_size()
    content *= view.element_size()
    if element == view.element_size():
        if (heads == 1 or head == content) and (rows == 1 or row == heads * content):
            return [Plane(0, offset, page, heads * content)]
        if rows == 1 or row == content:
            return [Plane(0, offset, page, content, heads, head)]
    raise GeometryError(f"a cache of shape {tuple(view.shape)} has unknown strides {view.stride()}")


def _transposed_planes(view: torch.Tensor) -> list[Plane]:
    _, heads, rows, content = view.shape
    size, dim = view.element_size(), content // 2
    page = view.stride(0) * size
    planes = []
    for head in range(heads):
        keys = (int(view.storage_offset()) + head * view.stride(1)) * size
        planes.append(Plane(0, keys, page, size, dim, rows * size))
        planes.append(Plane(0, keys + dim * rows * size, page, dim * size))
    return planes


def _planes_with_scales_last(view: torch.Tensor) -> list[Plane]:
    (page,) = _declared_planes(view)
    scale_bytes = SCALE_BYTES[page.row_bytes]
    values = replace(page, row_bytes=page.row_bytes - scale_bytes)
    scales_at = page.offset_bytes + view.shape[2] * values.row_bytes
    return [values, replace(page, offset_bytes=scales_at, row_bytes=scale_bytes)]


_PLANES_OF = {
    Order.DECLARED: _declared_planes,
    Order.TRANSPOSED_KEYS: _transposed_planes,
    Order.SCALES_LAST: _planes_with_scales_last,
}


def _block_planes(blocks: torch.Tensor) -> list[Plane]:
    return [
        replace(plane, row_bytes=plane.row_bytes * page.shape[2])
        for page in blocks.unbind(1)
        for plane in _declared_planes(page)
    ]


def _pages(
    name: str, layers: Iterable[tuple[torch.Tensor, list[Plane]]], rows_per_page: int, pages: int
) -> Pages:
    indices: dict[int, int] = {}
    buffers, planes = [], []
    for view, layer_planes in layers:
        storage = view.untyped_storage()
        if storage.data_ptr() not in indices:
            indices[storage.data_ptr()] = len(indices)
            buffers.append(torch.empty(0, dtype=torch.uint8, device=view.device).set_(storage))
        planes += [replace(plane, buffer=indices[storage.data_ptr()]) for plane in layer_planes]
    return Pages(PageLayout(name, tuple(planes), rows_per_page, pages), tuple(buffers))
