"""One rank's caches as groups and pages. An unknown layout stops start-up, and is named.

SGLang has a key for each page and none for a token, so a page is the unit of copying. Every
layout below keeps a page of a layer in one piece, and its order inside does not matter.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.allocator.swa import is_swa_req_ring
from sglang.srt.runtime_context import get_disagg, get_parallel

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState, SlidingWindow
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.transfer.copier import Pages

POOL_NAMES = {FullAttention: "kv", SlidingWindow: "swa", RecurrentState: "mamba"}
_COMPONENT_NAMES = {FullAttention: "FULL", SlidingWindow: "SWA", RecurrentState: "MAMBA"}
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
_BUFFERS = {"MHATokenToKVPool": ("k_buffer", "v_buffer"), "MLATokenToKVPool": ("kv_buffer",)}
_PAGE_MAJOR_LAYOUTS = ("hnd", "vectorized_5d")


@dataclass(frozen=True, slots=True)
class _RankCache:
    group: Group
    pages: Pages
    replicas: int = 1
    """How many consecutive TP ranks hold the same bytes."""


def read_caches(
    params: Any, components: Collection[Any], kv_heads: int | None
) -> list[tuple[Shard, Pages]]:
    """What this rank holds of each group, full attention first. `kv_heads` is every layer's."""
    _check_deployment(params)
    caches = list(_caches(params, kv_heads))
    ours = sorted(_COMPONENT_NAMES[type(cache.group)] for cache in caches)
    if ours != (theirs := sorted(component.name for component in components)):
        _refuse(f"a radix tree of {' + '.join(theirs)} over caches of {' + '.join(ours)}")
    return [(_shard(index, cache), cache.pages) for index, cache in enumerate(caches)]


def _check_deployment(params: Any) -> None:
    if (allocator := type(params.token_to_kv_pool_allocator).__name__) not in _ALLOCATORS:
        _refuse(f"the pages of a {allocator}")
    if params.is_eagle or params.mtp_draft_device_pools or params.sidecar_draft_device_pools:
        _refuse("a draft model's KV; drop --speculative-algorithm")
    if params.attn_cp_size > 1:
        _refuse("KV under prefill context parallelism; drop --attn-cp-size")
    # A decode server's matches ignore windows, but its tree still owns them.
    owns_windows = params.swa_gates_prefix_match or (
        get_disagg().disaggregation_mode == "decode"
        and not is_swa_req_ring(params.token_to_kv_pool_allocator)
    )
    if not owns_windows or params.decoder_swa_bounded_replay:
        _refuse("a sliding window that the radix tree does not own")


def _caches(params: Any, kv_heads: int | None) -> Iterator[_RankCache]:
    allocator, page_tokens = params.token_to_kv_pool_allocator, params.page_size
    pool = allocator.get_kvcache()
    dcp = get_parallel().attn_dcp_size
    full = FullAttention(page_tokens, dcp, opaque=True)
    match type(pool).__name__:
        case "SWAKVPool":
            window_tokens = params.sliding_window_size
            window = SlidingWindow(page_tokens, dcp, opaque=True, window_tokens=window_tokens)
            yield _attention(full, pool.full_kv_pool, kv_heads)
            yield _attention(window, pool.swa_kv_pool, kv_heads)
        case "HybridLinearKVPool":
            yield _attention(full, pool.full_kv_pool, kv_heads)
        case _:
            yield _attention(full, pool, kv_heads)
    if allocator.state is not None:
        yield _RankCache(RecurrentState(page_tokens), _state_pages(allocator.state))


