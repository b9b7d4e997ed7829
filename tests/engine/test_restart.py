"""A real server under load goes on hitting, with right answers, while its pool is restarted."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.test_faults import FIRST_TURNS, NEXT_TURNS, store_first_turns
from tests.support.controls import memory_of, zeroed
from tests.support.restarts import restart
from tests.support.vllm_server import RIGHT_GAP, tokens

pytestmark = pytest.mark.engine


def test_restarts_and_resizes_under_load_lose_no_hit_and_change_no_answer(engine, pool):
    # These fill the bottom of the pool, so the shrink has to move the entries that are checked.
    cold = [engine.cold(prompt) for prompt in NEXT_TURNS]
    engine.forget()
    cold_bytes, seeds = pool.stats().used_bytes, itertools.count()
    store_first_turns(engine)

    def gaps(also=()):
        answers = engine.complete_all([*NEXT_TURNS, *also])
        engine.forget()
        assert all(a.reused >= len(first) for a, first in zip(answers, FIRST_TURNS, strict=False))
        return [a.gap(b) for a, b in zip(answers, cold, strict=False)]

    assert max(gaps()) < RIGHT_GAP
    small_bytes = pool.stats().used_bytes - cold_bytes // 2
    for size in (f"{small_bytes}B", "96MiB", None):
        with ThreadPoolExecutor() as threads:
            restarting = threads.submit(restart, pool, pool_size=size)
            fresh = []
            while not restarting.done():
                fresh += [] if size else [tokens(150, f"fresh {next(seeds)}")]
                assert max(gaps(also=fresh[-1:])) < RIGHT_GAP
        assert pool.stats().pid == restarting.result().pid != pool.pid
        assert max(gaps()) < RIGHT_GAP

    assert all(answer.reused >= 150 for answer in engine.complete_all([[*p, 11] for p in fresh]))
    engine.forget()
    assert pool.stats().counters.evictions
    with zeroed(memory_of(pool)):
        assert min(gaps()) > RIGHT_GAP
