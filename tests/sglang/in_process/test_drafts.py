"""MTP and EAGLE. In the rig a draft's row depends on the next token, as a real one does."""

import pytest
import torch
import torch.distributed as dist
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from tests.sglang.in_process.test_chat import CHAT, MESSAGE_STARTS, chat_rank, serve_from_the_pool
from tests.sglang.in_process.test_ranks import HEAD_TOKEN_BYTES, MLA_TOKEN_BYTES, on_ranks
from tests.support.sglang_models import MTP, eagle3_flags
from tests.support.sglang_rig import Rank, write_checkpoint
from tests.support.vllm_server import tokens
from vllm_kvplug.engines.sglang import caches

pytestmark = pytest.mark.sglang

FAMILIES = ["dense", "mla", "window", "small-gdn"]
PROMPT = tokens(1000, seed=1)
DRAFT_HEAD_TOKEN_BYTES = 2 * 64 * 2


def eagle(pool, **draft):
    return eagle3_flags(write_checkpoint(pool.folder, "dense", **{"weights": b"draft"} | draft))


def reused(pool, family, *flags, prompt=PROMPT, reply=(), **options):
    with Rank(pool, family, *flags, **options) as rank:
        return rank.serve(prompt, reply)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resend_and_the_next_turn_get_the_drafts_rows_too(pool, family):
    reply = tokens(100, seed=2)
    assert reused(pool, family, *eagle(pool), reply=reply) == 0
    assert reused(pool, family, *eagle(pool)) == (960 if family == "small-gdn" else 992)
    assert reused(pool, family, *eagle(pool), prompt=[*PROMPT, *reply, 5, 6, 7]) == 1088


def test_the_rig_notices_a_draft_that_is_left_out(pool, monkeypatch):
    monkeypatch.setattr(caches, "_draft_caches", lambda _: ())
    reused(pool, "dense", *eagle(pool))
    with pytest.raises(AssertionError, match="wrong KV"):
        reused(pool, "dense", *eagle(pool))


@pytest.mark.parametrize(("length", "hit"), [(1008, 992), (1009, 992), (1010, 1008)])
@pytest.mark.parametrize("family", ["dense", "window"])
def test_a_resend_hits_up_to_two_tokens_before_its_end(pool, family, length, hit):
    prompt = tokens(length, seed=2)
    assert [reused(pool, family, *eagle(pool), prompt=prompt) for _ in range(2)] == [0, hit]


def test_a_chunk_is_reused_only_if_the_token_after_it_is_the_same(pool):
    reused(pool, "dense", *eagle(pool))
    for shared, hit in ((512, 256), (513, 512)):
        prompt = [*PROMPT[:shared], *tokens(100, seed=shared)]
        assert reused(pool, "dense", *eagle(pool), prompt=prompt) == hit


@pytest.mark.parametrize("step_tokens", [128, 2048])
@pytest.mark.parametrize("family", ["dense", "window", "small-gdn"])
def test_a_chat_resumes_where_it_does_with_no_draft(pool, family, step_tokens):
    with chat_rank(pool, family, *eagle(pool), "--chunked-prefill-size", step_tokens) as rank:
        hits = [serve_from_the_pool(rank, prompt, tokens(70, seed=1)) for prompt in CHAT]
    assert hits == [start // 64 * 64 for start in MESSAGE_STARTS]


def test_a_window_model_reuses_a_shared_system_prompt_from_its_branch(pool):
    first, second, third = ([*PROMPT[:650], *tokens(900, seed)] for seed in (6, 7, 8))
    with Rank(pool, "window", *eagle(pool)) as rank:
        assert [rank.serve(first), rank.serve(second)] == [0, 0]
    assert reused(pool, "window", *eagle(pool), prompt=third) == 640


def window_drafts(rank):
    """Two depths of MTP with a window: one on the target's window pages, one on its full pages."""
    shape = {"page_size": 16, "dtype": torch.bfloat16, "head_num": 2, "head_dim": 32}
    layers = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": []}
    pools = [SWAKVPool(4096, 4096, device="cpu", **shape | layers) for _ in range(2)]
    pools[1].swa_uses_full_indices = True
    return {"mtp_draft_device_pools": pools, "sidecar_draft_device_pools": ()}


def test_a_drafts_window_layers_follow_the_pages_that_address_them(pool):
    for hit in (0, 992):
        assert reused(pool, "window", *eagle(pool), with_drafts=window_drafts) == hit


@pytest.mark.parametrize(
    ("draft", "flags"),
    [
        ({"weights": b"retrained"}, []),
        ({"rms_norm_eps": 0.1}, []),
        ({}, ["--speculative-draft-model-quantization", "fp8"]),
    ],
    ids=str,
)
def test_another_draft_misses_and_then_hits_its_own(pool, draft, flags):
    reused(pool, "dense", *eagle(pool))
    assert [reused(pool, "dense", *eagle(pool, **draft), *flags) for _ in range(2)] == [0, 992]


def test_the_same_draft_hits_from_another_folder_and_with_more_steps(pool):
    reused(pool, "dense", *eagle(pool))
    steps = "--speculative-num-steps", 5, "--speculative-num-draft-tokens", 6
    assert reused(pool, "dense", *eagle(pool, _name_or_path="elsewhere"), *steps) == 992


def test_a_draft_with_unknown_weights_shares_nothing(pool):
    flags = *eagle(pool), "--speculative-draft-load-format", "dummy"
    assert [reused(pool, "dense", *flags) for _ in range(2)] == [0, 0]


def test_a_hybrid_with_mtp_shares_nothing_with_one_without(pool):
    """SGLang hashes their pages alike."""
    hits = [reused(pool, "small-gdn", *flags) for flags in ([], MTP, MTP)]
    assert hits == [0, 0, 960]


def reused_on_a_rank(pool, family, dcp, make_flags):
    flags = "--tp-size", dist.get_world_size(), "--dcp-size", dcp, *make_flags(pool)
    with Rank(pool, family, *flags) as rank:
        return rank.serve(PROMPT)


def mla_mtp(pool):
    folder = write_checkpoint(pool.folder, "mla", b"draft", num_nextn_predict_layers=1)
    return [*MTP, "--speculative-draft-model-path", folder]


@pytest.mark.parametrize(
    ("family", "dcp", "draft", "token_bytes"),
    [
        ("dense", 1, eagle, 2 * (HEAD_TOKEN_BYTES + DRAFT_HEAD_TOKEN_BYTES)),
        ("mla", 1, eagle, MLA_TOKEN_BYTES + 2 * DRAFT_HEAD_TOKEN_BYTES),
        ("mla", 2, mla_mtp, MLA_TOKEN_BYTES * 5 // 4),
    ],
    ids=["split heads", "MLA with a draft of split heads", "MLA and its MTP under DCP"],
)
def test_ranks_store_each_byte_once(pool, family, dcp, draft, token_bytes):
    for hit in (0, 992):
        assert on_ranks([pool] * 2, reused_on_a_rank, family, dcp, draft) == [hit] * 2
    assert pool.stats().counters.stored_bytes == 992 * token_bytes


def test_a_draft_that_dcp_does_not_split_returns_whole_to_each_rank(pool):
    for hit in (0, 992):
        assert on_ranks([pool] * 2, reused_on_a_rank, "mla", 2, eagle) == [hit] * 2
