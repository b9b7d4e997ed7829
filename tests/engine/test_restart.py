"""A real server under load goes on hitting, with right answers, while its pool is restarted."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.test_faults import FIRST_TURNS, NEXT_TURNS, store_first_turns
from tests.engine.turns import assert_resumes
from tests.support.controls import memory_of, zeroed
from tests.support.restarts import restart
from tests.support.vllm_server import RIGHT_GAP, tokens

pytestmark = pytest.mark.engine


def test_restarts_and_resizes_under_load_lose_no_hit_and_change_no_answer(engine, pool):
    # These fill the bottom of the pool, so the shrink has to move the entries that are checked.
    cold = [engine.cold(prompt) for prompt in NEXT_TURNS]
    engine.forget()
    cold_bytes, seeds = pool.stats().used_bytes, itertools.count(1000)
    store_first_turns(engine)

    def gaps():
        answers = engine.complete_all(NEXT_TURNS)
        engine.forget()
        assert all(a.reused >= len(first) for a, first in zip(answers, FIRST_TURNS, strict=True))
        return [a.gap(b) for a, b in zip(answers, cold, strict=True)]

    assert max(gaps()) < RIGHT_GAP
    small_bytes, stored_meanwhile = pool.stats().used_bytes - cold_bytes // 2, []
    for size in (f"{small_bytes}B", "96MiB", None):
        with ThreadPoolExecutor() as threads:
            restarting = threads.submit(restart, pool, pool_size=size)
            while not restarting.done():
                if not size:
                    stored_meanwhile.append(engine.complete(tokens(150, next(seeds)), 1))
                assert max(gaps()) < RIGHT_GAP
        assert pool.stats().pid == restarting.result().pid != pool.pid
        assert max(gaps()) < RIGHT_GAP

    assert pool.stats().counters.evictions
    for earlier in stored_meanwhile[-8:]:
        assert_resumes(engine, earlier)
    with zeroed(memory_of(pool)):
        assert min(gaps()) > RIGHT_GAP
