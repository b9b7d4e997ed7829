"""What a lookup asks of a tier, and when it asks nothing."""

import asyncio
import random
import time

import pytest

from tests.support.conversations import CHUNK_TOKENS, POINTS, TOKENS, prompt, scope_of
from tests.support.dict_tier import DictTier
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import TierCosts
from vllm_kvplug.prefix.queries import Fetch, SearchChunks
from vllm_kvplug.storage import coalescer
from vllm_kvplug.storage.tier import RecordId

SMALL, DENSE = scope_of(chunk_bytes=100), scope_of(chunk_bytes=100, needs_point=False)


def asks(tier):
    return [ids for method, ids in tier.calls if method == "exists"]


def test_a_hit_in_memory_asks_no_tier_unless_it_could_add_enough(pool_on):
    talker = (pool := pool_on(tier := DictTier())).talker()
    talker.store(TOKENS, POINTS)
    pool.drain()
    tier.calls.clear()
    assert talker.resume(TOKENS[:2900], TierCosts()) == 2777
    assert not tier.calls
    assert talker.resume(TOKENS, TierCosts()) == 2777
    assert asks(tier)


def test_a_tier_that_is_slower_than_the_prefill_it_could_save_is_not_asked(pool_on, filled):
    talker = pool_on(tier := filled()).talker()
    exists = tier.exists
    tier.exists = lambda *args: time.sleep(0.01) or exists(*args)
    for seed in range(4):
        talker.resume(prompt(seed, 1000))
    tier.calls.clear()
    assert talker.resume(TOKENS, TierCosts(prefill_tokens_per_s=1e6)) == 0
    assert not tier.calls
    assert talker.resume(TOKENS, TierCosts(prefill_tokens_per_s=1)) == 2777


