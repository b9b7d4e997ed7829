"""Clears, quotas, the ttl and pins, under real servers and load."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event

import pytest

from tests.engine.turns import computed_tokens, next_turn, plug
from tests.support.clusters import wait_for_writes
from tests.support.commands import manage
from tests.support.pools import PoolProcess, wait_until
from tests.support.vllm_server import RIGHT_GAP, tokens
from vllm_kvplug.rpc.protocol import Commit

pytestmark = pytest.mark.engine

POOL_BYTES = 16 << 20


def reused(engine, earlier, salt):
    """By the next turn, which must be right. It stores nothing."""
    fields = {"cache_salt": salt, "kv_transfer_params": {"kvplug": {"store": False}}}
    answer = engine.complete(next_turn(earlier), **fields)
    cold = engine.complete(answer.prompt, **fields | {"cache_salt": f"cold {time.time()}"})
    assert answer.gap(cold) < RIGHT_GAP
    return answer.reused


@contextmanager
def load_from(writer, reader, salt):
    """Two clients whose every second turn goes to the other engine, and is checked."""
    done, seeds = Event(), count()

    def client():
        hits = 0
        while not (done.is_set() and hits):
            first = writer.complete(tokens(200, next(seeds)), cache_salt=salt)
            hits += reused(reader, first, salt) > 0

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    for each in clients:
        each.result()


def test_a_tenant_is_cleared_under_load_from_memory_disk_and_a_store_in_flight(engines, tmp_path):
    writer, reader = engines
    with PoolProcess("--storage", f"lmcache+fs://{tmp_path}", size="256MiB") as pool:
        for engine in engines:
            plug(engine, pool)
        old, kept = (writer.complete(tokens(600, "clear"), cache_salt=s) for s in ("a", "b"))
        writer.forget()
        wait_for_writes(pool)
        cleared = writer.board.trip(Commit, lambda: manage(pool, "clear", "--salt", "a", "--yes"))
        in_flight = writer.complete(tokens(600, "in flight"), cache_salt="a")
        writer.forget()
        assert cleared.is_set()
        with load_from(writer, reader, "busy"):
            assert [reused(reader, each, "a") for each in (old, in_flight)] == [0, 0]
            for _ in range(3):
                manage(pool, "clear", "--salt", "busy", "--yes")
                time.sleep(0.3)
            assert reused(reader, kept, "b") == computed_tokens(kept)
        (row,) = manage(pool, "ls", "--salt", "b")["contents"]
        assert (row["model"], row["hit_tokens"]) == ("model", computed_tokens(kept))

        again = writer.complete(old.prompt, cache_salt="a")
        writer.forget()
        wait_for_writes(pool)
        pool.restart()
        plug(reader, pool)
        assert reused(reader, in_flight, "a") == 0
        assert reused(reader, again, "a") == computed_tokens(again)
        assert manage(pool, "ls", "--salt", "a")["contents"], "what a tier gave has no tenant"


def test_a_busy_tenant_keeps_to_its_quota_and_evicts_nothing_pinned(engines):
    writer, reader = engines
    with PoolProcess("--tenant-quota", "20%", "--pin-budget", "20%", size=POOL_BYTES) as pool:
        for engine in engines:
            plug(engine, pool)
        pin = {"kv_transfer_params": {"kvplug": {"pin": 600}}}
        pinned = writer.complete(tokens(200, "pinned"), cache_salt="busy", **pin)
        unpinned = writer.complete(tokens(200, "unpinned"), cache_salt="busy")
        quiet = writer.complete(tokens(200, "quiet"), cache_salt="quiet")
        with load_from(writer, reader, "busy"):
            wait_until(lambda: pool.stats().counters.quota_evictions > 20)
        (row,) = manage(pool, "ls", "--salt", "busy")["contents"]
        assert 0 < row["pinned_bytes"] < row["size_bytes"] <= 0.2 * POOL_BYTES
        assert reused(reader, unpinned, "busy") == 0
        assert reused(reader, pinned, "busy") == computed_tokens(pinned)
        assert reused(reader, quiet, "quiet") == computed_tokens(quiet)


def test_past_the_ttl_neither_memory_nor_disk_serves_even_a_pinned_prefix(engines, tmp_path):
    writer, reader = engines
    with PoolProcess("--storage", f"lmcache+fs://{tmp_path}", "--ttl", "5s") as pool:
        for engine in engines:
            plug(engine, pool)
        pin = {"kv_transfer_params": {"kvplug": {"pin": 600}}}
        first = writer.complete(tokens(600, "ttl"), cache_salt="a", **pin)
        writer.forget()
        wait_for_writes(pool)
        with load_from(writer, reader, "busy"):
            wait_until(lambda: not manage(pool, "ls", "--salt", "a")["contents"])
            assert reused(reader, first, "a") == 0
        (tier,) = pool.stats().tiers.values()
        assert tier["stale_records"]
