"""What a restarted server gets back. The rig checks every reused byte."""

import pytest
import torch

from tests.support.controls import memory_of, zeroed
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

FAMILIES = ["dense", "mla", "window", "small-gdn"]
PROMPT = tokens(1000, seed=1)


def reused_after_restart(pool, family, first, second, *flags, reply=(), **options):
    with Rank(pool, family, *flags, **options) as rank:
        assert rank.serve(first, reply) == 0
    with Rank(pool, family, *flags, **options) as rank:
        return rank.serve(second)


@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_resend_reuses_up_to_the_last_page(pool, family, page):
    step, flags = page, ["--page-size", page]
    if family == "small-gdn":
        step, flags = 64, [*flags, "--mamba-radix-cache-strategy", "extra_buffer"]
    assert reused_after_restart(pool, family, PROMPT, PROMPT, *flags) == 999 // step * step


def test_a_state_with_no_tracking_buffer_is_reused_from_the_last_token(pool):
    flags = ["--page-size", 1, "--mamba-radix-cache-strategy", "no_buffer"]
    longer = [*PROMPT, *tokens(40, seed=2)]
    assert reused_after_restart(pool, "small-gdn", PROMPT, longer, *flags) == 1000


@pytest.mark.parametrize("length", [1008, 1024])
@pytest.mark.parametrize("family", ["dense", "window"])
def test_a_prompt_that_ends_with_a_page_or_a_chunk_reuses_all_but_that_page(pool, family, length):
    prompt = tokens(length, seed=2)
    assert reused_after_restart(pool, family, prompt, prompt) == length - 16


@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_turn_reuses_the_reply(pool, family):
    prompt, reply = PROMPT[:960], tokens(128, seed=3)
    next_turn = [*prompt, *reply, *tokens(40, seed=4)]
    assert reused_after_restart(pool, family, prompt, next_turn, reply=reply) == 1088
    assert pool.stats().counters.hits["end"] == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resend_hits_however_long_the_reply_was(pool, family):
    reused = reused_after_restart(pool, family, PROMPT, PROMPT, reply=tokens(700, seed=3))
    assert reused == (960 if family == "small-gdn" else 992)


@pytest.mark.parametrize(("family", "reused"), [("dense", 512), ("window", 0), ("small-gdn", 0)])
def test_chunks_alone_restore_only_full_attention(pool, family, reused):
    other_ending = [*PROMPT[:700], *tokens(300, seed=5)]
    assert reused_after_restart(pool, family, PROMPT, other_ending) == reused


@pytest.mark.parametrize("family", ["window", "small-gdn"])
def test_a_shared_system_prompt_is_reused_from_its_branch(pool, family):
    first, second, third = ([*PROMPT[:640], *tokens(900, seed)] for seed in (6, 7, 8))
    with Rank(pool, family) as rank:
        assert [rank.serve(first), rank.serve(second)] == [0, 0]
    with Rank(pool, family) as rank:
        assert rank.serve(third) == 640
    assert pool.stats().counters.hits["branch"] == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_load_continues_a_local_hit_from_inside_a_chunk(pool, family):
    with Rank(pool, family) as rank:
        rank.serve(PROMPT)
    with Rank(pool, family) as rank:
        rank.serve(PROMPT[:840])
        before = pool.stats().counters.loaded_bytes
        assert rank.serve(PROMPT) == (960 if family == "small-gdn" else 992)
    assert 0 < pool.stats().counters.loaded_bytes - before < pool.stats().used_bytes / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_stored_node_by_node_is_one_chain(pool, family):
    with Rank(pool, family) as rank:
        for length in (100, 200, 300, 650, 1000):
            rank.serve(PROMPT[:length])
    with Rank(pool, family) as rank:
        assert rank.serve(PROMPT) == (960 if family == "small-gdn" else 992)


@pytest.mark.parametrize(
    "pools",
    [{"kv_cache_layout": "hnd"}, {"dtype": torch.float8_e4m3fn}, {"v_head_dim": 32}],
    ids=str,
)
def test_other_page_layouts_return(pool, pools):
    assert reused_after_restart(pool, "dense", PROMPT, PROMPT, pools=pools) == 992


@pytest.mark.parametrize("page", [1, 16, 64])
def test_pages_are_packed_into_chunks_and_none_is_stored_twice(pool, page):
    for _ in range(2):
        with Rank(pool, "dense", "--page-size", page) as rank:
            assert rank.finish(rank.request(PROMPT)) == 0  # With no lookup, it is computed again.
            rank.serve(PROMPT)
    counters = pool.stats().counters
    assert counters.stored_entries == 3 + 1
    assert counters.stored_bytes == 999 // page * page * 4 * 2 * 2 * 64 * 2


def test_the_settings_choose_the_chunk_and_the_points(pool):
    settings = {"chunk_tokens": 96, "resume_points": "none"}
    assert reused_after_restart(pool, "dense", PROMPT, PROMPT, settings=settings) == 960


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rig_notices_wrong_bytes(pool, family):
    with Rank(pool, family) as rank:
        rank.serve(PROMPT)
    with (
        zeroed(memory_of(pool)),
        pytest.raises(AssertionError, match="wrong KV"),
        Rank(pool, family) as rank,
    ):
        rank.serve(PROMPT)