@pytest.mark.slow
@pytest.mark.parametrize("scope", [SMALL, DENSE], ids=["hybrid", "dense"])
def test_keys_asked_for_grow_with_the_logarithm_of_the_prompt(pool_on, filled, scope):
    counts = []
    for chunks in (64, 2048):
        tokens, shared = prompt("long", chunks * CHUNK_TOKENS), chunks * 2 // 3 * CHUNK_TOKENS
        far_back = chunks // 5 * CHUNK_TOKENS + 77
        tier = filled(tokens, dict.fromkeys([far_back, len(tokens) - 9], PointKind.END), scope)
        position = pool_on(tier).talker(scope).resume(tokens[:shared] + tokens[: shared // 2])
        assert position == (far_back if scope.needs_point else shared)
        counts.append(sum(map(len, asks(tier))))
    assert counts[1] < 2 * counts[0] < 400


def test_a_search_that_runs_out_of_time_gives_what_it_found(pool_on, filled):
    tokens = prompt("long", 100 * CHUNK_TOKENS)
    talker = pool_on(tier := filled(tokens[: 90 * CHUNK_TOKENS], {}, DENSE)).talker(DENSE)
    exists = tier.exists
    tier.exists = lambda *args: (exists(*args), tier.open["exists"].clear())[0]
    talker.wait_s = 0.2
    assert 64 * CHUNK_TOKENS < talker.resume(tokens) < 90 * CHUNK_TOKENS


def test_the_part_of_a_load_that_has_arrived_is_used(pool_on, filled, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.storage.load.BATCH_BYTES", 1)
    talker = pool_on(tier := filled(TOKENS, {}, DENSE)).talker(DENSE)
    get, stuck_key = tier.get, talker.chain(TOKENS).keys(3000)[6]

    def get_until_stuck(records, timeout_s):
        if records[0].id.key == stuck_key:
            tier.open["put"].wait()
        return get(records, timeout_s)

    tier.open["put"].clear()
    tier.get, talker.wait_s = get_until_stuck, 0.2
    assert talker.resume(TOKENS) == 5 * CHUNK_TOKENS


def test_a_request_that_may_load_only_so_much_reads_no_more(pool_on, filled):
    talker = pool_on(tier := filled(TOKENS, {}, DENSE)).talker(DENSE)
    assert talker.resume(TOKENS, limit=2 * CHUNK_TOKENS + 5) == 2 * CHUNK_TOKENS + 5
    assert {id.key for id in tier.counts("get")} == set(talker.chain(TOKENS).keys(3000)[1:4])


def test_points_past_a_requests_limit_hide_none_before_it(pool_on, filled):
    tokens = prompt("many turns", 24 * CHUNK_TOKENS)
    turns = dict.fromkeys(range(400, len(tokens), CHUNK_TOKENS), PointKind.MESSAGE)
    talker = pool_on(filled(tokens, turns, SMALL)).talker(SMALL)
    assert talker.resume(tokens, limit=800) == 720


def test_a_point_is_found_behind_the_branches_of_other_prompts(pool_on):
    tokens, writer = prompt("document", 16 * CHUNK_TOKENS), pool_on(tier := DictTier())
    talker = writer.talker(SMALL)
    talker.store(tokens, {400: PointKind.MESSAGE})
    for depth in range(2, 15):
        branch = tokens[: depth * CHUNK_TOKENS] + prompt(depth, 100)
        talker.store(branch, {len(branch): PointKind.END})
    writer.drain()
    assert pool_on(DictTier(stored=tier.stored)).talker(SMALL).resume(tokens) == 400


def test_a_hole_in_a_tier_ends_the_hit_at_the_last_point_before_it(pool_on, filled):
    tokens = prompt("long", 40 * CHUNK_TOKENS)
    points = dict.fromkeys(range(100, len(tokens), 3 * CHUNK_TOKENS), PointKind.END)
    talker = pool_on(tier := filled(tokens, points, SMALL)).talker(SMALL)
    del tier.stored[RecordId(talker.chain(tokens).keys(len(tokens))[14], "attention 1")]
    assert talker.resume(tokens) == 12 * CHUNK_TOKENS + 100


def test_a_herd_costs_one_search_and_one_load(pool_on, filled, monkeypatch):
    monkeypatch.setattr(coalescer, "SHARE_S", 600)
    tokens, counts = prompt("popular", 100 * CHUNK_TOKENS), []
    stored = filled(tokens[:-1000], {}, DENSE).stored
    for herd in (1, 64):
        pool = pool_on(tier := DictTier(stored=stored))
        keys = pool.talker(DENSE).chain(tokens).keys(len(tokens))

        async def look_up(pool=pool, keys=keys):
            found = await pool.tiering.answer(DENSE, SearchChunks(keys, wait_s=60))
            fetch = Fetch(keys[: found.stored_chunks + 1], None, 60)
            return (await pool.tiering.answer(DENSE, fetch)).resident_chunks

        async def all_at_once(herd=herd):
            return await asyncio.gather(*(look_up() for _ in range(herd)))

        assert pool.run(all_at_once()) == [96] * herd
        counts.append((tier.counts("exists"), tier.counts("get")))
    assert counts[0] == counts[1]


@pytest.mark.slow
@pytest.mark.parametrize("system_tokens", [0, 150])
def test_a_miss_costs_the_same_however_many_chats_others_stored(pool_on, system_tokens):
    pool, rng, costs = pool_on(tier := DictTier()), random.Random(0), []
    talker, system = pool.talker(SMALL), prompt("system", system_tokens)
    for chats in (30, 3000):
        for _ in range(chats):
            tokens = system + prompt(rng.random(), rng.randrange(30, CHUNK_TOKENS - system_tokens))
            point = talker.point(talker.chain(tokens), len(tokens))
            talker.mark_stored(tokens, [point])
        talker.store(system, {system_tokens: PointKind.MESSAGE} if system else {})
        pool.drain()
        time.sleep(coalescer.SHARE_S)
        tier.calls.clear()
        new_chat = system + prompt(chats, 310 - system_tokens)
        assert talker.resume(new_chat, TierCosts(prefill_tokens_per_s=1)) == system_tokens
        costs.append([len(ids) for ids in asks(tier)])
    assert costs[0] == costs[1]
    assert len(costs[0]) == 2
    assert sum(costs[0]) < 30


def as_version_1(stored, talker, tokens, positions):
    """The tier as the first release would have left it."""
    new_labels = ("@cell", "@x16", "@x256")
    old = {id: data for id, data in stored.items() if id.label not in new_labels}
    for position in positions:
        parent, label = talker.chain(tokens).keys(position)[-1], f"@{position % CHUNK_TOKENS:03x}"
        old |= {RecordId(parent, label[:stop]): b"KVPLUG\r\n" for stop in (2, 3, 4)}
    return DictTier(stored=old)


@pytest.mark.parametrize("position", [1, 319, 320, 2777, 85 * CHUNK_TOKENS + 5, 31_999])
def test_version_1_points_are_found_near_the_start_and_the_end(pool_on, filled, position):
    tokens = prompt("old", 32_000)
    stored = filled(tokens, {position: PointKind.END}, SMALL).stored
    tier = as_version_1(stored, pool_on(DictTier()).talker(SMALL), tokens, [position])
    assert pool_on(tier).talker(SMALL).resume(tokens) == position
