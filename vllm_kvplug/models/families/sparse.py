"""Families with sparse attention, which add an indexer's keys and often compress tokens."""

from collections.abc import Iterable

from vllm_kvplug.models.families.fields import (
    LETTERS,
    Fields,
    Json,
    UnknownError,
    attention,
    items,
    latent,
    layer_count,
    marks,
    number,
    numbers,
    periodic_layers,
    section,
)
from vllm_kvplug.models.families.recurrent import kda_state, qwen_next
from vllm_kvplug.models.shape import ATTENTION, NO_CACHE, PRESENT, STATE

_INDEXED_LETTERS = LETTERS | dict.fromkeys(
    ("indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"), ATTENTION
)
_V4_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
_V4_HEAD_DIM, _V4_ROW_BYTES = 512, 584
"""FlashMLA packs a row as 448 fp8 values, 64 bf16 RoPE values and 8 bytes of scales."""
_BF16_BYTES, _FP32_BYTES = 2, 4
_INDEXER_PAGE_ROWS = 32


def deepseek(config: Json) -> Fields:
    """MLA, which is sparse in DeepSeek-V3.2 and GLM-5."""
    fields: Fields = {"layers": ATTENTION * layer_count(config), "mla": latent(config)}
    if config.get("index_topk"):
        fields["block_size"] = 64
        if all(indexed := _own_indexers(config)):
            fields["mla"]["indexer_bytes"] = _indexer_bytes(config)
        else:
            fields["extra"] = _extra("indexer", "full", indexed, _indexer_bytes(config))
    return fields


def deepseek_v4(config: Json) -> Fields:
    """Every layer has a window. Most add compressed rows, and their compressor's latest inputs."""
    ratios = _compress_ratios(config, allowed=(0, 1, 4, 128))
    c4, c128 = ([each == ratio for each in ratios] for ratio in (4, 128))
    # A compressor keeps a value and a score per input. At a ratio of 4, its groups overlap.
    inputs = 2 * _V4_HEAD_DIM * _FP32_BYTES
    index_inputs = 2 * number(config, "index_head_dim") * _FP32_BYTES
    overlapping = {"window_tokens": 8, "block_size": 4}
    extra = [
        *_extra("KV/4", "full", c4, _V4_ROW_BYTES, tokens_per_row=4),
        *_extra("indexer/4", "full", c4, _indexer_bytes(config), tokens_per_row=4),
        *_extra("KV/128", "full", c128, _V4_ROW_BYTES, tokens_per_row=128),
        *_recent_kv(config, "window", block_size=64),
        *_extra("compressors/4", "window", c4, 2 * (inputs + index_inputs), **overlapping),
        *_extra("compressor/128", "window", c128, inputs, window_tokens=128, block_size=8),
    ]
    return _all_extra(config, extra) | {"block_size": 256}


def deepseek_v41(config: Json) -> Fields:
    """A few layers keep rows for all the others, and a hit recomputes the window."""
    ratios = _compress_ratios(config, allowed=(0, 1, 2))
    sources, extra = numbers(config, "kv_source_layer_ids"), []
    owners = {n: [r == n and at in sources for at, r in enumerate(ratios)] for n in (1, 2)}
    for n, layers in owners.items():
        extra += _extra(f"KV/{n}", "full", layers, _V4_ROW_BYTES, tokens_per_row=n)
        extra += _extra(f"indexer/{n}", "full", layers, _indexer_bytes(config), tokens_per_row=n)
    extra += _recent_kv(config, "replayed", block_size=32)
    extra += _ring(owners[2], 2 * _V4_HEAD_DIM * _FP32_BYTES, block_size=8)
    return _all_extra(config, extra) | {"block_size": 64}


def glm5_next(config: Json) -> Fields:
    """KDA beside sparse MLA, whose indexer pools the keys of several tokens."""
    layers = periodic_layers(config, STATE, 4, _INDEXED_LETTERS)
    indexed, ratio = [each == ATTENTION for each in layers], number(config, "index_kpool")
    if config.get("linear_attn_config"):
        linear = section(config, "linear_attn_config")
    else:
        linear = {
            "num_heads": number(config, "linear_num_heads"),
            "head_dim": number(config, "linear_head_dim"),
            "short_conv_kernel_size": number(config, "linear_conv_kernel_dim"),
        }
    return {
        "layers": layers,
        "block_size": ratio * _INDEXER_PAGE_ROWS,
        "mla": latent(config),
        "state": kda_state(linear),
        "extra": [
            *_extra("indexer", "full", indexed, _indexer_bytes(config), tokens_per_row=ratio),
            *_ring(indexed, 2 * number(config, "index_head_dim") * _BF16_BYTES, ratio),
        ],
    }


