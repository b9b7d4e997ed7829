"""A fault in the pool is a miss. Leaving a `Rank` checks that no page or lock has leaked."""

import pytest

from tests.support.pools import PoolProcess, wait_until
from tests.support.sglang_rig import Rank
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

PROMPT = tokens(1000, seed=1)


def store(pool, family):
    with Rank(pool, family) as rank:
        rank.serve(PROMPT)


def look_up(rank):
    """A request whose lookup has hit, and whose load has not begun."""
    request = rank.enqueue(PROMPT)
    (prefetch,) = rank.cache.linker.prefetches.values()
    assert prefetch.lookup_future.result().hit.position
    return request, prefetch


@pytest.mark.parametrize("family", ["dense", "window", "small-gdn"])
def test_entries_lost_between_lookup_and_load_are_recomputed(pool, family):
    store(pool, family)
    with Rank(pool, family) as rank:
        request, _ = look_up(rank)
        pool.restart()
        assert rank.finish(request) == 0


def test_a_frozen_pool_is_a_miss_and_is_used_again_once_it_thaws(pool):
    store(pool, "dense")
    with Rank(pool, "dense", settings={"lookup_timeout": 0.3, "pool_timeout": 0.3}) as rank:
        pool.freeze()
        assert rank.serve(PROMPT) == 0
        pool.thaw()
        wait_until(lambda: rank.evict_everything() or rank.serve(PROMPT) == 992)


def test_an_aborted_load_keeps_its_pages_until_it_stops_writing(pool):
    store(pool, "dense")
    with Rank(pool, "dense") as rank:
        request, prefetch = look_up(rank)
        free = rank.allocator.available_size()
        pool.freeze()
        rank.cache.check_hicache_events()
        rank.cache.linker.release_request(request.cache_request_handle)
        rank.cache.check_hicache_events()
        assert not prefetch.load_future.done()
        assert rank.allocator.available_size() == free - 992
        pool.thaw()
        rank.settle()
        assert rank.allocator.available_size() == free


def test_a_pool_that_restarts_is_refilled_with_the_whole_conversation(pool):
    with Rank(pool, "dense") as rank:
        rank.serve(PROMPT)
        pool.restart()
        turns = ([*PROMPT, *tokens(100, seed)] for seed in range(2, 1000))
        wait_until(lambda: rank.serve(next(turns)) and pool.stats().entries)
    with Rank(pool, "dense") as rank:
        assert rank.serve(PROMPT) == 768


def test_a_prompt_larger_than_the_pool_reuses_what_fits():
    with PoolProcess(size="1200KiB") as small:
        store(small, "dense")
        with Rank(small, "dense") as rank:
            assert rank.serve(PROMPT) == 512


def test_the_linker_starts_a_pool_when_none_runs():
    with PoolProcess(start=False) as absent:
        settings = {"autostart": True, "pool_size": "16MiB"}
        for reused in (0, 992):
            with Rank(absent, "dense", settings=settings) as rank:
                assert rank.serve(PROMPT) == reused
