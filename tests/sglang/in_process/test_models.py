"""Sparse, compressed and block-scaled caches, at the geometry of published models."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from sglang.kernels.ops.kvcache.dsv4_main_kv_store import NopeFp8RopeBf16Pack
from sglang.srt.layers.dcp.layout import set_dsa_shards_index_k

from tests.sglang.in_process.test_ranks import on_ranks
from tests.support.controls import memory_of, zeroed
from tests.support.sglang_models import MTP
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens
from vllm_kvplug import ConfigError

pytestmark = pytest.mark.sglang

PROMPT = tokens(530, seed=1)
PAGE_64, PAGE_128 = ("--page-size", 64), ("--page-size", 128)
INDEX_KEY_BYTES = 128 + 4
V32_BYTES = 656 + INDEX_KEY_BYTES
V4_WINDOW_PAGE_BYTES = 149_760
V4_BYTES = (
    2 * (21 * (37_440 + 64 * INDEX_KEY_BYTES) + 20 * 1728)
    + 43 * V4_WINDOW_PAGE_BYTES
    + 21 * 8 * 4 * (512 + 128) * 4  # The compressors' rings of 8 rows; twice as long under MTP.
)
V4_MTP_BYTES = V4_BYTES + V4_WINDOW_PAGE_BYTES + 21 * 8 * 4 * (512 + 128) * 4
LLAMA_VALUES = 512 * 32 * 2 * 8 * 128
# The model, the cache's dtype, the flags, and the bytes that 512 tokens need.
CACHES = {
    "v3.2": ("deepseek-v3.2", "auto", PAGE_64, 512 * 61 * (1152 + INDEX_KEY_BYTES)),
    "v3.2-fp8": ("deepseek-v3.2", "fp8_e4m3", PAGE_64, 512 * 61 * V32_BYTES),
    "v3.2-mtp": ("deepseek-v3.2", "fp8_e4m3", [*PAGE_64, *MTP], 512 * 62 * V32_BYTES),
    "v4": ("deepseek-v4", "fp8_e4m3", (), V4_BYTES),
    "v4-mtp": ("deepseek-v4", "fp8_e4m3", MTP, V4_MTP_BYTES),
    "mxfp8-interleaved": ("llama-3.1-8b", "mxfp8", PAGE_128, LLAMA_VALUES * 33 // 32),
    "mxfp8": ("llama-3.1-8b", "mxfp8", PAGE_64, LLAMA_VALUES * 33 // 32),
    "fp4-mx": ("llama-3.1-8b", "fp4_mx_block16", PAGE_64, LLAMA_VALUES * 9 // 16),
    "fp4-e4m3": ("llama-3.1-8b", "fp4_e4m3_block16", PAGE_64, LLAMA_VALUES * 9 // 16),
    "fp4-mla": ("deepseek-v3", "fp4_mx_block16", PAGE_64, 512 * 61 * 576 * 9 // 16),
}


def start(pool, name, *flags, cache_tokens=1024, **options):
    model, dtype, its_flags, _ = CACHES[name]
    pools = {"kv_cache_dtype": dtype, "tokens": cache_tokens}
    return Rank(pool, model, *its_flags, *flags, pools=pools, **options)


def reused(pool, name, *flags, **options):
    with start(pool, name, *flags, **options) as rank:
        return rank.serve(PROMPT)


@pytest.mark.parametrize("name", CACHES)
def test_every_byte_returns_after_a_restart_and_no_other_is_stored(pool, name):
    assert reused(pool, name) == 0
    assert pool.stats().counters.stored_bytes == CACHES[name][-1]
    assert reused(pool, name) == 512


@pytest.mark.parametrize("name", ["v3.2-fp8", "v4"])
def test_the_rig_notices_wrong_bytes(pool, name):
    reused(pool, name)
    with zeroed(memory_of(pool)), pytest.raises(AssertionError, match="wrong KV"):
        reused(pool, name)


@pytest.mark.parametrize("is_sm100", [True, False])
def test_nvfp4s_scales_return_in_the_layouts_that_its_kernels_read(pool, monkeypatch, is_sm100):
    """SM100 keeps a second copy of them, page by page."""
    recipe = "sglang.srt.layers.quantization.fp4_kv_cache_quant_method.NVFP4KVCacheMethod"
    monkeypatch.setattr(f"{recipe}.needs_linear_scale_buffer", lambda _: True)
    monkeypatch.setattr(f"{recipe}.needs_native_fp4_scales", lambda _: is_sm100)
    pools = {"kv_cache_dtype": "nvfp4", "tokens": 1024}
    for hit in (0, 512):
        with Rank(pool, "llama-3.1-8b", *PAGE_64, pools=pools) as rank:
            assert rank.serve(PROMPT) == hit
    assert pool.stats().counters.stored_bytes == LLAMA_VALUES * (9 + is_sm100) // 16


@pytest.mark.parametrize("pooled_keys", [1, 2])
def test_sparse_attention_beside_states(pool, pooled_keys):
    latent = {"use_mla": True, "use_dsa": True, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    latent |= {"kv_cache_dim": 576, "index_head_dim": 128, "index_kpool": pooled_keys}
    flags = "--page-size", 64 * pooled_keys
    for hit in (0, 512):
        with Rank(pool, "small-gdn", *flags, pools={"latent": latent}) as rank:
            assert rank.serve(PROMPT) == hit


def test_deepseek_v4s_next_turn_reuses_the_reply(pool):
    reply = tokens(300, seed=2)
    with start(pool, "v4") as rank:
        rank.serve(PROMPT, reply)
    with start(pool, "v4", cache_tokens=2048) as rank:
        assert rank.serve([*PROMPT, *reply, *tokens(40, seed=3)]) == 768


def reused_on_a_rank(pool, name, dcp, splits_index_keys=True):
    if splits_index_keys:
        set_dsa_shards_index_k()
    return reused(pool, name, "--tp-size", dist.get_world_size(), "--dcp-size", dcp)


@pytest.mark.parametrize(("name", "dcp"), [("v3.2-mtp", 1), ("v3.2", 2), ("v4-mtp", 1)])
def test_ranks_store_each_byte_once(pool, name, dcp):
    for hit in (0, 512):
        assert on_ranks([pool] * 2, reused_on_a_rank, name, dcp) == [hit] * 2
    assert pool.stats().counters.stored_bytes == CACHES[name][-1]


def test_index_keys_that_dcp_does_not_split_are_refused(pool):
    with pytest.raises(ConfigError, match="index keys that DCP 2"):
        on_ranks([pool] * 2, reused_on_a_rank, "v3.2-fp8", 2, False)


def test_another_indexer_kernel_misses(pool, monkeypatch):
    reused(pool, "v3.2-fp8")
    assert reused(pool, "v3.2-fp8", "--dsa-prefill-backend", "tilelang") == 0
    monkeypatch.setenv("SGLANG_DISABLE_DSA_INDEXER_FUSION", "1")
    assert reused(pool, "v3.2-fp8") == 0


@pytest.mark.parametrize(
    ("flags", "checkpoint", "named"),
    [
        (["--enable-return-indexer-topk"], {}, "no top-k to return"),
        (
            [],
            {"model_type": "deepseek_v41", "compress_ratios": [2] * 43, "kv_source_layer_ids": [0]},
            "deepseek_v4_c2 cache",
        ),
    ],
)
def test_start_up_stops_and_names_the_cause(pool, flags, checkpoint, named):
    with pytest.raises(ConfigError, match=named):
        start(pool, "v4", *flags, checkpoint=checkpoint)


def write_v32(kv, slots):
    ones = torch.ones(len(slots), 1, 576, dtype=torch.bfloat16)
    kv.set_mla_kv_buffer(SimpleNamespace(layer_id=2), slots, ones[..., :512], ones[..., 512:])
    kv.set_index_k_scale_buffer(2, slots, *index_keys(slots))


def write_v4(kv, slots):
    rows = len(slots)
    pack = NopeFp8RopeBf16Pack(
        torch.ones(rows, 448).to(torch.float8_e4m3fn),
        torch.ones(rows, 64, dtype=torch.bfloat16),
        torch.ones(rows, 7, dtype=torch.uint8),
    )
    kv.set_swa_key_buffer(2, slots, pack)
    kv.set_extra_key_buffer(2, slots // 4, pack)
    kv.set_extra_key_buffer(3, slots // 128, pack)
    kv.set_index_k_scale_buffer(2, slots // 4, *index_keys(slots))
    for state in (kv.compress_state_pools[2], kv.indexer_compress_state_pools[2]):
        state.kv_score_buffer.kv_score[state.translate_from_swa_loc_to_state_loc(slots)] = 1


def write_mxfp8_scales(kv, slots):
    scales = torch.ones(len(slots), 8, 4, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    kv._write_scales(2, slots, scales, scales)


def index_keys(slots):
    return torch.ones(len(slots), 128).to(torch.float8_e4m3fn), torch.ones(len(slots), 1)


@pytest.mark.parametrize(
    ("name", "write", "tensors"),
    [("v3.2", write_v32, 2), ("v4", write_v4, 6), ("mxfp8-interleaved", write_mxfp8_scales, 2)],
)
def test_sglangs_kernels_write_a_pages_tokens_within_the_page_that_we_copy(
    pool, name, write, tensors
):
    with start(pool, name) as rank:
        held, page = rank.cache.linker.cache_linker.pools.values(), rank.allocator.page_size
        planes = [
            (pages.buffers[p.buffer], p.row_bytes) for pages in held for p in pages.layout.planes
        ]
        for buffer, _ in planes:
            buffer.zero_()
        write(rank.allocator.get_kvcache(), torch.tensor([3 * page, 4 * page - 1]))
        written = [
            (buffer.nonzero() // page_bytes).unique().tolist() for buffer, page_bytes in planes
        ]
        assert list(filter(None, written)) == [[3]] * tensors
