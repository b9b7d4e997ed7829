"""The table of page layouts, against the GPU backends' own cache writers. Needs a CUDA vLLM."""

from types import SimpleNamespace

import pytest
import torch

from vllm_kvplug.engines.vllm.backends import Order, listed_order
from vllm_kvplug.engines.vllm.layouts import rows_are_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]

DEVICE = "cuda"
ROWS, HEADS, HEAD_SIZE = 64, 2, 128
LATENT_SIZE, ROPE_SIZE = 512, 64
CACHE_DTYPES = {"auto": torch.bfloat16, "fp8": torch.uint8}
MLA_BACKENDS = (
    "CUTLASS_MLA",
    "FLASH_ATTN_MLA",
    "FLASHINFER_MLA",
    "FLASHMLA",
    "KIMI_K3_KV_BALANCED_MLA",
    "TOKENSPEED_MLA",
    "TRITON_MLA",
)


def listed_backend(name, cache_dtype):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    try:
        backend = AttentionBackendEnum[name].get_class()
    except (ImportError, ValueError) as error:
        pytest.skip(f"this vLLM has no {name}: {error}")
    assert listed_order(backend.__name__, cache_dtype) is Order.DECLARED
    return backend


def marks(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize("name", ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"])
def test_attention_backends_write_each_token_where_the_table_says(name, cache_dtype, head_major):
    from vllm.config import VllmConfig, set_current_vllm_config

    impl_class = listed_backend(name, cache_dtype).get_impl_cls()
    with set_current_vllm_config(VllmConfig()):
        try:
            impl = impl_class(HEADS, HEAD_SIZE, 1.0, HEADS, None, None, cache_dtype)
        except (NotImplementedError, ValueError) as error:
            pytest.skip(f"not on this GPU: {error}")
    scale = torch.ones((), device=DEVICE)
    layer = SimpleNamespace(_k_scale=scale, _v_scale=scale)
    keys, values = marks(2, ROWS, HEADS, HEAD_SIZE)
    view = torch.empty_permuted(
        (2, HEADS, ROWS, 2 * HEAD_SIZE),
        (0, 1, 2, 3) if head_major else (0, 2, 1, 3),
        dtype=CACHE_DTYPES[cache_dtype],
        device=DEVICE,
    )

    def write(cache, slots):
        impl.do_kv_cache_update(layer, keys, values, cache, slots)

    assert rows_are_tokens(view, Order.DECLARED, write)
    assert not rows_are_tokens(view, Order.TRANSPOSED_KEYS, write)


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize("name", MLA_BACKENDS)
def test_mla_backends_write_each_token_where_the_table_says(name, cache_dtype):
    # The writer needs nothing from the constructor, which asks for a layer's weights.
    impl = object.__new__(listed_backend(name, cache_dtype).get_impl_cls())
    latents, ropes = marks(ROWS, LATENT_SIZE), marks(ROWS, 1, ROPE_SIZE)
    scale = torch.ones((), device=DEVICE)
    shape = 2, 1, ROWS, LATENT_SIZE + ROPE_SIZE
    view = torch.empty(shape, dtype=CACHE_DTYPES[cache_dtype], device=DEVICE)

    def write(cache, slots):
        impl.do_kv_cache_update(latents, ropes, cache.squeeze(1), slots, cache_dtype, scale)

    assert rows_are_tokens(view, Order.DECLARED, write)
    assert not rows_are_tokens(view, Order.TRANSPOSED_KEYS, write)
