"""The tensors in which each of SGLang's pools keeps its pages. An unknown pool stops start-up.

SGLang has a key for each page and none for a token, so a page is the unit of copying. Every
layout below keeps a page of a layer in one piece, and its order inside does not matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from vllm_kvplug.errors import ConfigError

_MHA, _MLA = ("k_buffer", "v_buffer"), ("kv_buffer",)
_SCALES = ("k_scale_buffer", "v_scale_buffer")
_PAGED_SCALES = ("native_k_scale_buffer", "native_v_scale_buffer")
_WORKSPACES = ("dq_k_buffer", "dq_v_buffer")
"""Scratch space, into which each layer in turn is dequantized."""
_BUFFERS = {
    "MHATokenToKVPool": _MHA,
    "MHATokenToKVPoolMXFP8": _MHA + _SCALES,
    "MLATokenToKVPool": _MLA,
    "MLATokenToKVPoolFP4": (*_MLA, "kv_scale_buffer"),
    "DSATokenToKVPool": _MLA,
}
_FP4_RECIPES = ("nvfp4", "fp4_mx_block16", "fp4_e4m3_block16")
_PAGE_MAJOR_LAYOUTS = ("hnd", "vectorized_5d")
_V4_TOKENS_PER_ROW = {
    "swa": 1,
    "deepseek_v4_c4": 4,
    "deepseek_v4_c4_indexer": 4,
    "deepseek_v4_c4_indexer_scale": 4,
    "deepseek_v4_c128": 128,
}
_V4_STATES = ("deepseek_v4_c4_state", "deepseek_v4_c4_indexer_state")


@dataclass(frozen=True, slots=True)
class Buffers:
    """Tensors of one layout, usually one per layer."""

    order: str
    """Names the layout. It goes into shard labels, and so into stored keys."""
    tensors: Sequence[tuple[str, torch.Tensor]]
    """Each with a name for error messages."""
    items_per_page: int = 1
    """A page is this many entries along the first axis of every tensor."""


def attention_buffers(pool: Any) -> Iterator[Buffers]:
    """Of an MHA or MLA pool: its KV, then any scales and index keys."""
    kind = type(pool).__name__
    if kind not in _BUFFERS:
        refuse(f"the layout of a {kind}")
    known = _BUFFERS[kind]
    if getattr(getattr(pool, "quant_method", None), "name", None) in _FP4_RECIPES:
        known += _SCALES + _PAGED_SCALES
    held = [name for name in known if getattr(pool, name) is not None]
    for name, value in vars(pool).items():
        if name.endswith("_buffer") and name not in (*known, *_WORKSPACES) and value is not None:
            refuse(f"{kind}.{name}")
    data = [name for name in held if name in _MHA + _MLA]
    scales = [name for name in held if name not in data]
    order = "mla" if is_latent(pool) else pool.kv_cache_layout
    if order not in ("mla", "nhd", *(() if scales else _PAGE_MAJOR_LAYOUTS)):
        refuse(f"the {order} layout of a {kind}")

    def layers(*names: str) -> list[tuple[str, torch.Tensor]]:
        return [(f"{kind}.{name}", tensor) for name in names for tensor in getattr(pool, name)]

    items_per_page = 1 if order in _PAGE_MAJOR_LAYOUTS else pool.page_size
    yield Buffers(f"{order} {pool.dtype}", layers(*data), items_per_page)
    for name in scales:
        if name in _PAGED_SCALES or getattr(pool, "mxfp8_sf_interleaved", False):
            yield Buffers("paged scales", layers(name))
        else:
            yield Buffers("scales", layers(name), pool.page_size)
    if kind == "DSATokenToKVPool":
        yield from _index_buffers(pool)


def is_latent(pool: Any) -> bool:
    """Whether it holds MLA's latent KV, which is the same on every TP rank."""
    return "kv_buffer" in _BUFFERS[type(pool).__name__]


def deepseek_v4_buffers(pool: Any, paged_as: str) -> Iterator[Buffers]:
    """What SGLang lists as lying on its "kv" pages (compressed KV and index keys), or on its "swa"
    pages (the window, and the compressors' unfinished inputs)."""
    if pool.swa_kv_pool is None or pool.swa_req_ring_size is not None:
        refuse("a DeepSeek-V4 window that is kept per request")
    for info in pool.get_device_pool_infos():
        name, region = info.pool_name.value, info.buffer_info
        if info.indices_from_pool.value != paged_as:
            continue
        if name in _V4_STATES:
            order, tensors = region.states[0].dtype, [state.pages for state in region.states]
        elif name not in _V4_TOKENS_PER_ROW:
            refuse(f"the {name} cache")
        elif region.page_slots * _V4_TOKENS_PER_ROW[name] != pool.page_size:
            refuse(f"the {name} cache in pages of {region.page_slots} rows")
        else:
            order, tensors = region.layout, region.buffers
        short_name = name.removeprefix("deepseek_v4_")
        yield Buffers(f"{short_name} {order}", [(name, tensor) for tensor in tensors])


def state_buffers(state: Any) -> Buffers:
    pool = state.pool
    if (kind := type(pool).__name__) != "MambaPool":
        refuse(f"the state of a {kind}")
    for other in (state.ckpt_pool, state.own_state, *pool._slot_siblings):
        if other is not None:
            refuse(f"the state in a {type(other).__name__}")
    for name, value in vars(pool.mamba_cache).items():
        # Intermediate states are a verification step's scratch space.
        known = name in ("conv", "temporal") or name.startswith("intermediate_")
        if not known and value is not None:
            refuse(f"the state tensor {name}")
    states = [("conv", conv) for conv in pool.mamba_cache.conv]
    states.append(("temporal", pool.mamba_cache.temporal))
    tensors = [(f"the state tensor {n}", layer) for n, s in states if s.numel() for layer in s]
    return Buffers("state", tensors)


def _index_buffers(pool: Any) -> Iterator[Buffers]:
    """Sparse attention's index keys, from SGLang's list. Its first item is the latent KV."""
    for info in pool.get_device_pool_infos()[1:]:
        name, keys = info.pool_name.value, info.buffer_info
        if name not in ("indexer", "indexer_scale"):
            refuse(f"the {name} cache")
        yield Buffers(keys.key_layout.value, [(name, pages) for pages in keys.page_views()])


def refuse(what: str) -> NoReturn:
    raise ConfigError(f"kvplug does not know how to store {what}")
