"""One rank's caches as groups and shards. A draft model's layers lie on the target's pages."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.layers.dcp.layout import dsa_shards_index_k
from sglang.srt.mem_cache.allocator.swa import is_swa_req_ring
from sglang.srt.runtime_context import get_disagg, get_parallel, get_spec

from vllm_kvplug.engines.sglang.buffers import (
    Buffers,
    attention_buffers,
    deepseek_v4_buffers,
    is_latent,
    refuse,
    state_buffers,
)
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState, SlidingWindow
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.transfer.copier import Pages

POOL_NAMES = {FullAttention: "kv", SlidingWindow: "swa", RecurrentState: "mamba"}
_COMPONENT_NAMES = {FullAttention: "FULL", SlidingWindow: "SWA", RecurrentState: "MAMBA"}
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")


@dataclass(frozen=True, slots=True)
class _RankCache:
    group: Group
    buffers: Sequence[Buffers]
    replicas: int = 1
    """How many consecutive TP ranks hold the same bytes."""


def read_caches(
    params: Any, components: Collection[Any], kv_heads: int | None
) -> list[tuple[Shard, Pages]]:
    """What this rank holds of each group, full attention first. `kv_heads` is every layer's."""
    _check_deployment(params)
    allocator = params.token_to_kv_pool_allocator
    caches = list(_attention_caches(params, allocator.get_kvcache(), kv_heads))
    if allocator.state is not None:
        state = state_buffers(allocator.state)
        caches.append(_RankCache(RecurrentState(params.page_size), [state]))
    groups = [cache.group for cache in caches]
    ours = sorted(_COMPONENT_NAMES[type(group)] for group in groups)
    if ours != (theirs := sorted(component.name for component in components)):
        refuse(f"a radix tree of {' + '.join(theirs)} over caches of {' + '.join(ours)}")

    # A draft joins the target's shard, unless other ranks repeat only one of the two.
    shards = {(cache.group, cache.replicas): list(cache.buffers) for cache in caches}
    for draft in _draft_caches(params):
        if draft.group not in groups:
            refuse(f"a draft's {draft.group.kind} layers, since its target has none")
        named = (replace(each, order=f"draft {each.order}") for each in draft.buffers)
        shards.setdefault((draft.group, draft.replicas), []).extend(named)
    held = [(group, replicas, _pages(buffers)) for (group, replicas), buffers in shards.items()]
    return [(_shard(groups.index(g), g, replicas, p.layout), p) for g, replicas, p in held]


def _check_deployment(params: Any) -> None:
    allocator = params.token_to_kv_pool_allocator
    if (kind := type(allocator).__name__) not in _ALLOCATORS:
        refuse(f"the pages of a {kind}")
    if (params.mtp_draft_device_pools or params.sidecar_draft_device_pools) and not params.is_eagle:
        refuse(f"the KV of a {get_spec().speculative_algorithm} draft; MTP and EAGLE work")
    if params.mtp_draft_mamba_pools:
        refuse("a draft model's own recurrent state")
    if params.attn_cp_size > 1:
        refuse("KV under prefill context parallelism; drop --attn-cp-size")
    # A decode server's matches ignore windows, but its tree still owns them.
    owns_windows = params.swa_gates_prefix_match or (
        get_disagg().disaggregation_mode == "decode" and not is_swa_req_ring(allocator)
    )
    if not owns_windows or params.decoder_swa_bounded_replay:
        refuse("a sliding window that the radix tree does not own")


