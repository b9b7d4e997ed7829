"""Checks the cache tensors that a connector gets against those that the layers' kernels use.

vLLM binds its own view of the cache to each layer. That view may cut a block into smaller kernel
pages, and spread them over the padding that the connector's view leaves out.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.transfer.copier import Pages


def bound_tensors(module: Any) -> list[torch.Tensor]:
    """One for attention, or one per state. Each has pages as its first dimension."""
    bound = getattr(module, "kv_cache", ())
    tensors = bound if isinstance(bound, tuple | list) else [bound]
    return [tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.numel()]


def spread_pages(blocks: torch.Tensor, bound: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """`blocks` cut into the layer's kernel pages, or None if its own pages have the same bytes.

    Both are `[blocks, pages, heads, rows, content]`.
    """
    if len(bound) != 1 or blocks.shape[1] > 1:
        return None
    (tensor,) = bound
    count, _, heads, rows, content = blocks.shape
    pages = _pages_per_block(blocks, tensor)
    if pages == 1 or rows % pages or _stride_bytes(tensor) == tensor[0].nbytes:
        return None
    page_stride = _stride_bytes(tensor) // blocks.element_size()
    return blocks.as_strided(
        (count, pages, heads, rows // pages, content),
        (blocks.stride(0), page_stride, *blocks.stride()[2:]),
    )


def require_coverage(
    pages: Pages, layers: Mapping[str, tuple[torch.Tensor, Sequence[torch.Tensor]]]
) -> None:
    """Refuse `pages` unless a copy of a block has every byte that the layers can write in it.

    `layers` has each one's blocks and bound tensors. Blocks are evenly spaced, so only the first
    is checked.
    """
    blocks_in_group = min(len(blocks) for blocks, _ in layers.values())
    copied = _merged(_copied_runs(pages, pages.layout.pages // blocks_in_group))
    for name, (blocks, bound) in layers.items():
        for tensor in bound:
            first_block = tensor[: _pages_per_block(blocks, tensor)]
            in_step = _stride_bytes(blocks) % _stride_bytes(tensor) == 0
            if not in_step or not all(_contains(copied, run) for run in _runs(first_block)):
                raise GeometryError(
                    f"layer {name} can write bytes that kvplug would not copy: its kernels see a "
                    f"cache of shape {tuple(tensor.shape)} and strides {tensor.stride()}, but vLLM "
                    f"declares blocks of shape {tuple(blocks.shape)} and strides {blocks.stride()}"
                )


def _stride_bytes(tensor: torch.Tensor) -> int:
    return tensor.stride(0) * tensor.element_size()


def _pages_per_block(blocks: torch.Tensor, bound: torch.Tensor) -> int:
    if _stride_bytes(bound) == _stride_bytes(blocks):
        return 1
    return max(blocks[0].nbytes // bound[0].nbytes, 1)


def _runs(tensor: torch.Tensor) -> Iterator[range]:
    """The addresses of its bytes."""
    length = tensor.element_size()
    offsets = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        stride_bytes = stride * tensor.element_size()
        if stride_bytes == length:
            length *= size
        else:
            offsets.append([index * stride_bytes for index in range(size)])
    for offset in itertools.product(*offsets):
        start = tensor.data_ptr() + sum(offset)
        yield range(start, start + length)


def _copied_runs(pages: Pages, count: int) -> Iterator[range]:
    """The addresses that a copy of the first `count` pages reads."""
    for plane in pages.layout.planes:
        base = pages.buffers[plane.buffer].data_ptr() + plane.offset_bytes
        for page, lane in itertools.product(range(count), range(plane.lanes)):
            start = base + page * plane.page_stride_bytes + lane * plane.lane_stride_bytes
            yield range(start, start + pages.layout.rows_per_page * plane.row_bytes)


def _merged(runs: Iterator[range]) -> list[range]:
    merged: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return merged


def _contains(merged: Sequence[range], run: range) -> bool:
    after = bisect.bisect(merged, run.start, key=lambda each: each.start)
    return after > 0 and run.stop <= merged[after - 1].stop
