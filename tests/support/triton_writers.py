"""Runs the GPU models' own Triton cache writers in Triton's interpreter.

Run it as a module, with TRITON_INTERPRET=1. It prints, by case, the order that kvplug lists and
the orders that find each token where the writer put it. A case that this vLLM lacks is left out.
"""

import json
import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.backends
import triton.language as tl

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}
# vLLM's CPU build turns Triton off unless it has a CPU backend. The interpreter needs none.
with mock.patch.dict(triton.backends.backends, cpu=mock.Mock()):
    import_module("vllm.triton_utils")

from tests.support.vllm_layers import resolve
from vllm_kvplug.engines.vllm.backends import SCALE_BYTES, Order, order_in_blocks
from vllm_kvplug.engines.vllm.layouts import rows_are_tokens

ROWS = 16
ROPE = torch.cat([torch.ones(1024, 32), torch.zeros(1024, 32)], dim=1)
TOP_K = torch.empty(ROWS, 16, dtype=torch.int32)
V4_OPS, KIMI_OPS = "vllm.models.deepseek_v4.common.ops", "vllm.models.kimi_k3.nvidia.ops"


def marks(*shape, dtype=torch.bfloat16):
    """Rows of different magnitudes, so that their scales differ too."""
    values = torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(0))
    values[..., 0] *= 2.0 ** torch.arange(ROWS).view(-1, *[1] * (len(shape) - 1))
    return values.to(dtype)


def deepseek_v32(target, dtype="auto"):
    writer = resolve("vllm.models.deepseek_v32.common.kernels:fused_norm_rope")

    def write(cache, slots):
        queries = marks(64), torch.ones(64), 1e-6
        latents = marks(512), torch.ones(512), 1e-6, marks(64), ROPE
        keys = marks(128), torch.ones(128), torch.zeros(128), 1e-6, ROPE
        caches = {target: cache.squeeze(1), "mla_kv_cache_dtype": dtype}
        writer(torch.arange(ROWS), *queries, *latents, *keys, TOP_K, slots, **caches)

    return write


def kimi_indexer(name):
    if not (writer := resolve(f"{KIMI_OPS}.{name}")):
        return None
    norm = torch.ones(128), torch.zeros(128), 1e-6
    return lambda cache, slots: writer(marks(128), *norm, slots, cache.squeeze(1), TOP_K, ROWS)


def deepseek_v4_window(cache, slots):
    writer = resolve(f"{V4_OPS}.cache_utils:quantize_and_insert_k_cache")
    writer(marks(512), cache.flatten(1), slots, block_size=ROWS)


def deepseek_v4_compressor(head_dim, quant_block, value_bytes, scale_bytes, fp4=False):
    """Each row is compressed from 4 tokens, and the 4 before them."""
    writer = resolve(f"{V4_OPS}.fused_compress_quant_cache:compress_norm_rope_store_triton")

    def write(cache, slots):
        states = marks(4, 4 * head_dim, dtype=torch.float32)
        requests, last_tokens = torch.zeros(ROWS, dtype=torch.int32), torch.arange(3, 4 * ROWS, 4)
        table = torch.arange(ROWS, dtype=torch.int32)[None]
        source = states, ROWS, requests, last_tokens, last_tokens, table, 4, 2 * head_dim, ROPE
        target = cache.squeeze(1), SimpleNamespace(slot_mapping=slots), {}, head_dim, 64, 4, True
        form = fp4, torch.ones(head_dim), 1e-6, quant_block, value_bytes, scale_bytes
        writer(*source, *target, *form)

    return write


def deepseek_v4_states(cache, slots):
    writer = resolve(f"{V4_OPS}.save_partial_states:_SAVE_PARTIAL_STATES_KERNEL")
    rows = marks(256, dtype=torch.float32)
    inputs = {
        "kv": rows,
        "score": rows,
        "ape": torch.zeros(4, 256),
        "positions": torch.arange(ROWS),
    }
    sizes = {"block_size": ROWS, "state_width": 256, "compress_ratio": 4, "pdl_kwargs": {}}
    writer(**inputs, **sizes, state_cache=cache.squeeze(1), slot_mapping=slots)


