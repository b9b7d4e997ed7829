"""Records that were cleared or are past the ttl are never served, even if nothing deletes them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests.support.conversations import POINTS, TOKENS, prompt, scope_of
from tests.support.dict_tier import DictTier
from tests.support.pools import wait_until
from tests.support.records import Shelf
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.owner import tenant_of
from vllm_kvplug.shm.clears import EVERYTHING, ClearLog, Target
from vllm_kvplug.storage import load
from vllm_kvplug.storage.clear_record import COPIES, ClearRecord

MODEL = scope_of().model


@pytest.fixture
def pass_time(monkeypatch):
    def by(seconds):
        monkeypatch.setattr(time, "time", lambda before=time.time: before() + seconds)

    return by


@pytest.mark.parametrize(
    ("target", "positions"),
    [
        (EVERYTHING, [0, 0, 0]),
        (Target(MODEL), [0, 0, 0]),
        (Target(None, tenant_of("a")), [2777, 0, 2777]),
        (Target(MODEL, tenant_of("b")), [2777, 2777, 0]),
        (Target("another", tenant_of("b")), [2777, 2777, 2777]),
    ],
)
def test_a_clear_reaches_exactly_its_target(pool_on, target, positions):
    pool = pool_on(DictTier())
    talkers = [pool.talker(salt=salt) for salt in (None, "a", "b")]
    for talker in talkers:
        talker.store(TOKENS, POINTS)
    pool.drain()
    pool.clear(target)
    assert [talker.resume(TOKENS) for talker in talkers] == positions


def test_one_miss_makes_room_for_the_whole_chain_to_be_stored_again(pool_on, filled, monkeypatch):
    monkeypatch.setattr(load, "BATCH_ENTRIES", 1)
    pool = pool_on(tier := filled())
    pool.clear(EVERYTHING)
    assert pool.talker().resume(TOKENS) == 0
    pool.finish_reads()
    pool.talker().store(TOKENS, POINTS)
    pool.drain()
    other = pool_on(DictTier(stored=tier.stored))
    other.pool.learn_clears(pool.pool.namespaces.clears)
    assert other.talker().resume(TOKENS) == 2777


def test_another_name_for_the_same_weights_does_not_bring_a_cleared_model_back(pool_on, filled):
    pool = pool_on(filled())
    pool.clear(Target(MODEL))
    assert pool.talker(replace(scope_of(), model="alias")).resume(TOKENS) == 0


def test_a_read_only_tier_goes_on_serving_what_a_clear_did_not_cover(pool_on):
    writer = pool_on(written := DictTier())
    for salt in ("cleared", "kept"):
        writer.talker(salt=salt).store(TOKENS, POINTS)
    writer.drain()

    def refuse(*_):
        raise TierError("Read-only file system")

    pool = pool_on(tier := DictTier(stored=written.stored))
    tier.full, tier.discard = True, refuse
    pool.clear(Target(None, tenant_of("cleared")))
    assert "Read-only" in pool.run(pool.tiering.clear_syncs[0].sync())
    for _ in range(2):
        assert pool.talker(salt="cleared").resume(TOKENS) == 0
    assert pool.talker(salt="kept").resume(TOKENS) == 2777
    assert pool.figures()["errors"] == 0


def test_a_read_in_flight_does_not_land(pool_on, filled):
    pool = pool_on(tier := filled())
    tier.open["get"].clear()
    with ThreadPoolExecutor() as threads:
        resumed = threads.submit(pool.talker().resume, TOKENS)
        wait_until(lambda: tier.counts("get"))
        pool.clear(EVERYTHING)
        tier.open["get"].set()
        assert resumed.result() == 0
    wait_until(lambda: pool.stats().used_bytes == 0)


def test_a_write_that_failed_is_not_retried_from_slots_that_a_clear_freed(pool_on):
    pool = pool_on(tier := DictTier())
    tier.open["exists"].clear()
    pool.talker().store(TOKENS, POINTS)
    wait_until(lambda: tier.calls)
    pool.clear(EVERYTHING)
    tier.failing = True
    tier.open["exists"].set()
    wait_until(lambda: pool.stats().used_bytes == 0)
    pool.talker().store(other := prompt("other", 3000), POINTS)
    tier.failing = False
    pool.drain()
    reader = pool_on(DictTier(stored=tier.stored)).talker()
    assert (reader.resume(TOKENS), reader.resume(other)) == (0, 2777)


def test_the_ttl_runs_from_when_an_entry_was_computed_wherever_it_goes(pool_on, filled, pass_time):
    first, second = filled(name="first"), DictTier("second")
    pass_time(60)
    pool = pool_on(second, first, ttl=100)
    assert pool.talker().resume(TOKENS) == 2777
    pool.drain()
    pass_time(50)
    assert pool_on(DictTier(stored=dict(second.stored))).talker().resume(TOKENS) == 2777
    assert pool_on(DictTier(stored=dict(second.stored)), ttl=100).talker().resume(TOKENS) == 0
    assert pool.talker().resume(TOKENS, costs=None) == pool.talker().resume(TOKENS) == 0
    pool.finish_reads()
    assert pool.stats().counters.expired_entries == 9

    pool.talker().store(TOKENS, POINTS)
    pool.drain()
    assert pool_on(DictTier(stored=first.stored), ttl=100).talker().resume(TOKENS) == 2777


def test_a_tiers_log_of_clears_survives_one_damaged_copy_and_two_clear_everything():
    tier, log = DictTier(), ClearLog().plus(Target("one"), 5)
    tier.view = Shelf(1 << 20).memory.view
    assert ClearRecord(tier, tier.view, 0).write(log) is None
    for id, others_are_cleared in zip(COPIES, [False, True], strict=True):
        tier.stored[id] = tier.stored[id][:600]
        tier.stored[id] += b"junk"
        read = ClearRecord(tier, tier.view, 0).read()
        assert read.cleared_at_ns(Target("one", b"").digest) >= 5
        assert bool(read.cleared_at_ns(Target("other", b"").digest)) == others_are_cleared
