"""Real pool and client processes, killed and frozen around real bytes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.dict_tier import DictTier, TieredPool
from tests.support.pools import PoolProcess, kvplug_after, wait_until
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import MARKER_PREFIX
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import Commit, Missing, Release, Reserve, Stats

pytestmark = pytest.mark.slow

PROMPT = Prompt.numbered(1)
# Reserves and half fills one prompt, pins another, forks a child that outlives it, and waits.
HOLDER = """
import os, sys
from tests.support.prompts import HYBRID, Prompt
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.client.pool import PoolClient

client = PoolClient(Settings(sys.argv[1], pool_timeout=60), HYBRID, map_memory=True)
start = client.call(Prompt.numbered(1).reserve()).chunks[0].extents[0].offset_bytes
client.memory.view[start : start + 100] = bytes(range(100))
Prompt.numbered(2).store(client)
client.call(Prompt.numbered(2).pin())
if os.fork():
    print("holding", flush=True)
sys.stdin.read()
"""


def answers(client):
    try:
        return client.call(Match(PROMPT.chain), timeout_s=30)
    except PoolError:
        return None


def pool_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:kvplug" in line}


def test_bytes_return_to_another_client_and_damaged_ones_would_be_noticed(pool):
    writer, reader = pool.client(HYBRID), pool.client(HYBRID)
    PROMPT.store(writer)
    assert PROMPT.load(reader)
    assert reader.memory is writer.memory
    reader.memory.view[reader.call(PROMPT.pin()).points[-1].extents[0].offset_bytes] ^= 1
    with pytest.raises(AssertionError, match="wrong bytes"):
        PROMPT.load(reader)


def test_killed_clients_leave_nothing_readable_held_or_growing(pool):
    client, readings = pool.client(HYBRID), set()
    for _ in range(4):
        command = [sys.executable, "-c", HOLDER, pool.socket]
        root = Path(__file__).parents[2]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=root, **pipes) as holder:
            assert holder.stdout.readline() == b"holding\n"
            assert client.call(PROMPT.pin()) == Missing()
            assert pool.stats().reserved_slots == pool.stats().pinned_slots == 7
            holder.kill()
            wait_until(lambda: pool.stats().reserved_slots == 0)
        stats = client.call(Stats()).stats
        assert (stats.clients, stats.pinned_slots, stats.entries) == (1, 0, 5)
        assert not PROMPT.load(client)
        readings.add((stats.used_bytes, len(os.listdir(f"/proc/{pool.pid}/fd"))))
    assert len(readings) == 1
    PROMPT.store(client)
    assert PROMPT.load(client)


def test_a_dead_writers_slots_never_reach_a_tier():
    with closing(TieredPool(tier := DictTier())) as pool:
        dying, other_rank = pool.talker(HYBRID), pool.talker(HYBRID)
        assert dying.call(PROMPT.reserve([0, 1])).chunks
        other_rank.call(Commit(other_rank.call(PROMPT.reserve([0, 2])).lease))
        dying.close()
        finished = Prompt.numbered(2)
        other_rank.call(Commit(other_rank.call(finished.reserve()).lease))
        pool.drain()
    records = [id for id in tier.stored if not id.label.startswith(MARKER_PREFIX)]
    assert {id.key for id in records} == {*finished.chain[1:], finished.point.key}


def test_a_pool_whose_log_is_on_a_full_disk_carries_on():
    full = kvplug_after("import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 2)")
    with PoolProcess(command=full) as pool:
        PROMPT.store(client := pool.client(HYBRID))
        assert PROMPT.load(client)


def test_a_store_given_up_on_one_rank_is_absent_until_it_is_repeated(pool):
    first, second = pool.client(HYBRID), pool.client(HYBRID)
    PROMPT.store(first, [0, 1])
    second.call(Release(second.call(PROMPT.reserve([0, 2])).lease))
    assert not PROMPT.load(first)
    PROMPT.store(second, [0, 2])
    assert PROMPT.load(first)


def test_a_slow_reader_keeps_its_bytes_under_any_pressure():
    with PoolProcess(size="1MiB") as pool:
        reader, writer = pool.client(HYBRID), pool.client(DENSE)
        PROMPT.store(reader)
        granted = reader.call(PROMPT.pin())
        for number in range(20):
            Prompt.numbered(number, 100, DENSE).store(writer)
        assert pool.stats().counters.evicted_bytes > 10 << 20
        assert PROMPT.is_right(reader.memory.view, granted)


def test_the_prefix_that_fits_is_reused():
    with PoolProcess(size="1MiB") as pool:
        client, prompt = pool.client(DENSE), Prompt.numbered(1, 500, DENSE)
        prompt.store(client)
        assert prompt.found(client.call) == (64, False)
        assert Prompt.numbered(1, 64, DENSE).load(client)


def test_a_load_does_not_wait_for_open_stores(pool):
    reader, writer = pool.client(HYBRID), pool.client(HYBRID)
    PROMPT.store(reader)
    for number in range(2, 150):
        assert writer.call(Prompt.numbered(number, chunks=1).reserve()).chunks
    assert PROMPT.load(reader)


def test_a_frozen_pool_costs_one_deadline_and_its_entries_return(pool):
    PROMPT.store(pool.client(HYBRID))
    client = pool.client(HYBRID)
    lease = client.call(PROMPT.pin()).lease
    pool.freeze()
    with pytest.raises(PoolError):
        client.call(Match(PROMPT.chain), timeout_s=0.1)
    time.sleep(0.3)  # Past any back-off.
    with pytest.raises(PoolError):
        client.wait(client.send(Match(PROMPT.chain)), 0)

    pool.thaw()
    wait_until(lambda: answers(client))
    with pytest.raises(PoolError, match="no such lease"):
        client.call(Release(lease))
    assert PROMPT.load(client)
    wait_until(lambda: pool.stats().pinned_slots == 0)


def test_sending_to_a_frozen_pool_never_blocks_or_piles_up(pool):
    client = pool.client(HYBRID, pool_timeout=3600)
    pool.freeze()
    sent = [client.send(Match(PROMPT.chain * 20_000)) for _ in range(8)]
    assert client.wait(sent[0], 0) is None
    with pytest.raises(PoolError):
        client.wait(sent[-1], 0)
    pool.thaw()
    assert client.wait(sent[0], 60).resident_chunks == 0


def test_lookups_fail_fast_once_one_is_overdue(pool):
    client = pool.client(HYBRID, pool_timeout=0.1)
    pool.freeze()
    overdue = client.send(Match(PROMPT.chain))
    assert client.wait(overdue, 0.15) is None
    client.cancel(overdue)
    with pytest.raises(PoolError):
        client.wait(client.send(Match(PROMPT.chain)), 0)
    pool.thaw()
    wait_until(lambda: answers(client))


@pytest.mark.parametrize("answered", [False, True])
def test_a_cancelled_reservation_is_given_back(pool, answered):
    client = pool.client(HYBRID)
    pending = client.send(PROMPT.reserve())
    if answered:
        assert client.wait(pending, 60).chunks
    client.cancel(pending)
    wait_until(lambda: client.call(Stats()).stats.used_bytes == 0)


def test_a_lease_and_memory_of_a_dead_pool_mean_nothing_to_the_next(pool):
    client = pool.client(HYBRID)
    granted, old_memory = client.call(PROMPT.reserve()), client.memory
    pool.restart()
    assert client.call(Reserve(PROMPT.chain, 0, [], [0])).chunks
    with pytest.raises(PoolError, match="no such lease"):
        client.call(Commit(granted.lease))
    assert client.memory is not old_memory
    assert PROMPT.found(client.call) == (0, False)


def test_an_idle_client_lets_go_of_a_dead_pools_memory(pool):
    client = pool.client(HYBRID)
    PROMPT.store(client)
    inode = str(os.fstat(client.memory.fd).st_ino)
    assert inode in pool_mappings()
    pool.kill()
    wait_until(lambda: inode not in pool_mappings())


def test_a_killed_pool_is_started_again_by_its_client():
    with PoolProcess(start=False) as pool:
        client = pool.client(HYBRID, autostart=True, pool_size="4MiB")
        os.kill(first_pid := pool.stats().pid, signal.SIGKILL)
        wait_until(lambda: answers(client))
        assert pool.stats().pid != first_pid
        PROMPT.store(client)
        assert PROMPT.load(client)


def test_no_client_can_shrink_the_memory(pool):
    with pytest.raises(PermissionError):
        os.ftruncate(pool.client(HYBRID).memory.fd, 0)
