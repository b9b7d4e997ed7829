"""The newest model families, with the caches of a few of their layers at their real sizes.

vLLM's model code gives each spec: see `vllm_layers`. The backends are those of a Hopper GPU. Sizes
are the publishers' where a config is out, and else the defaults in the model's code.
"""

from dataclasses import replace

from tests.support.rig.blueprint import KDA, STATE, Blueprint, Layer
from tests.support.vllm_layers import Module

_LAYERS, _BACKENDS = "vllm.model_executor.layers.attention", "vllm.v1.attention.backends"
_V4, _V41 = "vllm.models.deepseek_v4", "vllm.models.deepseek_v41"
_GLM, _QWEN = "vllm.models.glm5next.common.attention", "vllm.models.qwen4_exp"
_HY = "vllm.models.hy_v4_flash"
TRITON = f"{_BACKENDS}.triton_attn:TritonAttentionBackend"
SPARSE_MLA = f"{_BACKENDS}.mla.flashmla_sparse:FlashMLASparseBackend"


def _layer(kind, cls, backend=None, *, layer=None, **values):
    """`layer` has the rig's facts about it, and `values` are for vLLM's class."""
    return Layer(kind, module=Module(cls, values, backend), **{"heads": 1} | (layer or {}))


def attention(heads, head_size, backend=TRITON, window=None, draft=False):
    return _layer(
        "drafter" if draft else "window" if window else "attention",
        f"{_LAYERS}.attention:Attention",
        backend,
        layer={"heads": heads, "window": window or 0},
        **_heads(heads, head_size),
        sliding_window=window,
        **{"is_draft_layer": True} if draft else {},
    )


def local_attention(heads, head_size, size):
    return _layer(
        "local",
        f"{_LAYERS}.chunked_local_attention:ChunkedLocalAttention",
        TRITON,
        layer={"heads": heads, "window": size},
        **_heads(heads, head_size),
        attention_chunk_size=size,
    )


def _heads(heads, head_size):
    return {"num_kv_heads": heads, "head_size": head_size, "head_size_v": head_size}


def sparse_mla(head_size=576, backend=SPARSE_MLA):
    return _layer("mla", f"{_LAYERS}.mla_attention:MLAAttention", backend, head_size=head_size)


def indexer(cls, ratio=1, **values):
    """Keys of 128 bytes, each with a scale of 4."""
    facts = {"ratio": ratio, "scale_bytes": 4}
    return _layer("mla", cls, layer=facts, **{"head_dim": 132, "dtype": "uint8"} | values)


def _ring(cls, ratio, /, **values):
    return _layer("ring", cls, layer={"ratio": ratio}, **values)


def _v4_window(replayed=False, **values):
    return _layer(
        "replayed" if replayed else "window",
        f"{_BACKENDS}.mla.sparse_swa:DeepseekV4SWACache",
        layer={"window": 128, "scale_bytes": 8},
        head_dim=512,
        window_size=128,
        dtype="uint8",
        bounded_replay=replayed,
        **values,
    )


def _v4_rows(package, ratio, **values):
    return _layer(
        "mla",
        f"{package}.attention:DeepseekV4Attention",
        f"{package}.sparse_mla:DeepseekV4FlashMLABackend",
        layer={"ratio": ratio, "scale_bytes": 8},
        head_dim=512,
        compress_ratio=ratio,
        **values,
    )


def _v4_compressor(ratio, head_dim):
    groups = 2 if ratio == 4 else 1  # A C4 row also covers the 4 tokens before its own.
    return _layer(
        "window",
        f"{_V4}.compressor:CompressorStateCache",
        layer={"window": groups * ratio},
        state_dim=2 * groups * head_dim,
        dtype="float32",
        compress_ratio=ratio,
    )


def _v41(replayed):
    sizes = {"kv_page_alignment": 576, "compressed_bytes_per_token": 584}
    return (
        _v4_window(replayed, block_size=32),
        _v4_rows(_V41, 2, is_kv_source=True, **sizes),
        indexer(f"{_V41}.attention:DeepseekV4IndexerCache", 2, compress_ratio=2),
        _ring(f"{_V41}.compressor:CompressorStateCache", 2, state_dim=1024, dtype="float32"),
        _v4_window(replayed, block_size=32),
        _v4_rows(_V41, 1, is_kv_source=True, **sizes),
    )


