"""What cannot be stored safely stops start-up, by name."""

from contextlib import nullcontext

import pytest
import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

from tests.support.sglang_rig import Rank
from vllm_kvplug import ConfigError

pytestmark = pytest.mark.sglang


class NovelPool(MHATokenToKVPool):
    pass


def scaled_pool(*args, **kwargs):
    pool = MHATokenToKVPool(*args, **kwargs)
    pool.k_scale_buffer = [torch.ones(len(layer)) for layer in pool.k_buffer]
    return pool


def tiled_pool(*args, **kwargs):
    pool = MHATokenToKVPool(*args, **kwargs)
    pool.kv_cache_layout = "tiled"
    return pool


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("dense", {"pools": {"pool_class": NovelPool}}, "NovelPool"),
        ("dense", {"pools": {"pool_class": scaled_pool}}, "k_scale_buffer"),
        ("dense", {"pools": {"pool_class": tiled_pool}}, "tiled layout"),
        ("dense", {"sidecar_draft_device_pools": [object()]}, "draft; MTP and EAGLE work"),
        ("small-gdn", {"mtp_draft_mamba_pools": [object()]}, "draft model's own recurrent state"),
        ("dense", {"attn_cp_size": 2}, "context parallelism"),
        ("window", {"swa_gates_prefix_match": False}, "sliding window"),
        ("small-gdn", {"pools": {"enable_linear_replayssm": True}}, "replayssm_d"),
        ("small-gdn", {"pools": {"mamba_envelope_layout": True}}, "state tensor conv"),
        ("small-gdn", {"pools": {"ngram_context_len": 2}}, "NGramPool"),
        ("dense", {"settings": {"chunk_tokens": 100}}, "chunk_tokens=112 works"),
        ("dense", {"settings": {"pool_sise": "1GiB"}}, "pool_size"),
    ],
)
def test_start_up_stops_and_names_the_cause(pool, family, options, named):
    with pytest.raises(ConfigError, match=named):
        Rank(pool, family, **options)


@pytest.mark.parametrize(("page", "advised"), [(1, True), (16, False)])
def test_small_pages_get_advice(pool, capsys, page, advised):
    with Rank(pool, "dense", "--page-size", page):
        assert ("--page-size 64" in capsys.readouterr().err) == advised


@pytest.mark.parametrize(("backend", "advised"), [("triton", True), ("flashinfer", False)])
def test_a_hybrid_is_advised_larger_pages_only_if_it_can_start_with_them(
    pool, capsys, backend, advised
):
    flags = "--linear-attn-backend", backend, "--page-size"
    with Rank(pool, "small-gdn", *flags, 1):
        assert ("--page-size 64" in capsys.readouterr().err) == advised
    with nullcontext() if advised else pytest.raises(AssertionError, match="page_size=1"):
        Rank(pool, "small-gdn", *flags, 64).cache.linker_attachment.detach()


def test_a_hybrid_keeps_large_pages_with_another_backend_for_decoding_alone(pool):
    flags = "--page-size", 64, "--linear-attn-decode-backend", "flashinfer"
    with Rank(pool, "small-gdn", *flags, "--mamba-ssm-dtype", "bfloat16") as rank:
        assert rank.allocator.page_size == 64