def _attention(group: Group, pool: Any, kv_heads: int | None) -> _RankCache:
    kind = type(pool).__name__
    if kind not in _BUFFERS:
        _refuse(f"the layout of a {kind}")
    for name, value in vars(pool).items():
        if name.endswith("_buffer") and name not in _BUFFERS[kind] and value is not None:
            _refuse(f"{kind}.{name}")
    if pool.page_size * group.dcp != group.tokens_per_block or getattr(pool, "dcp_replicated", 0):
        _refuse(f"a {kind} that DCP {group.dcp} does not split page by page")
    is_mla = kind == "MLATokenToKVPool"
    order = "mla" if is_mla else pool.kv_cache_layout
    if order not in ("mla", "nhd", *_PAGE_MAJOR_LAYOUTS):
        _refuse(f"the {order} layout of a {kind}")

    tensors = [
        (f"{kind}.{name}", tensor) for name in _BUFFERS[kind] for tensor in getattr(pool, name)
    ]
    items_per_page = 1 if order in _PAGE_MAJOR_LAYOUTS else pool.page_size
    pages = _pages(f"{order} {pool.dtype}", tensors, items_per_page)
    # DCP gives every rank of a group other tokens; the shard's DCP rank tells those apart.
    ranks = get_parallel().attn_tp_size
    if is_mla:
        return _RankCache(group, pages, replicas=ranks)
    if kv_heads and group.dcp == pool.head_num == 1 and ranks % kv_heads == 0:
        return _RankCache(group, pages, replicas=ranks // kv_heads)
    return _RankCache(group, pages)


def _state_pages(state: Any) -> Pages:
    pool = state.pool
    if (kind := type(pool).__name__) != "MambaPool":
        _refuse(f"the state of a {kind}")
    for other in (state.ckpt_pool, state.own_state, *pool._slot_siblings):
        if other is not None:
            _refuse(f"the state in a {type(other).__name__}")
    for name, value in vars(pool.mamba_cache).items():
        # Intermediate states are a verification step's scratch space.
        known = name in ("conv", "temporal") or name.startswith("intermediate_")
        if not known and value is not None:
            _refuse(f"the state tensor {name}")
    states = [("conv", conv) for conv in pool.mamba_cache.conv]
    states.append(("temporal", pool.mamba_cache.temporal))
    tensors = [(f"the state tensor {n}", layer) for n, s in states if s.numel() for layer in s]
    return _pages("state", tensors, items_per_page=1)


def _pages(order: str, tensors: Sequence[tuple[str, torch.Tensor]], items_per_page: int) -> Pages:
    """A page is `items_per_page` entries along the first axis of every tensor."""
    if not tensors:
        _refuse("a cache with no layers")
    buffers, planes = [], []
    for index, (name, tensor) in enumerate(tensors):
        if not tensor.numel() or not tensor.is_contiguous():
            _refuse(f"{name} of shape {tuple(tensor.shape)} and strides {tensor.stride()}")
        page_bytes = tensor[0].nbytes * items_per_page
        buffers.append(tensor.view(-1).view(torch.uint8))
        planes.append(Plane(index, 0, page_bytes, page_bytes))
    shapes = dict.fromkeys(f"{t.dtype}{list(t.shape[1:])}" for _, t in tensors)
    name = f"{order} {len(tensors)} x {' '.join(shapes)}".replace("torch.", "")
    pages = min(len(tensor) for _, tensor in tensors) // items_per_page
    return Pages(PageLayout(name, tuple(planes), 1, pages), tuple(buffers))


def _shard(index: int, cache: _RankCache) -> Shard:
    parallel, group, layout = get_parallel(), cache.group, cache.pages.layout
    dcp_rank = parallel.attn_dcp_rank if group.dcp > 1 else 0
    share, shares = (n // cache.replicas for n in (parallel.attn_tp_rank, parallel.attn_tp_size))
    label = (
        f"sglang {POOL_NAMES[type(group)]}; {layout.name}; page {group.tokens_per_block}; "
        f"heads {share}/{shares}; dcp {dcp_rank}/{group.dcp}"
    )
    return Shard(label, index, group, layout.row_bytes, dcp_rank)


def _refuse(what: str) -> NoReturn:
    raise ConfigError(f"kvplug does not know how to store {what}")