def _qsa(kind, classes, **values):
    names = tuple(
        f"{_QWEN}.common.{module}:{cls}"
        for module, cls in zip(("qsa_indexer", "qsa_cache"), classes, strict=True)
    )
    sizes = {"head_size": 128, "dtype": "bfloat16", "compress_ratio": 4}
    return _layer(kind, names, layer={"ratio": 4}, **sizes, **values)


def _family(*layers, max_model_len=4096, **fields):
    return Blueprint(layers, settings={}, **fields).but(max_model_len=max_model_len)


_PACKED = {"layout": "BLHNC", "kv_dtype": "fp8_ds_mla"}
_DSA = sparse_mla(), indexer("vllm.model_executor.models.deepseek_v2:DeepseekV32IndexerCache")
_KIMI_DSA = sparse_mla(), indexer("vllm.models.kimi_k3.common.dsa_cache:KimiK3IndexerCache")
_GEMMA = f"{_BACKENDS}.triton_flash_attn:TritonFlashAttentionBackend"

FAMILIES = {
    # GLM-5 has the same caches, from the same code.
    "deepseek-v3.2": _family(*_DSA, *_DSA, block=64, blocks=100, kv_dtype="fp8_ds_mla"),
    "deepseek-v4": _family(
        _v4_window(),
        _v4_rows(_V4, 4),
        _v4_compressor(4, 512),
        indexer(f"{_V4}.attention:DeepseekV4IndexerCache", 4, compress_ratio=4),
        _v4_compressor(4, 128),
        _v4_window(),
        _v4_rows(_V4, 128),
        _v4_compressor(128, 512),
        block=256,
        blocks=1200,
        **_PACKED,
    ),
    "deepseek-v4.1": _family(*_v41(replayed=True), block=128, blocks=300, **_PACKED),
    "deepseek-v4.1 without replay": _family(
        *_v41(replayed=False), block=128, blocks=300, **_PACKED
    ),
    # One rank's share at TP8.
    "kimi-k3.1": _family(KDA, *_KIMI_DSA, *_KIMI_DSA, block=1024, blocks=32, **_PACKED),
    "glm5next": _family(
        replace(KDA, state_shapes=((3, 3072), (8, 128, 128))),
        sparse_mla(512),
        indexer(f"{_GLM}:Glm5NextIndexerCache", 16, index_kpool=16),
        _ring(f"{_GLM}:Glm5NextTailCache", 16, head_dim=128, dtype="bfloat16", index_kpool=16),
        block=1024,
        blocks=40,
        layout="BLHNC",
    ),
    "qwen4exp": _family(
        replace(STATE, state_shapes=((3, 4096), (16, 128, 128))),
        _layer(
            "attention",
            f"{_QWEN}.nvidia.model:Qwen4ExpQSAAttention",
            tuple(
                f"{_QWEN}.nvidia.qsa:Qwen4ExpQSA{each}Backend" for each in ("", "FlashAttention")
            ),
            num_kv_heads=1,
            head_dim=256,
        ),
        _qsa("mla", ("QSACompressedKeyCache", "QSACompressedKeyCache")),
        _qsa("ring", ("QSARawKeyCache", "QSAKeyStateCache")),
        block=1056,
        blocks=40,
        layout="BLNHC",
    ),
    "hy-v4-flash": _family(
        sparse_mla(backend=f"{_HY}.nvidia.swa:FlashSparseBackend"),
        _layer(
            "mla",
            f"{_HY}.common.indexpool_cache:IndexPoolCache",
            layer={"ratio": 4, "scale_bytes": 4},
            ratio=4,
        ),
        _ring(f"{_HY}.common.indexpool_cache:IndexPoolCache", 4, ratio=4, tail=True),
        block=256,
        blocks=60,
        **_PACKED,
    ),
    # One rank's share at TP8.
    "llama-4": _family(
        *[local_attention(1, 128, 8192)] * 3, attention(1, 128), blocks=4800, max_model_len=20_000
    ),
    "dflash": _family(
        attention(2, 128), attention(2, 128, window=512, draft=True), speculation="dflash"
    ).but(blocks=600),
    "gemma with images": _family(
        attention(2, 256, _GEMMA, window=1024), attention(1, 512, _GEMMA), blocks=800
    ),
    "inline scales": _family(
        attention(2, 128), blocks=400, kv_dtype="int8_per_token_head", layout="LBHNC"
    ),
}


def is_available(name):
    """Whether the installed vLLM has the family."""
    from tests.support.rig import configs  # noqa: F401  It chooses vLLM's platform.

    return all(layer.module.is_available() for layer in FAMILIES[name].layers if layer.module)
