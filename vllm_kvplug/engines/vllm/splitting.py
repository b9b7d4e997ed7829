"""How finely a group's blocks can be split: by token, by compressed row, or not at all."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_kvplug.engines.vllm.backends import Order, listed_order, order_in_blocks
from vllm_kvplug.engines.vllm.layers import Layer
from vllm_kvplug.engines.vllm.layouts import rows_are_tokens, section_of, split_pages
from vllm_kvplug.transfer.block_records import Section
from vllm_kvplug.transfer.copier import Pages


def token_rows(layers: Sequence[Layer], cache_dtype: str) -> Pages | None:
    """Pages whose rows are tokens, if every layer's records hold rows."""
    if len({layer.view.shape[2] for layer in layers}) > 1:
        return None
    ordered = []
    for layer in layers:
        order = listed_order(layer.backend, _dtype(layer, cache_dtype))
        if layer.spec.tokens_per_state != 1 or layer.spread is not None or not _holds(layer, order):
            return None
        ordered.append((layer.view, order))
    return split_pages(ordered)


def row_tokens(layers: Sequence[Layer], interleave: int) -> int:
    """The fewest of one rank's tokens that fill whole rows in every layer."""
    ratio = math.lcm(*(math.ceil(layer.spec.tokens_per_state) for layer in layers))
    # Under DCP, it is compressed rows that are interleaved over the ranks.
    return ratio * interleave if ratio > 1 else 1


def sections(layers: Sequence[Layer], cache_dtype: str, tokens_per_row: int) -> list[Section]:
    """The layers' blocks in rows of `tokens_per_row`. Empty if one of them is opaque."""
    alike: dict[tuple[Order, int, object], list[torch.Tensor]] = defaultdict(list)
    for layer in layers:
        ratio, size_bytes = layer.spec.tokens_per_state, layer.spec.state_content_size_bytes
        order = order_in_blocks(
            layer.backend, _dtype(layer, cache_dtype), size_bytes, _tiles_pages()
        )
        pages = layer.kernel_pages if order is Order.SCALES_LAST else layer.whole_blocks
        if pages is None or not isinstance(ratio, int) or not _holds(layer, order):
            return []
        rows_joined = tokens_per_row // ratio
        evenly_spaced = pages.shape[1] == 1 or pages.stride(0) % pages.stride(1) == 0
        if pages.shape[3] % rows_joined or not evenly_spaced:
            return []
        alike[order, rows_joined, (pages.shape, pages.stride(), pages.dtype)].append(pages)
    return [section_of(each, order, joined) for (order, joined, _), each in alike.items()]


def probe(module: Any, view: torch.Tensor, order: Order) -> bool:
    """Check `order` against an attention layer's own cache writer, on scratch pages."""
    _, heads, rows, content = view.shape
    marks = torch.randn(2, rows, heads, content // 2, generator=torch.Generator().manual_seed(0))
    keys, values = marks.to(view.device, module.dtype)

    def write(cache: torch.Tensor, slots: torch.Tensor) -> None:
        module.impl.do_kv_cache_update(module, keys, values, cache, slots)

    return rows_are_tokens(view, order, write)


def _holds(layer: Layer, order: Order) -> bool:
    # The CPU backend's packing follows the processor, so the table alone cannot know it.
    if order is Order.TRANSPOSED_KEYS:
        return probe(layer.module, layer.view, order)
    return order is not Order.OPAQUE


def _tiles_pages() -> bool:
    return bool(current_platform.is_rocm() or current_platform.is_xpu())


def _dtype(layer: Layer, cache_dtype: str) -> str:
    return getattr(layer.module, "kv_cache_dtype", cache_dtype)
