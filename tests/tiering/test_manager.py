"""How a pool searches, reads and writes its tiers. Real stores are in tests/storage."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from xxhash import xxh3_64_digest

from tests.support.conversations import CHUNK_TOKENS, POINTS, TOKENS, prompt, scope_of
from tests.support.dict_tier import DictTier
from tests.support.pools import wait_until
from vllm_kvplug.backoff import Backoff
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.queries import Fetch
from vllm_kvplug.rpc.protocol import Commit, Reserve
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage import async_tier, load, writer
from vllm_kvplug.storage.tier import RecordId

DENSE = scope_of(needs_point=False)


def chunk_id(pool, depth, label="attention 1"):
    return RecordId(pool.talker().chain(TOKENS).keys(len(TOKENS))[depth], label)


def flip_a_bit(tier, id):
    tier.stored[id] = tier.stored[id][:-1] + bytes([tier.stored[id][-1] ^ 1])


@pytest.mark.parametrize("chunk_bytes", [20_000, 0])
def test_points_are_found_at_any_token(pool_on, filled, chunk_bytes):
    scope = scope_of(chunk_bytes)
    positions = [18, 19, 255, 256, 319, 320, *random.Random(0).sample(range(321, 3000), 12)]
    stored = filled(TOKENS, dict.fromkeys(positions, PointKind.END), scope).stored
    for position in sorted(positions):
        talker = pool_on(DictTier(stored=stored), size_bytes=1 << 20).talker(scope)
        assert talker.resume(TOKENS[:position] + prompt("next turn", 50)) == position


def test_another_tail_on_the_same_chunk_is_no_hit(pool_on, filled):
    assert pool_on(filled()).talker().resume(TOKENS[:2776] + prompt("other", 300)) == 1920


def test_a_point_is_found_under_chunks_that_are_resident(pool_on, filled):
    talker = pool_on(filled(points={640: PointKind.BRANCH})).talker()
    talker.store(TOKENS)
    assert (talker.resume(TOKENS), talker.kind) == (640, PointKind.BRANCH)


def test_each_host_finds_and_reads_only_its_own_parts(pool_on, filled):
    first, second = (scope_of(local=(here, here, not here, not here)) for here in (True, False))
    stored = filled(scope=first).stored
    assert pool_on(DictTier(stored=stored)).talker(second).resume(TOKENS) == 0
    assert pool_on(DictTier(stored=stored)).talker().resume(TOKENS) == 0
    tier = filled(scope=second, stored=stored)
    assert pool_on(tier).talker(second).resume(TOKENS) == 2777
    assert {id.label for id in tier.counts("get")} == {"attention 1", "state 1"}
    assert pool_on(DictTier(stored=stored)).talker().resume(TOKENS) == 2777


def test_a_cold_lookup_is_one_small_round(pool_on, filled):
    assert pool_on(tier := filled()).talker().resume(prompt("cold", 100_000)) == 0
    assert [(method, len(ids)) for method, ids in tier.calls] == [("exists", 11)]


def test_a_long_conversation_costs_few_rounds(pool_on, filled):
    scope, tokens = scope_of(chunk_bytes=100), prompt("long", 100_000)
    tier = filled(tokens, dict.fromkeys(range(999, 100_000, 1000), PointKind.END), scope)
    talker = pool_on(tier).talker(scope)
    assert talker.resume(tokens) == 99_999
    assert sum(method == "exists" for method, _ in tier.calls) <= 6
    assert tier.counts("exists").total() < 300


def test_a_damaged_record_ends_the_hit_and_is_written_again(pool_on, filled):
    pool = pool_on(tier := filled())
    flip_a_bit(tier, chunk_id(pool, 7))
    assert pool.talker().resume(TOKENS) == 1920
    pool.finish_reads()
    assert pool.figures()["damaged_records"] == 1
    pool.talker().store(TOKENS, POINTS)
    pool.drain()
    assert list(tier.counts("put")) == [chunk_id(pool, 7)]
    assert pool_on(DictTier(stored=tier.stored)).talker().resume(TOKENS) == 2777


def test_a_later_release_s_record_is_a_miss_and_stays(pool_on, filled):
    pool = pool_on(tier := filled())
    data = tier.stored[id := chunk_id(pool, 3)]
    fields = b"\3" + data[17:512]
    tier.stored[id] = newer = data[:8] + xxh3_64_digest(fields) + fields + data[512:]
    assert pool.talker().resume(TOKENS) == 640
    assert pool.figures()["newer_records"] > pool.figures()["damaged_records"] == 0
    assert tier.stored[id] == newer


def test_a_bad_read_falls_to_the_next_tier_which_mends_the_first(pool_on, filled):
    pool = pool_on(near := filled(name="near"), far := filled(name="far"))
    flip_a_bit(near, id := chunk_id(pool, 2))
    assert ((talker := pool.talker()).resume(TOKENS), talker.tier) == (2777, "far")
    pool.drain()
    assert list(far.counts("get")) == list(near.counts("put")) == [id]
    assert not far.counts("put")
    assert near.stored[id] == far.stored[id]
    # The others' headers hold the second in which each tier was filled.
    ours, theirs = ({k: v[HEADER_BYTES:] for k, v in t.stored.items()} for t in (near, far))
    assert ours == theirs


def test_requests_for_the_same_entries_share_one_read(pool_on, filled):
    pool = pool_on(tier := filled())
    tier.open["get"].clear()
    with ThreadPoolExecutor(3) as threads:
        turns = [threads.submit(pool.talker().resume, TOKENS) for _ in range(3)]
        (tree,) = pool.pool.trees.values()
        wait_until(lambda: tree.sessions == 7 and tier.counts("get"))  # Talkers, fetches, one load.
        tier.open["get"].set()
        assert [turn.result() for turn in turns] == [2777] * 3
    assert set(tier.counts("get").values()) == {1}


def test_a_late_read_keeps_its_slots_and_serves_the_next_request(pool_on, filled):
    pool = pool_on(tier := filled(), size_bytes=1 << 20)
    tier.open["get"].clear()
    hasty, other = pool.talker(), pool.talker()
    fetched = hasty.call(Fetch(hasty.chain(TOKENS).keys(3000), None, 0.01))
    assert fetched.resident_chunks == 0
    hasty.close()
    for seed in range(5):
        other.store(tokens := prompt(seed, 1000), {1000: PointKind.END})
    tier.open["get"].set()
    wait_until(lambda: pool.figures()["hits"] == 18)
    assert other.resume(tokens) == 1000
    assert other.resume(TOKENS) == 2777
    assert {tier.counts("get")[chunk_id(pool, depth)] for depth in range(1, 9)} == {1}


def test_a_chain_larger_than_the_pool_gives_the_prefix_that_fits(pool_on, filled, monkeypatch):
    monkeypatch.setattr(load, "BATCH_BYTES", 100_000)
    tokens = prompt("long", 20_000)
    pool = pool_on(filled(tokens, {}, DENSE), size_bytes=1 << 20)
    assert pool.talker(DENSE).resume(tokens) == 20 * CHUNK_TOKENS


def test_a_frozen_tier_is_passed_over_until_it_thaws(pool_on, filled):
    pool = pool_on(frozen := filled(name="frozen"), filled(name="well"))
    frozen.open["exists"].clear()
    assert pool.talker(wait_s=0.01).resume(prompt("cold", 1000)) == 0
    wait_until(lambda: not pool.figures()["up"])
    assert pool.talker().resume(TOKENS) == 2777
    assert not frozen.counts("get")
    frozen.open["exists"].set()
    wait_until(lambda: pool.figures()["up"])


def test_lookups_that_gave_up_leave_no_backlog(pool_on, filled, monkeypatch):
    monkeypatch.setattr(async_tier, "_STALLED_S", 600)
    pool = pool_on(tier := filled())
    tier.open["exists"].clear()
    for seed in range(20):
        assert pool.talker(wait_s=0.01).resume(prompt(seed, 1000)) == 0
    tier.open["exists"].set()
    assert pool.talker().resume(TOKENS) == 2777
    asked = {id.key for id in tier.counts("exists")}
    chains = (pool.talker().chain(prompt(seed, 1000)).keys(1000) for seed in range(20))
    assert sum(not asked.isdisjoint(chain[1:]) for chain in chains) in range(1, 5)


def test_a_pool_that_was_out_of_threads_recovers(pool_on, filled, monkeypatch):
    pool = pool_on(tier := filled())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("no thread")))
        pool.talker().store(tokens := prompt("new", 1000), {1000: PointKind.END})
        wait_until(lambda: pool.figures()["errors"])
    pool.drain()
    assert pool.talker().resume(TOKENS) == 2777
    assert pool_on(DictTier(stored=tier.stored)).talker().resume(tokens) == 1000


def test_a_read_that_missed_stored_no_bytes(pool_on):
    talker = (pool := pool_on(DictTier())).talker()
    assert talker.call(Fetch(talker.chain(TOKENS).keys(3000), None, 60)).resident_chunks == 0
    assert pool.stats().counters.stored_bytes == 0


def test_a_failing_tier_is_logged_once_and_gets_its_writes_later(pool_on, caplog):
    pool = pool_on(tier := DictTier())
    tier.failing = True
    assert pool.talker().resume(TOKENS) == 0
    pool.finish_reads()
    pool.talker().store(TOKENS, POINTS)
    wait_until(lambda: pool.figures()["errors"] > 1)
    tier.failing = False
    pool.drain()
    assert len(caplog.records) == 1
    assert pool_on(DictTier(stored=tier.stored)).talker().resume(TOKENS) == 2777


def test_writes_that_a_fault_cut_off_are_made_after_it(pool_on):
    pool = pool_on(tier := DictTier())
    tier.open["put"].clear()
    pool.talker().store(TOKENS, POINTS)
    wait_until(lambda: tier.counts("put"))
    tier.failing = True
    tier.open["put"].set()
    wait_until(lambda: pool.figures()["errors"])
    tier.failing = False
    pool.drain()
    assert pool_on(DictTier(stored=tier.stored)).talker().resume(TOKENS) == 2777


def test_writes_that_always_fault_are_given_up(pool_on):
    pool = pool_on(tier := DictTier())
    tier.put = lambda *_: 1 / 0
    pool.talker().store(TOKENS, POINTS)
    pool.drain()
    assert (pool.figures()["errors"], pool.figures()["dropped_writes"]) == (2, 12)


def test_delays_double_up_to_a_limit():
    backoff = Backoff()
    rests = [backoff.take_delay_s() for _ in range(8)]
    assert rests == [0.25, 0.5, 1, 2, 4, 8, 10, 10]


def test_slots_that_a_writer_left_half_filled_never_reach_a_tier(pool_on):
    pool = pool_on(tier := DictTier())
    dying, other = pool.talker(), pool.talker()
    keys = dying.chain(TOKENS).keys(3000)
    first_rank, second_rank = (dying.call(Reserve(keys, 0, [], parts)) for parts in ([0], [2]))
    dying.call(Commit(first_rank.lease))
    assert len(second_rank.chunks) == 9
    dying.close()
    other.store(tokens := prompt("other", 1000))
    pool.drain()
    assert {id.key for id in tier.stored} == set(other.chain(tokens).keys(1000)[1:])


def test_no_room_in_the_pool_removes_nothing_from_a_tier(pool_on, filled):
    pool = pool_on(tier := filled(), size_bytes=1 << 20)
    before, hoarder = dict(tier.stored), pool.talker()
    hoarder.call(Reserve(hoarder.chain(prompt("hoard", 20_000)).keys(20_000), 0, [], [0, 2]))
    assert pool.talker().resume(TOKENS) == 0
    assert tier.stored == before
    hoarder.close()
    assert pool.talker().resume(TOKENS) == 2777


def test_no_memory_for_a_read_removes_nothing_from_a_tier(pool_on, filled, monkeypatch):
    pool = pool_on(tier := filled())
    before = dict(tier.stored)
    with monkeypatch.context() as patch:
        patch.setattr(tier, "get", Mock(side_effect=MemoryError))
        assert pool.talker().resume(TOKENS) == 0
    wait_until(lambda: pool.figures()["up"])
    assert tier.stored == before
    assert pool.talker().resume(TOKENS) == 2777


def test_writes_wait_while_a_load_runs(pool_on, filled, monkeypatch):
    monkeypatch.setattr(async_tier, "_WRITES_YIELD_S", 600)
    pool = pool_on(tier := filled())
    tier.open["get"].clear()
    talker = pool.talker()
    talker.call(Fetch(talker.chain(TOKENS).keys(3000), None, 0.01))
    wait_until(lambda: tier.counts("get"))
    talker.store(prompt("new", 1000))
    assert talker.resume(prompt("cold", 1000)) == 0
    assert (pool.figures()["writes"], pool.figures()["pending_writes"]) == (0, 3)
    tier.open["get"].set()
    pool.drain()
    assert len(tier.counts("put")) == 6


def test_a_full_tier_still_serves_and_the_hole_is_mended(pool_on, filled, caplog):
    talker = (pool := pool_on(tier := filled())).talker()
    tier.full, tier.refusal, tokens = True, "the dict is full", prompt("new", 2000)
    talker.store(tokens[:1000])
    pool.drain()
    assert (pool.figures()["dropped_writes"], len(caplog.records)) == (3, 1)
    assert "writes are refused: the dict is full" in caplog.text
    tier.full = False
    assert talker.resume(TOKENS) == 2777
    talker.store(tokens, {2000: PointKind.END})
    pool.drain()
    assert pool_on(DictTier(stored=tier.stored)).talker().resume(tokens) == 2000


def test_stuck_writes_hold_up_neither_stores_nor_loads(pool_on, filled, monkeypatch):
    talker = (pool := pool_on(tier := filled(), size_bytes=2 << 20)).talker()
    monkeypatch.setattr(writer, "MAX_QUEUED_ENTRIES", 10)
    tier.open["put"].clear()
    for seed in range(30):
        talker.store(tokens := prompt(seed, 1000), {1000: PointKind.END})
        assert talker.resume(tokens) == 1000
    assert talker.resume(TOKENS) == 2777
    assert pool.figures()["pending_writes"] < 20
    assert pool.figures()["dropped_writes"] > 100


def test_no_byte_is_wrong_under_churn_and_damage(pool_on, monkeypatch):
    monkeypatch.setattr(load, "BATCH_BYTES", 100_000)
    pool, chance = pool_on(tier := DictTier(), size_bytes=1 << 20), random.Random(1)
    talker, from_tier = pool.talker(), 0
    for _ in range(40):
        tokens = prompt(chance.randrange(6), chance.choice([700, 1500, 2900]))
        from_tier += bool(talker.resume(tokens) and talker.tier)
        talker.store(tokens, {len(tokens): PointKind.END})
        pool.drain()
        flip_a_bit(tier, chance.choice(sorted(tier.stored)))
    assert from_tier > 5
    assert pool.figures()["damaged_records"] > 2
    assert not any(
        entry.holds for tree in pool.pool.trees.values() for entry in tree.entries.values()
    )
