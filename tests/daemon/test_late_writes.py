"""A killed worker's socket closes before its GPU stops, so writes can outlast a connection."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.pools import KVPLUG, PoolProcess, kvplug_after, wait_until
from tests.support.prompts import DENSE, HYBRID, Prompt
from tests.support.switchboard import Switchboard
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import Commit

pytestmark = pytest.mark.slow

PROMPT = Prompt.numbered(1)
IN_A_CONTAINER = ("unshare", "--map-current-user", "--pid", "--kill-child")
# Pins and reserves, forks a child that outlives it, loses its socket, and writes when told to.
WORKER = """
import os, select, socket, sys
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.client.pool import PoolClient

client = PoolClient(Settings(sys.argv[1], pool_timeout=60), HYBRID, map_memory=True)
Prompt.numbered(2).store(client)
client.call(Prompt.numbered(2).pin())
granted, view = client.call(Prompt.numbered(1).reserve()), client.memory.view
if not os.fork():
    (hang_up := select.poll()).register(0, select.POLLHUP)
    hang_up.poll()
    os._exit(0)
client._connection._socket.shutdown(socket.SHUT_RDWR)
print("cut off", flush=True)
input()
Prompt.numbered(1).write(view, granted)
print("written", flush=True)
input()
"""
NO_PIDFDS = "import vllm_kvplug.shm.linux as linux; linux._SYS_PIDFD_OPEN = -1"


@contextmanager
def cut_off_worker(pool, prelude=""):
    command = [sys.executable, "-c", prelude + WORKER, pool.socket]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as worker:
        try:
            assert worker.stdout.readline() == b"cut off\n"
            wait_until(lambda: pool.stats().clients == 0)
            yield worker
        finally:
            worker.kill()


@pytest.mark.parametrize("place", [(), IN_A_CONTAINER], ids=["one host", "pool in a container"])
def test_slots_are_reused_only_once_their_writers_process_is_gone(place):
    if place and subprocess.run([*place, "true"]).returncode:
        pytest.skip("needs PID namespaces")
    pool = PoolProcess(size="1MiB", command=(*place, *KVPLUG))
    with pool, cut_off_worker(pool) as worker:
        client, filler = pool.client(DENSE), Prompt.numbered(3, 100, DENSE)
        filler.store(client)
        worker.stdin.write(b"\n")
        assert worker.stdout.readline() == b"written\n"
        chunks, _ = filler.found(client.call)
        assert Prompt.numbered(3, chunks, DENSE).load(client)
        assert (pool.stats().reserved_slots, pool.stats().pinned_slots) == (7, 0)

        worker.kill()  # It stays a zombie, and its child lives on.
        wait_until(lambda: pool.stats().reserved_slots == 0, timeout_s=30)
        filler.store(client)
        assert filler.found(client.call) == (64, False)
        assert not PROMPT.load(pool.client(HYBRID))


def test_without_pidfds_a_timer_frees_a_lost_writers_slots():
    soon = kvplug_after("import vllm_kvplug.rpc.lifeline as lifeline; lifeline.UNWATCHED_S = 0.1")
    with PoolProcess(command=soon) as pool, cut_off_worker(pool, NO_PIDFDS):
        wait_until(lambda: pool.stats().reserved_slots == 0, timeout_s=30)


def test_a_live_client_that_closes_leaves_nothing_held_or_open(pool):
    def open_files():
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in (pool.pid, "self")]

    pool.client(HYBRID)  # Keeps the memory mapped.
    before = open_files()
    for _ in range(3):
        client = pool.client(HYBRID)
        assert client.call(PROMPT.reserve()).chunks
        client.close()
        wait_until(lambda: pool.stats().reserved_slots == 0, timeout_s=30)
    wait_until(lambda: all(now <= then for now, then in zip(open_files(), before, strict=True)))


def test_a_live_client_that_gives_up_on_a_full_socket_leaves_nothing_held(pool):
    client = pool.client(HYBRID)
    assert client.call(PROMPT.reserve()).chunks
    pool.freeze()
    with pytest.raises(PoolError):
        client.call(Match(PROMPT.chain * 20_000), timeout_s=0.1)
    pool.thaw()
    wait_until(lambda: pool.stats().reserved_slots == 0, timeout_s=30)


def test_a_live_client_whose_connection_is_cut_keeps_its_slots_until_it_notices(pool):
    def cut():
        raise ConnectionResetError

    with Switchboard() as board:
        board.pool = pool
        client = PoolClient(pool.settings_with(socket=board.socket), HYBRID, map_memory=True)
        lease = client.call(PROMPT.reserve()).lease
        board.trip(Match, cut)
        client.send(Match(PROMPT.chain))
        wait_until(lambda: pool.stats().clients == 0)
        assert pool.stats().reserved_slots == 7
        with pytest.raises(PoolError):
            client.call(Commit(lease))
        wait_until(lambda: pool.stats().reserved_slots == 0, timeout_s=30)
        client.close()
