"""The order of bytes in the pages of each attention backend that kvplug knows.

Backends are listed by exact class name: others, some with other layouts, have the same
`get_name()`. One that is not listed is opaque, and only its whole blocks are copied.
"""

import re
from enum import StrEnum


class Order(StrEnum):
    DECLARED = "declared"
    """The bytes lie as the view's shape and strides say."""
    TRANSPOSED_KEYS = "transposed-keys"
    """In each head, keys as `[dim, row]`, then values as `[row, dim]`."""
    SCALES_LAST = "scales-last"
    """In each kernel page, the values of all rows, then the scales of all rows."""
    OPAQUE = "opaque"


SCALE_BYTES = {68: 4, 132: 4, 584: 8}
"""Of a `SCALES_LAST` row, by its size: an MXFP4 or fp8 indexer key, or a DeepSeek-V4 fp8 row."""

# A layout's records are named after it. So nothing can be added to these three, since a new entry
# would lose the records that were stored while it was opaque. Add it to `order_in_blocks`.
LATENT_BACKENDS = (
    "CutlassMLABackend",
    "FlashAttnMLABackend",
    "FlashInferMLABackend",
    "FlashMLABackend",
    "KimiK3KvBalancedMLABackend",
    "TokenspeedMLABackend",
    "TritonMLABackend",
)
_ORDERS = {
    "CPUAttentionBackend": Order.TRANSPOSED_KEYS,
    "FlashAttentionBackend": Order.DECLARED,
    "FlashInferBackend": Order.DECLARED,
    "TritonAttentionBackend": Order.DECLARED,
    **dict.fromkeys(LATENT_BACKENDS, Order.DECLARED),
}
_PLAIN_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")

_WRITERS = {
    "TritonFlashAttentionBackend": "TritonAttentionBackend",
    "TritonFlashInferBackend": "TritonAttentionBackend",
}
"""Backends that are composed of two, and the one that writes the cache for both."""
_LOCAL_PREFIX = re.compile(r"^ChunkedLocalAttention_\d+_")
"""vLLM derives such a backend from another, and changes only its block tables."""
_INLINE_SCALE_DTYPES = ("fp8_per_token_head", "int8_per_token_head")
_SPARSE_MLA = (
    "FlashAttnMLASparseBackend",
    "FlashAttnMLASparseFA4Backend",
    "FlashInferMLASparseSM120Backend",
    "FlashInferMLASparseSM90Backend",
    "FlashInferMLASparseTRTLLMBackend",
    "FlashMLASparseBackend",
)
_INDEXERS = (
    "DeepseekV32IndexerBackend",
    "DeepseekV4IndexerBackend",
    "Glm5NextIndexerBackend",
    "KimiK3IndexerBackend",
)
_DEEPSEEK_V4 = (
    "DeepseekSparseSWABackend",
    "DeepseekSparseSWAFlashInferBackend",
    "DeepseekSparseSWAFlashMLABackend",
    "DeepseekV4FlashInferMLASparseBackend",
    "DeepseekV4FlashMLABackend",
)


def listed_order(backend: str, cache_dtype: str) -> Order:
    """The order of a layer whose records hold rows."""
    return _ORDERS.get(backend, Order.OPAQUE) if cache_dtype in _PLAIN_DTYPES else Order.OPAQUE


def order_in_blocks(backend: str, cache_dtype: str, row_bytes: int, tiles_pages: bool) -> Order:
    """The order of a layer whose records hold whole blocks. `row_bytes` is per head.

    `tiles_pages` is for a platform whose sparse kernels may rearrange a page under the same names.
    """
    backend = _LOCAL_PREFIX.sub("", backend)
    backend = _WRITERS.get(backend, backend)
    if backend == "TritonAttentionBackend" and cache_dtype in _INLINE_SCALE_DTYPES:
        return Order.DECLARED
    if tiles_pages:
        return listed_order(backend, cache_dtype)
    if backend in _SPARSE_MLA and cache_dtype in (*_PLAIN_DTYPES, "fp8_ds_mla"):
        return Order.DECLARED
    if backend in _INDEXERS and row_bytes in (68, 132):
        return Order.SCALES_LAST
    if backend in _DEEPSEEK_V4:
        plain = cache_dtype in _PLAIN_DTYPES and row_bytes in (512, 1024)
        return Order.SCALES_LAST if row_bytes == 584 else Order.DECLARED if plain else Order.OPAQUE
    if backend == "CompressorBackend":  # DeepSeek-V4's rows of float32 that await compression.
        return Order.DECLARED
    return listed_order(backend, cache_dtype)