def glm5next_indexer(cache, slots):
    writer = resolve(
        "vllm.models.glm5next.nvidia.ops.kpool_compress:kpool_compress_and_write_cache"
    )
    writer(cache.squeeze(1), marks(4, 128), marks(4, 128), torch.zeros(4, 128), slots, 4)


def attention(backend, dtype):
    """By the backend's own implementation, which a composed one hands to Triton's."""
    impl_class = resolve(f"vllm.v1.attention.backends.{backend}").get_impl_cls()
    layer = SimpleNamespace(_k_scale=torch.ones(()), _v_scale=torch.ones(()))
    impl = impl_class(2, 64, 1.0, 2, None, None, dtype)

    def write(cache, slots):
        impl.do_kv_cache_update(layer, marks(2, 64), -marks(2, 64), cache, slots)

    return write


@triton.jit
def _two_nibbles(low, high):
    return ((low > 0).to(tl.uint8) | (high > 0).to(tl.uint8) << 4).to(tl.uint8)


def cases():
    """A backend, a cache dtype, the heads, elements and type of a row, and the writer."""
    sparse, v4, u8 = "FlashMLASparseBackend", "DeepseekV4FlashMLABackend", torch.uint8
    for dtype, row in {
        "auto": (576, torch.bfloat16),
        "fp8": (576, u8),
        "fp8_ds_mla": (656, u8),
    }.items():
        yield sparse, dtype, (1, *row), deepseek_v32("mla_kv_cache", dtype)
    yield "DeepseekV32IndexerBackend", "auto", (1, 132, u8), deepseek_v32("indexer_k_cache")
    for size, name in {
        132: "dsa_indexer:indexer_k_norm_quant_insert",
        68: "dsa_indexer_mxfp4:mxfp4_k_norm_quant_insert",
    }.items():
        yield "KimiK3IndexerBackend", "auto", (1, size, u8), kimi_indexer(name)
    yield "Glm5NextIndexerBackend", "auto", (1, 132, u8), glm5next_indexer
    yield "DeepseekSparseSWABackend", "fp8_ds_mla", (1, 584, u8), deepseek_v4_window
    yield v4, "fp8_ds_mla", (1, 584, u8), deepseek_v4_compressor(512, 64, 576, 8)
    for size, form in {132: (128, 128, 4), 68: (32, 64, 4, True)}.items():
        yield "DeepseekV4IndexerBackend", "auto", (1, size, u8), deepseek_v4_compressor(128, *form)
    yield "CompressorBackend", "auto", (1, 512, torch.float32), deepseek_v4_states
    for dtype, element in {"int8_per_token_head": torch.int8, "fp8_per_token_head": u8}.items():
        write = attention("triton_attn:TritonAttentionBackend", dtype)
        yield "TritonAttentionBackend", dtype, (2, 136, element), write
    write = attention("triton_flash_attn:TritonFlashAttentionBackend", "auto")
    yield "TritonFlashAttentionBackend", "auto", (2, 128, torch.bfloat16), write


def main():
    from vllm.config import VllmConfig, set_current_vllm_config

    # One PTX instruction rounds values to fp4, and the interpreter runs none. It places no byte.
    for name in (f"{V4_OPS}.fused_compress_quant_cache", f"{KIMI_OPS}.dsa_indexer_mxfp4"):
        if find_spec(name):
            import_module(name)._fp32x2_to_fp4x2 = _two_nibbles
    results = {}
    hopper = mock.patch("torch.cuda.get_device_capability", return_value=(9, 0))
    with set_current_vllm_config(VllmConfig()), hopper:
        for backend, dtype, (heads, elements, element), write in cases():
            if write is None:
                continue
            view = torch.empty(2, heads, ROWS, elements, dtype=element)
            row_bytes = elements * element.itemsize
            other = Order.SCALES_LAST if row_bytes in SCALE_BYTES else Order.TRANSPOSED_KEYS
            found = [each for each in (Order.DECLARED, other) if rows_are_tokens(view, each, write)]
            listed = order_in_blocks(backend, dtype, row_bytes, tiles_pages=False)
            results[f"{backend}, {dtype}, {row_bytes} bytes"] = {"listed": listed, "found": found}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