def _draft_caches(params: Any) -> Iterator[_RankCache]:
    for pool in (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        caches = _attention_caches(params, pool, kv_heads=None, is_draft=True)
        yield from (cache for cache in caches if any(each.tensors for each in cache.buffers))


def _attention_caches(
    params: Any, pool: Any, kv_heads: int | None, is_draft: bool = False
) -> Iterator[_RankCache]:
    parallel, page_tokens = get_parallel(), params.page_size
    dcp, window_tokens = parallel.attn_dcp_size, params.swa_retain_window or 0
    full = FullAttention(page_tokens, dcp, opaque=True)
    window = SlidingWindow(page_tokens, dcp, opaque=True, window_tokens=window_tokens)
    match type(pool).__name__:
        case "DeepSeekV4TokenToKVPool":
            _check_page_size(pool, full, is_split=True)
            for group in (full, window):
                buffers = list(deepseek_v4_buffers(pool, POOL_NAMES[type(group)]))
                yield _RankCache(group, buffers, replicas=parallel.attn_tp_size)
        case "SWAKVPool":
            yield _attention(full, pool.full_kv_pool, kv_heads, is_draft)
            # A draft may keep its window layers' KV for every token, on the full pages.
            paged_as = full if pool.swa_uses_full_indices else window
            yield _attention(paged_as, pool.swa_kv_pool, kv_heads, is_draft)
        case "HybridLinearKVPool":
            yield _attention(full, pool.full_kv_pool, kv_heads, is_draft)
        case _:
            yield _attention(full, pool, kv_heads, is_draft)


def _attention(group: Group, pool: Any, kv_heads: int | None, is_draft: bool) -> _RankCache:
    buffers = list(attention_buffers(pool))
    # A draft that does not run under DCP holds whole pages on every rank.
    _check_page_size(pool, group, is_split=not is_draft or pool.rows_are_dcp_collapsed)
    # DCP gives every rank of a group other tokens; the shard's DCP rank tells those apart.
    ranks = get_parallel().attn_tp_size
    if is_latent(pool):
        return _RankCache(group, buffers, replicas=ranks)
    if kv_heads and group.dcp == pool.head_num == 1 and ranks % kv_heads == 0:
        return _RankCache(group, buffers, replicas=ranks // kv_heads)
    return _RankCache(group, buffers)


def _check_page_size(pool: Any, group: Group, is_split: bool) -> None:
    """`is_split` if each DCP rank should hold only its share of a page."""
    kind = type(pool).__name__
    fits = pool.page_size * (group.dcp if is_split else 1) == group.tokens_per_block
    if not fits or (is_split and getattr(pool, "dcp_replicated", False)):
        refuse(f"a {kind} that DCP {group.dcp} does not split page by page")
    if kind == "DSATokenToKVPool" and is_split and group.dcp > 1 and not dsa_shards_index_k():
        refuse(f"index keys that DCP {group.dcp} does not split")


def _pages(layouts: Iterable[Buffers]) -> Pages:
    buffers: list[torch.Tensor] = []
    planes, page_counts = [], []
    by_order: dict[str, list[torch.Tensor]] = {}
    for layout in layouts:
        for name, tensor in layout.tensors:
            if not tensor.numel() or not tensor.is_contiguous():
                refuse(f"{name} of shape {tuple(tensor.shape)} and strides {tensor.stride()}")
            page_bytes = tensor[0].nbytes * layout.items_per_page
            planes.append(Plane(len(buffers), 0, page_bytes, page_bytes))
            buffers.append(tensor.view(-1).view(torch.uint8))
            page_counts.append(len(tensor) // layout.items_per_page)
            by_order.setdefault(layout.order, []).append(tensor)
    if not buffers:
        refuse("a cache with no layers")
    name = " + ".join(_describe(order, tensors) for order, tensors in by_order.items())
    return Pages(PageLayout(name, tuple(planes), 1, min(page_counts)), tuple(buffers))


def _describe(order: str, tensors: Sequence[torch.Tensor]) -> str:
    shapes = dict.fromkeys(f"{tensor.dtype}{list(tensor.shape[1:])}" for tensor in tensors)
    return f"{order} {len(tensors)} x {' '.join(shapes)}".replace("torch.", "")


def _shard(index: int, group: Group, replicas: int, layout: PageLayout) -> Shard:
    parallel = get_parallel()
    dcp_rank = parallel.attn_dcp_rank if group.dcp > 1 else 0
    share, shares = (n // replicas for n in (parallel.attn_tp_rank, parallel.attn_tp_size))
    label = (
        f"sglang {POOL_NAMES[type(group)]}; {layout.name}; page {group.tokens_per_block}; "
        f"heads {share}/{shares}; dcp {dcp_rank}/{group.dcp}"
    )
    return Shard(label, index, group, layout.row_bytes, dcp_rank)
