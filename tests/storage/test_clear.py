"""`kvplug clear` and the ttl, with real pools in front of real stores and peers."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.storage.backends import S3, Disk, Redis, Table
from tests.storage.test_stored_format import FIXTURE
from tests.support.clusters import SECRET, mooncake_pools, peer_pools, wait_for_writes
from tests.support.commands import manage
from tests.support.conversations import POINTS, TOKENS, Talker
from tests.support.dict_tier import TieredPool
from tests.support.pools import PoolProcess, wait_until
from vllm_kvplug.client.admin import clear_pool
from vllm_kvplug.shm.clears import EVERYTHING, Target

pytestmark = pytest.mark.slow

RECORDS = 9 * 2 + 2 + 2 + 4
"""Those of one conversation: its chunks, and its three points."""


def store(pool, *salts):
    for salt in salts:
        Talker.of(pool, salt=salt).store(TOKENS, POINTS)
    wait_for_writes(pool)


def resumed(pool, *salts):
    return [Talker.of(pool, salt=salt).resume(TOKENS) for salt in salts]


def start_afresh(pool):
    """As on another host, where only the tier can tell of a clear."""
    pool.kill()
    Path(f"{pool.socket}.clears").unlink(missing_ok=True)
    pool.start()


def tenants(pool):
    return len(manage(pool, "ls")["contents"])


@pytest.mark.parametrize("backend", [Redis, S3], indirect=True)
def test_a_tenant_is_deleted_from_a_store_and_every_pool_that_shares_it_learns(backend):
    with (
        PoolProcess("--storage", backend.spec) as one,
        PoolProcess("--storage", backend.spec) as other,
    ):
        store(other, "a", "b")
        cleared = manage(one, "clear", "--salt", "a", "--yes")
        assert (cleared["entries"], resumed(one, "a", "b")) == (0, [0, 2777])
        # The other pool may have been first to some, since it had them in memory.
        assert 0 <= cleared["tiers"][0]["deleted_records"] <= RECORDS
        wait_until(lambda: tenants(other) == 1)
        assert resumed(other, "a", "b") == [0, 2777]
        (tier,) = one.stats().tiers.values()
        assert tier["stale_records"] == 0, "they were only refused, and not deleted"

        store(other, "a")
        other.kill()
        assert resumed(one, "a") == [2777]
        assert manage(one, "clear", "--all", "--yes")["tiers"][0]["deleted_records"] == 2 * RECORDS


@pytest.mark.parametrize("backend", [Table], indirect=True)
def test_a_store_that_cannot_be_listed_keeps_bytes_that_no_pool_serves(backend, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "kvplug.toml"
    config.write_text(f'storage = [{{type = "fs", base_path = "{backend.spec["base_path"]}"}}]')
    with TieredPool(backend.spec) as earlier:
        for salt in ("evicted", "kept"):
            earlier.talker(salt=salt).store(TOKENS, POINTS)
        earlier.drain()
    with PoolProcess("--config", config) as pool:
        store(pool, "in memory")
        files = len(backend.files())
        for salt in ("evicted", "in memory"):
            (tier,) = manage(pool, "clear", "--salt", salt, "--yes")["tiers"]
            assert (tier["is_recorded"], tier["deleted_records"]) == (True, None)
        assert len(backend.files()) == files - RECORDS + 2
        start_afresh(pool)
        assert resumed(pool, "evicted", "in memory", "kept") == [0, 0, 2777]


@pytest.mark.parametrize("backend", [Redis], indirect=True)
def test_a_store_that_was_down_is_told_later_even_after_a_restart(backend):
    with PoolProcess("--storage", backend.spec) as pool:
        store(pool, "a", "b")
        backend.client().save()
        records = backend.client().dbsize()
        backend.kill()
        (tier,) = manage(pool, "clear", "--salt", "a", "--yes", status=1)["tiers"]
        assert not tier["is_recorded"]
        pool.kill()
        backend.start()
        pool.start()
        wait_until(lambda: backend.client().dbsize() == records - RECORDS + 2)
        assert resumed(pool, "a", "b") == [0, 2777]


@pytest.mark.parametrize("backend", [Disk], indirect=True)
def test_clears_may_overlap_and_only_all_deletes_the_first_releases_records(backend):
    shutil.copytree(FIXTURE, backend.folder / "kvplug")
    with PoolProcess("--storage", backend.spec) as pool:

        def deleted(target):
            return clear_pool(pool.socket, target).tiers[0].deleted_records

        with ThreadPoolExecutor() as threads:
            assert list(threads.map(deleted, map(Target, "abcdef"))) == [0] * 6
        assert deleted(EVERYTHING) == 2


def test_a_clear_passes_between_peers_in_both_directions_and_they_go_on_sharing():
    with peer_pools() as (source, reader):
        store(source, "a", "b", "c")
        assert resumed(reader, "b") == [2777]
        (peer,) = manage(reader, "clear", "--salt", "a", "--yes")["tiers"]
        assert (peer["is_recorded"], tenants(source)) == (True, 2)
        manage(source, "clear", "--salt", "b", "--yes")
        wait_until(lambda: tenants(reader) == 0)
        assert resumed(reader, "a", "b", "c") == [0, 0, 2777]
        store(source, "a", "b")
        assert resumed(reader, "a", "b") == [2777, 2777]


def test_a_restart_keeps_clears_applies_those_that_it_learns_meanwhile_and_can_add_a_ttl():
    with peer_pools() as (source, reader):
        address = reader.stats().tiers.popitem()[0]
        with PoolProcess(env=SECRET) as pool:
            store(pool, "a", "b", "c")
            store(source, "a")
            manage(pool, "clear", "--salt", "a", "--yes")
            manage(source, "clear", "--salt", "b", "--yes")
            manage(pool, "restart", "--storage", address, "--ttl", "1h")
            assert resumed(pool, "a", "b", "c") == [0, 0, 2777]
            assert manage(pool, "ls")["rules"]["ttl"] == 3600


def test_a_peer_does_not_serve_what_is_past_its_ttl():
    with peer_pools(source_flags=["--ttl", "1s"]) as (source, reader):
        store(source, "a")
        time.sleep(1)
        assert resumed(reader, "a") == [0]


def test_mooncake_carries_a_clear_to_another_pool():
    with mooncake_pools() as (one, other):
        wait_until(lambda: all(tier["up"] for tier in other.stats().tiers.values()))
        store(one, "a", "b")
        (tier,) = manage(other, "clear", "--salt", "a", "--yes")["tiers"]
        assert (tier["is_recorded"], tier["deleted_records"]) == (True, None)
        wait_until(lambda: tenants(one) == 1)
        assert resumed(other, "a", "b") + resumed(one, "a") == [0, 2777, 0]
