"""A fault at run time is a miss: the request is recomputed, and the engine goes on."""

import pytest

from tests.support.pools import wait_until
from tests.support.rig.blueprint import DENSE, HYBRID, WINDOWED, tokens

pytestmark = pytest.mark.rig

PROMPT = tokens(200)
IMPATIENT = HYBRID.but(tp=2).with_settings(lookup_timeout=0.1, pool_timeout=0.1)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_one_group_failing_on_one_rank_is_recomputed(start, async_scheduling):
    engine = start(HYBRID.but(tp=2, async_scheduling=async_scheduling))
    cold = engine.run(PROMPT, max_tokens=5)
    engine.copiers[1].loads_to_fail = 1
    failed = engine.run(PROMPT, max_tokens=5)
    assert (failed.loads, failed.reused, failed.reply) == ([range(192)], 0, cold.reply)
    assert engine.run(PROMPT).reused == 192


def test_a_store_failing_on_one_rank_is_no_hit(start, monkeypatch):
    engine = start(HYBRID.but(tp=2))
    with monkeypatch.context() as patch:
        patch.setattr(engine.copiers[1], "store", lambda *_: 1 / 0)
        engine.run(PROMPT)
    assert engine.run(PROMPT).loads == []
    assert engine.run(PROMPT).reused == 192


def test_a_stage_that_is_never_told_to_save_still_ends_its_stores(start):
    engine = start(HYBRID.but(pp=2))
    engine.executor.workers[0].connector.wait_for_save = lambda: None
    engine.run(PROMPT)
    assert engine.run(PROMPT).reused == 192


def test_a_request_larger_than_the_pool_reuses_the_prefix_that_fits(own_pool, start):
    engine = start(DENSE.with_settings(chunk_tokens=64), own_pool("64KiB"))
    engine.run(tokens(1000))
    # A chunk takes three of the pool's 16 pages.
    assert engine.run(tokens(1000)).reused == 5 * 64


@pytest.mark.parametrize(("blueprint", "fits"), [(HYBRID, 416), (WINDOWED, 448)])
def test_a_request_larger_than_the_pool_leaves_room_for_a_resume_point(
    own_pool, start, blueprint, fits
):
    engine = start(blueprint, own_pool("64KiB"))
    assert [engine.run(tokens(1000)).reused for _ in range(3)] == [0, fits, fits]


def test_entries_lost_between_lookup_and_load_are_recomputed(own_pool, start):
    pool = own_pool()
    engine = start(HYBRID, pool)
    engine.run(PROMPT)
    engine.forget()
    engine.copiers[0].loads.clear()
    job = engine.submit(PROMPT)
    engine.step_until(lambda: engine.copiers[0].busy)
    pool.restart()
    engine.finish()
    assert (job.loads, job.reused) == ([range(192)], 0)
    wait_until(lambda: engine.run(PROMPT).reused == 192)


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize(("fault", "repair"), [("kill", "start"), ("freeze", "thaw")])
def test_requests_finish_and_blocks_come_back_without_the_pool(
    own_pool, start, caplog, hosts, fault, repair
):
    pools = [own_pool() for _ in range(hosts)]
    engine = start(IMPATIENT, *pools)
    caplog.set_level("ERROR", "vllm_kvplug")  # Captured warnings would keep requests alive.
    engine.run(PROMPT)
    getattr(pools[-1], fault)()
    try:
        assert [engine.run(PROMPT, max_tokens=3).reused for _ in range(3)] == [0, 0, 0]
        engine.forget()
    finally:
        getattr(pools[-1], repair)()
    wait_until(lambda: engine.run(PROMPT).reused == 192)
    wait_until(lambda: not any(p.stats().reserved_slots or p.stats().pinned_slots for p in pools))
