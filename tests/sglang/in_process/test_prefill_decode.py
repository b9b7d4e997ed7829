"""A prefill and a decode server, with the flags that `kvplug flags sglang` prints for them."""

import pytest

from tests.support.pools import wait_until
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens
from vllm_kvplug.cli.flags import disaggregation_flags

pytestmark = pytest.mark.sglang

FAMILIES = ["dense", "window", "small-gdn"]
PREFILL, DECODE = disaggregation_flags("prefill"), disaggregation_flags("decode")
PROMPT, REPLY = tokens(960, seed=1), tokens(128, seed=2)


def decode(rank, prompt, reply, prefill_stores=True):
    """As a decode server does it: no lookup, and no poll unless an offload is pending."""
    request, linker = rank.request(prompt), rank.cache.linker
    request.linker_offload_skip_prefix_len = len(prompt) if prefill_stores else 0
    rank.admit(request)
    rank.end(request, reply)
    wait_until(lambda: not linker.pending_offloads or rank.cache.check_hicache_events())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decode_server_leaves_nothing_locked(pool, family):
    with Rank(pool, family, *DECODE) as rank:
        for seed, reply in enumerate([(), REPLY[:3], REPLY]):
            assert pool.stats().entries == 0
            decode(rank, tokens(640, seed), reply)
            assert rank.cache.protected_size() == 0


@pytest.mark.parametrize("prefill_stores", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_turn_is_prefilled_from_the_end_of_the_reply(pool, family, prefill_stores):
    if prefill_stores:
        with Rank(pool, family, *PREFILL) as rank:
            rank.serve(PROMPT)
    with Rank(pool, family, *DECODE) as rank:
        decode(rank, PROMPT, REPLY, prefill_stores)
        assert rank.cache.protected_size() == 0
    with Rank(pool, family, *PREFILL) as rank:
        assert rank.serve([*PROMPT, *REPLY, *tokens(40, seed=3)]) == 1088


def test_a_decode_server_needs_its_radix_cache(pool):
    with pytest.raises(ValueError, match="radix caching enabled"):
        Rank(pool, "dense", "--disaggregation-mode", "decode")
