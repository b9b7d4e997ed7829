"""How long a lookup waits for a tier."""

from types import SimpleNamespace

import pytest

from vllm_kvplug.connector.lookups import PendingLookup, SchedulerContext
from vllm_kvplug.connector.pools import EnginePools, PoolAnswer
from vllm_kvplug.connector.request import RequestState
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.queries import ChunksFound, Fetch, Fetched, Match, Matched, SearchChunks
from vllm_kvplug.prefix.requested import RequestOptions
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention

ATTENTION, TOKENS = FullAttention(16), 100 * 256
SCHEMA = Schema.of(Geometry((ATTENTION,), 256), [Shard("kv", 0, ATTENTION, 8)])


def look_up(lookup_timeout, prefill_s, chunks_per_s=10, search_s=0.0):
    """The hit and the seconds waited, with a pool that always says its load is on course."""
    pools = EnginePools(lookup_timeout, None)
    context = SchedulerContext(SCHEMA, None, pools)
    context.prefill_rate.record(TOKENS, prefill_s)
    lookup = PendingLookup(context, Chain(derive_key(), range(TOKENS + 1), 256), None, 0, TOKENS)
    clock = SimpleNamespace(searching=0.0, loading=0.0)

    def answer(query):
        match query:
            case Match():
                return Matched(0, [], has_tiers=True), 0.0
            case SearchChunks():
                clock.searching += min(search_s, query.wait_s)
                return ChunksFound(100, []), min(search_s, query.wait_s)
            case Fetch():
                waited_s = min(query.wait_s, 100 / chunks_per_s - clock.loading)
                clock.loading += waited_s
                chunks = round(clock.loading * chunks_per_s)
                return Fetched(chunks, False, "tier", is_arriving=chunks < 100), waited_s

    while lookup.poll() is None:
        pools.deliver([PoolAnswer(sent.id, *answer(sent.request)) for sent in pools.end_step()])
    return lookup.hit.position // 256, clock.searching + clock.loading


def test_by_default_a_load_goes_on_while_it_beats_recomputing():
    assert look_up(None, prefill_s=60) == (100, pytest.approx(10))


def test_by_default_a_request_waits_little_longer_than_recomputing_would_take():
    assert look_up(None, prefill_s=5) == (54, pytest.approx(5.4))
    assert look_up(None, prefill_s=0.1) == (18, pytest.approx(1.8))


def test_the_users_timeout_is_never_extended():
    assert look_up(2.0, prefill_s=60) == (18, pytest.approx(1.8))


def test_a_slow_search_leaves_time_to_load_what_it_found():
    assert look_up(2.0, prefill_s=60, search_s=100) == (9, pytest.approx(1.8))


@pytest.mark.parametrize(("arrived", "arrived_later"), [(0, 0), (0, 40), (18, 40)])
def test_a_repeated_lookup_keeps_what_the_tiers_said(arrived, arrived_later):
    """A lookup that waited out its deadline is old, and is repeated against memory alone."""
    pools, chain = EnginePools(2.0, None), Chain(derive_key(), range(TOKENS + 1), 256)
    prompt = SimpleNamespace(tokens=range(TOKENS + 1))
    context = SchedulerContext(SCHEMA, None, pools)
    state = RequestState(context, chain, prompt, True, True, RequestOptions())
    replies = [
        Matched(0, [], has_tiers=True),
        ChunksFound(100, []),
        Fetched(arrived, False, "disk"),
        Matched(arrived_later, [], has_tiers=True),
    ]
    for free_blocks, reply in enumerate(replies):
        while not (sent := [query for query in pools.end_step() if query.request]):
            state.look_up(0, free_blocks := free_blocks + 10, may_wait=True)
        pools.deliver([PoolAnswer(sent[0].id, reply, 0.0)])
    if tokens := state.look_up(0, 0, may_wait=True):
        state.start_load(state.hit, tokens, [])
    state.schedule_prefill_step(range(tokens, TOKENS + 1))
    told = state.outcome
    assert (told.matched_tokens, told.resumed_tokens) == (TOKENS, arrived_later * 256)
    assert (told.tier, told.cause) == ("disk" if tokens else None, "tier_load_failed")