def qwen4(config: Json) -> Fields:
    """GDN beside sparse attention. Per-layer embeddings (PLE) have a convolution of their own."""
    fields = qwen_next(config, config.get("mamba_ssm_dtype"), _INDEXED_LETTERS)
    layers, extra = fields["layers"], []
    if config.get("indexer_head_dim"):
        indexed = [each == ATTENTION for each in layers]
        key_bytes = number(config, "indexer_head_dim") * _BF16_BYTES
        ratio = number(config, "indexer_compress_ratio")
        extra += _extra("indexer", "full", indexed, key_bytes, tokens_per_row=ratio)
        extra += _ring(indexed, key_bytes, ratio)
    if config.get("ple_layer_ids"):
        ids = numbers(config, "ple_layer_ids")
        embedded = [n in ids for n in range(1, len(layers) + 1)]
        row_bytes = number(config, "hidden_size") * number(config, "hc_count") * _BF16_BYTES
        rows = (number(config, "ple_conv_kernel_size") - 1) * number(config, "ngram_size")
        extra += _extra("PLE", "convolution", embedded, row_bytes, window_tokens=rows)
    return fields | {"extra": extra}


def minimax_m3(config: Json) -> Fields:
    if config.get("layer_types"):
        indexed = [kind == "minimax_m3_sparse" for kind in items(config, "layer_types")]
        key_dim, block = number(config, "index_head_dim"), number(config, "index_block_size")
    else:
        sparse = section(config, "sparse_attention_config")
        indexed = list(map(bool, numbers(sparse, "sparse_attention_freq")))
        key_dim, block = number(sparse, "sparse_index_dim"), number(sparse, "sparse_block_size")
    count = layer_count(config)
    return {
        "layers": ATTENTION * count,
        "block_size": block,
        "attention": attention(config, head_dim_is_implied=False),
        "extra": _extra("indexer", "full", indexed[:count], key_dim * _BF16_BYTES),
    }


def _extra(
    name: str, kind: str, present: Iterable[bool], row_bytes: int, **more: int
) -> list[Fields]:
    """One `Extra`, or none if no layer has it."""
    layers = marks(present)
    fields = {"name": name, "kind": kind, "layers": layers, "row_bytes": row_bytes, **more}
    return [fields] if PRESENT in layers else []


def _ring(present: Iterable[bool], row_bytes: int, block_size: int) -> list[Fields]:
    return _extra("ring", "ring", present, row_bytes, block_size=block_size)


def _recent_kv(config: Json, kind: str, block_size: int) -> list[Fields]:
    sizes = {"window_tokens": number(config, "sliding_window"), "block_size": block_size}
    return _extra("recent KV", kind, [True] * layer_count(config), _V4_ROW_BYTES, **sizes)


def _all_extra(config: Json, extra: list[Fields]) -> Fields:
    if number(config, "head_dim") != _V4_HEAD_DIM:
        raise UnknownError(f"its rows are known only for a head_dim of {_V4_HEAD_DIM}")
    layers = NO_CACHE * layer_count(config)
    return {"layers": layers, "extra": extra, "kv_cache_dtype": "fp8_ds_mla"}


def _indexer_bytes(config: Json) -> int:
    """fp8 keys, with a 4-byte scale for every 128 of them."""
    dim = number(config, "index_head_dim")
    return dim + dim // 128 * 4


def _own_indexers(config: Json) -> list[bool]:
    """Whether each layer has an indexer, or reuses the tokens that an earlier layer's chose."""
    if config.get("indexer_types"):
        return [kind != "shared" for kind in items(config, "indexer_types")]
    layers = range(layer_count(config))
    if pattern := config.get("index_topk_pattern"):
        kinds = pattern if isinstance(pattern, str) else items(config, "index_topk_pattern")
        return [at >= len(kinds) or kinds[at] != "S" for at in layers]
    period = number(config, "index_topk_freq", default=1)
    offset = number(config, "index_skip_topk_offset", default=2, least=0)
    return [max(at - offset + 1, 0) % period == 0 for at in layers]


def _compress_ratios(config: Json, allowed: tuple[int, ...]) -> list[int]:
    """Tokens per compressed row in each layer, or 0. transformers saves them as `layer_types`."""
    if config.get("compress_ratios") or not config.get("layer_types"):
        ratios = numbers(config, "compress_ratios")
    else:
        ratios = [_V4_RATIOS.get(str(kind), -1) for kind in items(config, "layer_types")]
    count = layer_count(config)
    if len(ratios) < count or not set(ratios[:count]).issubset(allowed):
        raise UnknownError(f"it needs a compress ratio among {allowed} for each of {count} layers")
    return ratios[:count]
