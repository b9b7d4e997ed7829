"""Whatever happens to the pool, a real server under load answers right."""

import contextlib

import httpx
import pytest

from tests.engine.turns import next_turn, plug, wait_for_hits
from tests.support.controls import memory_of, zeroed
from tests.support.disks import small_disk
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import NEWER_KVPLUG, PoolProcess, wait_until
from tests.support.vllm_server import RIGHT_GAP, connector_flags, tokens
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import Commit, Pin, Release, Reserve

pytestmark = pytest.mark.engine

FIRST_TURNS = [tokens(length, length) for length in (130, 270, 333, 420, 515, 700)]
NEXT_TURNS = [prompt + tokens(30, "more") for prompt in FIRST_TURNS]


@pytest.fixture(scope="module")
def assert_right(running_engines):
    cold = [running_engines[0].cold(prompt) for prompt in NEXT_TURNS]

    def check(answers):
        assert max(a.gap(b) for a, b in zip(answers, cold, strict=True)) < RIGHT_GAP

    return check


def store_first_turns(engine):
    engine.complete_all(FIRST_TURNS, 1)
    engine.forget()


def test_the_check_passes_on_stored_bytes_and_fails_on_zeros(engine, pool, assert_right):
    store_first_turns(engine)
    answers = engine.complete_all(NEXT_TURNS)
    assert [answer.reused for answer in answers] == list(map(len, FIRST_TURNS))
    assert_right(answers)
    engine.forget()
    with zeroed(memory_of(pool)):
        controls = engine.complete_all(NEXT_TURNS)
    assert min(a.gap(b) for a, b in zip(controls, answers, strict=True)) > RIGHT_GAP


@pytest.mark.parametrize("stage", [Match, Pin, Release, Reserve, Commit], ids=lambda m: m.__name__)
@pytest.mark.parametrize(("fault", "repair"), [("kill", "start"), ("freeze", "thaw")])
def test_a_pool_lost_at_any_stage_costs_a_recompute(
    engine, pool, assert_right, stage, fault, repair
):
    store_first_turns(engine)
    tripped = engine.board.trip(stage, getattr(pool, fault))
    assert_right(engine.complete_all(NEXT_TURNS))
    engine.forget()  # Which needs every held block back, with the pool still lost.
    assert tripped.is_set()

    getattr(pool, repair)()
    wait_for_hits(engine)
    assert_right(engine.complete_all(NEXT_TURNS))
    wait_until(lambda: (stats := pool.stats()).reserved_slots + stats.pinned_slots == 0)


def test_an_engine_killed_mid_store_leaves_nothing_readable(engines, pool, hybrid, assert_right):
    survivor, board = engines[0], engines[1].board
    plug(survivor, pool)
    store_first_turns(survivor)
    board.pool, prompt, reserved = pool, tokens(300, "victim"), []
    with ForkedVllm(hybrid, *connector_flags(board), max_tokens=4096) as victim:
        shared = victim.complete(NEXT_TURNS[0], 1)
        assert shared.reused == len(FIRST_TURNS[0])
        victim.forget()
        before = pool.stats()

        def kill():
            reserved.append(pool.stats().reserved_slots)
            victim.kill()

        killed = board.trip(Commit, kill, deliver=False)
        with contextlib.suppress(httpx.TransportError):
            victim.complete(prompt, 1)
        assert killed.wait(60)
    assert reserved[0] > 0
    wait_until(lambda: pool.stats().reserved_slots == 0)
    assert pool.stats().used_bytes == before.used_bytes
    assert survivor.complete([*prompt, 11]).reused == 0
    answers = survivor.complete_all(NEXT_TURNS)
    assert all(answer.reused for answer in answers)
    assert_right(answers)


def test_a_pool_smaller_than_one_request_is_harmless(engines, assert_right):
    engine = engines[0]
    with PoolProcess(size="1MiB") as pool:
        plug(engine, pool)
        long = engine.complete(tokens(2000, "long"), 1)
        engine.forget()
        assert pool.stats().counters.stores_cut_short
        answer = engine.complete(next_turn(long))
        assert answer.gap(engine.cold(answer.prompt)) < RIGHT_GAP
        store_first_turns(engine)
        assert_right(engine.complete_all(NEXT_TURNS))


def test_a_full_disk_loses_no_request(engines, tmp_path, assert_right):
    engine, url = engines[0], f"lmcache+fs://{tmp_path}?size=1TiB"
    with small_disk(tmp_path, 1 << 18), PoolProcess("--storage", url) as pool:
        plug(engine, pool)
        store_first_turns(engine)
        wait_until(lambda: next(iter(pool.stats().tiers.values()))["dropped_writes"])
        answers = engine.complete_all(NEXT_TURNS)
        assert [answer.reused for answer in answers] == list(map(len, FIRST_TURNS))
        assert_right(answers)


def test_a_pool_replaced_by_one_of_another_version_is_a_miss(engine, pool, assert_right):
    store_first_turns(engine)
    with PoolProcess(command=NEWER_KVPLUG) as newer:
        engine.board.pool = newer
        pool.kill()
        assert_right(answers := engine.complete_all(NEXT_TURNS))
        assert not any(answer.reused for answer in answers)
    pool.start()
    plug(engine, pool)
