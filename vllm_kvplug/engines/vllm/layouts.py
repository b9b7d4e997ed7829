"""Where a token's bytes lie in vLLM's cache tensors, from a table of attention backends.

An attention layer arrives as a strided `[pages, heads, rows, content]` view, but a backend may
order the bytes in a page differently. One that is not listed is opaque: we copy whole blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import StrEnum

import torch

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.transfer.copier import Pages


class Order(StrEnum):
    DECLARED = "declared"
    """The bytes lie as the view's shape and strides say."""
    TRANSPOSED_KEYS = "transposed-keys"
    """In each head, keys as `[dim, row]`, then values as `[row, dim]`."""
    OPAQUE = "opaque"


# By exact class. Other backends, some with other layouts, have the same `get_name()`.
_ORDERS = {
    "CPUAttentionBackend": Order.TRANSPOSED_KEYS,
    "FlashAttentionBackend": Order.DECLARED,
    "FlashInferBackend": Order.DECLARED,
    "TritonAttentionBackend": Order.DECLARED,
    "CutlassMLABackend": Order.DECLARED,
    "FlashAttnMLABackend": Order.DECLARED,
    "FlashInferMLABackend": Order.DECLARED,
    "FlashMLABackend": Order.DECLARED,
    "KimiK3KvBalancedMLABackend": Order.DECLARED,
    "TokenspeedMLABackend": Order.DECLARED,
    "TritonMLABackend": Order.DECLARED,
}
_PLAIN_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")


def listed_order(backend: str, cache_dtype: str) -> Order:
    return _ORDERS.get(backend, Order.OPAQUE) if cache_dtype in _PLAIN_DTYPES else Order.OPAQUE


def split_pages(layers: Sequence[tuple[torch.Tensor, Order]]) -> Pages:
    """Pages whose rows are tokens. Every layer has the same number of rows per page."""
    planes_of = {Order.DECLARED: _declared_planes, Order.TRANSPOSED_KEYS: _transposed_planes}
    names = {_order_name(view, order) for view, order in layers}
    return _pages(
        "+".join(sorted(names)),
        [(view, planes_of[order](view)) for view, order in layers],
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
