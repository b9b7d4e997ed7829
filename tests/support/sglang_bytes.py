"""Where a token's bytes lie in SGLang's pools, and the noise that the rig writes there.

Tensors are found by walking each pool's attributes, and not from the lists that kvplug reads.
"""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch


@dataclass(frozen=True)
class Layer:
    """One tensor, as bytes of shape `[page, row, ...]`."""

    rows: torch.Tensor
    page_tokens: int
    tokens_per_row: int = 1
    is_window: bool = False
    by_head: bool = False

    @property
    def row_shape(self):
        return self.rows.shape[2:]

    def keeps(self, positions):
        """A compressed row is written by its last token. A ring keeps its page's last rows."""
        if self.tokens_per_row > 1:
            return (positions + 1) % self.tokens_per_row == 0
        return positions % self.page_tokens >= self.page_tokens - self.rows.shape[1]

    def index(self, slots):
        return slots // self.page_tokens, slots // self.tokens_per_row % self.rows.shape[1]


def layers_of(pool):
    if hasattr(pool, "compress_state_pools"):
        yield from _deepseek_v4_layers(pool)
    elif hasattr(pool, "full_kv_pool"):
        yield from layers_of(pool.full_kv_pool)
        if window := getattr(pool, "swa_kv_pool", None):
            is_window = not pool.swa_uses_full_indices
            yield from (replace(layer, is_window=is_window) for layer in layers_of(window))
    else:
        yield from _attention_layers(pool)


def _attention_layers(pool):
    page, by_head = pool.page_size, hasattr(pool, "k_buffer")
    for name, tensors in vars(pool).items():
        if name.endswith("_buffer") and isinstance(tensors, list):
            for tensor in tensors:
                rows = tensor.view(torch.uint8)
                if getattr(pool, "use_hnd", False):
                    rows = rows.transpose(1, 2)
                else:
                    rows = rows.view(pool.size // page + 1, page, -1)
                yield Layer(rows, page, by_head=by_head)
    for tensor in getattr(pool, "index_k_with_scale_buffer", ()):
        if tensor.numel():
            yield _paged(tensor, page, pool.index_kpool)


def _deepseek_v4_layers(pool):
    page = pool.page_size
    for tensor in pool.swa_kv_pool.kv_buffer:
        yield replace(_paged(tensor, page, 1), is_window=True)
    for ratio, compressed in pool.kv_pools.items():
        yield from (_paged(tensor, page, ratio) for tensor in compressed.kv_buffer)
    for ratio, index in pool.index_pools.items():
        yield from (_paged(tensor, page, ratio) for tensor in index.index_k_with_scale_buffer)
    for state in (*pool.compress_state_pools, *pool.indexer_compress_state_pools):
        if state is not None and not state.request_scoped:
            ring, rows = state.ring_size, state.kv_score_buffer.kv_score.view(torch.uint8)
            rings = rows[: len(rows) // ring * ring].unflatten(0, (-1, ring))
            yield Layer(rings, page, is_window=True)


def _paged(tensor, page_tokens, tokens_per_row):
    rows = tensor.view(torch.uint8).view(len(tensor), page_tokens // tokens_per_row, -1)
    return Layer(rows, page_tokens, tokens_per_row)


def prefix_seeds(tokens):
    weights = np.arange(1, len(tokens) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    seeds = np.cumsum(np.array(tokens, np.uint64) * weights, dtype=np.uint64)
    return seeds ^ (seeds >> np.uint64(32))


def noise(seeds, place, shape):
    """Bytes of that shape for each seed, which differ from place to place."""
    size_bytes, salt = math.prod(shape), np.random.default_rng(zlib.crc32(repr(place).encode()))
    factors = salt.integers(1 << 63, size=-(-size_bytes // 8), dtype=np.uint64) | np.uint64(1)
    words = np.multiply.outer(seeds, factors)
    return torch.from_numpy(words.view(np.uint8)[:, :size_bytes]).unflatten(1, shape)


def heads_of_rank(total, rank, ranks):
    """As SGLang's weight loaders deal them out. With too few, neighbours repeat one."""
    if total < ranks:
        return slice(head := rank // (ranks // total), head + 1)
    return slice(rank * (total // ranks), (rank + 1) * (total // ranks))


def conv_state(seed, layer, config, rank, ranks):
    """The bytes of a GDN layer's `[channel, tap]`: the rank's heads of q, then of k, then of v."""
    keys = config.linear_num_key_heads, config.linear_key_head_dim
    values = config.linear_num_value_heads, config.linear_value_head_dim
    channel_bytes, shares = 2 * (config.linear_conv_kernel_dim - 1), []
    for part, (heads, dim) in {"q": keys, "k": keys, "v": values}.items():
        (whole,) = noise(seed, (layer, part), (heads, dim, channel_bytes))
        shares.append(whole[heads_of_rank(heads, rank, ranks)].flatten(0, 1))
    return torch.cat(shares)


def temporal_state(seed, layer, config, rank, ranks):
    """The rank's `[head, v, k]` in float32, between 1/128 and 2 so that any dtype can round it."""
    heads = config.linear_num_value_heads
    shape = heads, config.linear_value_head_dim, 4 * config.linear_key_head_dim
    (whole,) = noise(seed, (layer, "temporal"), shape)
    bits = whole[heads_of_rank(heads, rank, ranks)].view(torch.int32)
    return (bits & ~0x7C000000 | 0x3C000000).view(torch.float32)
