"""The tiles of a vLLM layer. Raises `GeometryError`, with the reason, for one that has none."""

import math
import re
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from vllm_kvplug.engines.vllm.backends import LATENT_BACKENDS, Order, listed_order
from vllm_kvplug.engines.vllm.layers import Layer
from vllm_kvplug.engines.vllm.layouts import split_pages
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.tiles import (
    ITEM_BYTES,
    Band,
    Lanes,
    StateShape,
    Stride,
    Tile,
    TpRank,
    conv_tiles,
    row_tile,
    temporal_tile,
)

_DECODER_LAYER = re.compile(r"(?:(?:language_model|model|backbone|layers)\.)*(\d+)\.\D+")


def attention_band(layer: Layer, vllm_config: Any, tp: TpRank) -> Band:
    """`tp` counts only the ranks that hold different heads. The layer's records hold token rows."""
    cache_dtype = getattr(layer.module, "kv_cache_dtype", vllm_config.cache_config.cache_dtype)
    order = listed_order(layer.backend, cache_dtype)
    planes = split_pages([(layer.view, order)]).layout.planes
    dtype, name = _dtype_name(layer.spec.dtype), _layer_name(layer)
    if cache_dtype.startswith("fp8"):
        dtype = "fp8_e5m2" if cache_dtype == "fp8_e5m2" else "fp8_e4m3"
        scales = (getattr(layer.module, f"_{of}_scale_float", None) for of in "kv")
        name += " scaled by {} and {}".format(*scales)
    if dtype not in ITEM_BYTES:
        raise GeometryError(f"layer {layer.name} holds {dtype}")

    total, item_bytes = layer.view.shape[1] * tp.size, ITEM_BYTES[dtype]
    dims = {"key": layer.spec.head_size, "value": layer.spec.head_size_v}
    if layer.backend in LATENT_BACKENDS:
        dims = {"latent": layer.spec.head_size}
    head_bytes, heads = sum(dims.values()) * item_bytes, tp.heads(total)
    if head_bytes != layer.spec.state_content_size_bytes:
        raise GeometryError(f"a row of layer {layer.name} is not just its {' and '.join(dims)}")

    tiles, offset_bytes = list[Tile](), 0
    for index, (component, dim) in enumerate(dims.items()):
        described = component, dtype, (total, dim)
        if order is Order.TRANSPOSED_KEYS:  # Two planes per head.
            tiles += (
                row_tile(*described, heads[at : at + 1], Stride(0, 0), 2 * at + index, 0, not index)
                for at in range(len(heads))
            )
        else:
            stride = Stride(1, 0) if planes[0].lanes > 1 else Stride(0, head_bytes)
            tiles.append(row_tile(*described, heads, stride, offset_bytes=offset_bytes))
        offset_bytes += dim * item_bytes
    return Band((name,), tuple(Lanes(p.lanes, p.row_bytes) for p in planes), tuple(tiles))


def state_band(layer: Layer, vllm_config: Any, tp: TpRank, state: StateShape | None) -> Band:
    """A state's page holds its conv tensor, and then its temporal one."""
    spec = layer.spec
    dtypes = [_dtype_name(dtype) for dtype in spec.dtypes]
    is_plain = [len(shape) for shape in spec.shapes] == [2, 3] and spec.num_heads == 1
    if state is None or not is_plain or not set(dtypes) <= set(ITEM_BYTES):
        raise GeometryError(f"layer {layer.name} is not just a conv state and a temporal state")
    conv, temporal = spec.shapes
    conv_bytes = math.prod(conv) * ITEM_BYTES[dtypes[0]]
    if conv_bytes + math.prod(temporal) * ITEM_BYTES[dtypes[1]] != spec.state_content_size_bytes:
        raise GeometryError(f"the states of layer {layer.name} are padded")
    # The C++ kernels for GDN take a tensor that is declared `[heads, v, k]` as `[heads, k, v]`.
    runs_in_cpp = current_platform.is_cpu() and vllm_config.model_config.dtype == torch.bfloat16
    is_transposed = runs_in_cpp and state.family == "gdn"
    tiles = (
        *conv_tiles(state, tp, dtypes[0], conv, is_conv_state_dim_first()),
        temporal_tile(state, tp, dtypes[1], temporal, conv_bytes, is_transposed),
    )
    return Band((_layer_name(layer),), (Lanes(1, spec.state_content_size_bytes),), tiles)


def _layer_name(layer: Layer) -> str:
    """Its number, which every engine and version agrees on. A drafter's layer keeps its name."""
    numbered = _DECODER_LAYER.fullmatch(layer.name)
    return numbered[1] if numbered else layer.name


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
