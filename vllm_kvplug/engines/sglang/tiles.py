"""The tiles of SGLang's pools. Raises `GeometryError`, with the reason, for one that has none."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from vllm_kvplug.engines.sglang.buffers import is_latent
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.projection.kinds import SlidingWindow
from vllm_kvplug.projection.layout import PageLayout
from vllm_kvplug.projection.regions import Projector
from vllm_kvplug.projection.tiles import (
    ITEM_BYTES,
    Band,
    Lanes,
    StateShape,
    Stride,
    TpRank,
    conv_tiles,
    planes_of,
    row_tile,
    temporal_tile,
)
from vllm_kvplug.transfer.copier import Pages, TiledPages

_DTYPES = {
    torch.float32: "float32",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
}


def tiled_pages(
    params: Any, shard: Shard, pages: Pages, kv_heads: int | None, state: StateShape | None
) -> TiledPages:
    """`kv_heads` is every layer's."""
    allocator, group = params.token_to_kv_pool_allocator, shard.group
    if params.mtp_draft_device_pools or params.sidecar_draft_device_pools or params.is_eagle:
        raise GeometryError("SGLang's draft layers are not converted")
    if group.is_recurrent:
        bands, page_rows = tuple(_state_bands(allocator.state.pool, state)), 1
    else:
        pool, layers = _pool_of(allocator.get_kvcache(), isinstance(group, SlidingWindow))
        bands, page_rows = tuple(_attention_bands(pool, layers, kv_heads)), pool.page_size
    planes = tuple(replace(p, row_bytes=p.row_bytes // page_rows) for p in pages.layout.planes)
    if [(1, plane.row_bytes) for plane in planes] != planes_of(bands):
        raise GeometryError(f"its {group.kind} pages hold more than kvplug can name")
    layout = PageLayout(pages.layout.name, planes, page_rows, pages.layout.pages)
    projector = Projector(replace(group, opaque=False), layout, shard.dcp_rank)
    return TiledPages(shard.group_index, projector, Pages(layout, pages.buffers), bands)


def _pool_of(pool: Any, is_window: bool) -> tuple[Any, list[int]]:
    """The pool of one group, and the number of each of its layers."""
    match type(pool).__name__:
        case "SWAKVPool" if not pool.swa_uses_full_indices:
            places = {at: n for n, (at, swa) in pool.layers_mapping.items() if swa == is_window}
            pool = pool.swa_kv_pool if is_window else pool.full_kv_pool
        case "HybridLinearKVPool":
            places = {at: n for n, at in pool.full_attention_layer_id_mapping.items()}
            pool = pool.full_kv_pool
        case _:
            places = {at: pool.start_layer + at for at in range(pool.layer_num)}
    if type(pool).__name__ not in ("MHATokenToKVPool", "MLATokenToKVPool"):
        raise GeometryError(f"a {type(pool).__name__} is not converted")
    return pool, [places[at] for at in sorted(places)]


def _attention_bands(pool: Any, layers: Sequence[int], kv_heads: int | None) -> Iterator[Band]:
    """A record holds the keys of all layers, and then their values."""
    parallel, dtype = get_parallel(), _dtype_name(pool.dtype)
    if is_latent(pool):
        total, tensors = 1, {"latent": pool.kv_buffer}
    elif kv_heads and pool.kv_cache_layout == "nhd" and parallel.attn_dcp_size == 1:
        total, tensors = kv_heads, {"key": pool.k_buffer, "value": pool.v_buffer}
    else:
        raise GeometryError("its KV heads are not laid out by token, or not split by TP alone")
    heads = TpRank(parallel.attn_tp_rank, parallel.attn_tp_size).heads(total)
    for component, buffers in tensors.items():
        dim = buffers[0].shape[-1]
        head_bytes = dim * ITEM_BYTES[dtype]
        tile = row_tile(component, dtype, (total, dim), heads, Stride(0, head_bytes))
        yield Band(tuple(map(str, layers)), (Lanes(1, len(heads) * head_bytes),), (tile,))


def _state_bands(pool: Any, state: StateShape | None) -> Iterator[Band]:
    """A record holds the conv states of all layers, and then their temporal states."""
    convs, temporal = pool.mamba_cache.conv, pool.mamba_cache.temporal
    if state is None or len(convs) != 1 or convs[0].dim() != 4:
        raise GeometryError("its recurrent state is not just a conv state and a temporal state")
    tp = TpRank(get_parallel().attn_tp_rank, get_parallel().attn_tp_size)
    layers, (conv,) = tuple(map(str, pool.mamba_layer_ids)), convs
    tiles = conv_tiles(state, tp, _dtype_name(conv.dtype), conv.shape[2:], state.family != "kda")
    yield Band(layers, (Lanes(1, conv[0, 0].nbytes),), tuple(tiles))
    tile = temporal_tile(state, tp, _dtype_name(temporal.dtype), temporal.shape[2:])
    yield Band(layers, (Lanes(1, temporal[0, 0].nbytes),), (tile,))


def _dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise GeometryError(f"a cache of {dtype} is not converted")
    return _DTYPES[dtype]
