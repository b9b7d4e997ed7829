"""Real verbs, on the Soft-RoCE device of scripts/softroce.sh: run `make test-rdma`."""

import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.network.conversation import assert_hands_over, assert_resumes, store
from tests.network.doubles import Cable
from tests.network.processes import children, cores_used, state, wait_until_no_thread_spins
from tests.support.clusters import mooncake_master
from tests.support.pools import PoolProcess, free_port, wait_until
from tests.support.records import record_id
from vllm_kvplug.errors import TierError
from vllm_kvplug.storage.peer.listener import Listener
from vllm_kvplug.storage.peer.tier import PeerTier
from vllm_kvplug.storage.tier import Record

HOST = os.environ.get("SOFTROCE_ADDR")
WAIT_S = 120

pytestmark = [pytest.mark.rdma, pytest.mark.skipif(not HOST, reason="run `make test-rdma`")]


@contextlib.contextmanager
def carried_by_verbs(size_bytes):
    counter = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")
    before = int(counter.read_text())
    yield
    time.sleep(0.05)  # The kernel caches its counters for 10 ms.
    assert int(counter.read_text()) - before >= size_bytes / 4096


@contextlib.contextmanager
def pools(*flags_of_each):
    """Started side by side, since Python starts slowly under emulation."""
    with contextlib.ExitStack() as stack:
        made = [PoolProcess(*flags, size="8MiB", start=False) for flags in flags_of_each]
        with ThreadPoolExecutor() as threads:
            list(threads.map(PoolProcess.start, map(stack.enter_context, made)))
        yield made


def endpoints():
    """On this device. Each of DLSlime's has three queue pairs."""
    listed = subprocess.check_output(["rdma", "resource", "show", "qp"], text=True)
    return listed.count("type RC") / 3


def test_pools_share_through_dlslime_and_then_use_no_core():
    address = f"{HOST}:{free_port()}"
    with pools(["--listen", address], ["--storage", f"rdma://{address}"]) as (source, reader):
        store(source)
        with carried_by_verbs(1_000_000):
            assert_resumes(reader, "rdma")
        with carried_by_verbs(200_000):
            assert_hands_over(source, reader)
        # Not by CPU time: emulation magnifies DLSlime's brief poll, ten times a second.
        wait_until_no_thread_spins(source, reader)


def test_pools_share_through_mooncake_and_then_use_no_core():
    with mooncake_master() as master:
        url = f"{master}?protocol=rdma&host={HOST}&segment_size="
        with pools(["--storage", f"{url}16MiB"], ["--storage", f"{url}0"]) as (first, second):
            store(first)
            with carried_by_verbs(1_000_000):
                assert_resumes(second, "mooncake")
            with carried_by_verbs(200_000):
                assert_hands_over(first, second)
            wait_until(lambda: cores_used(first, second) < 0.25)


def test_a_read_that_fails_half_way_is_an_error_and_never_lands_later(source, shelf, connect):
    record = source.add("a", 1_000_000, pieces=3)
    place = shelf.blank(record, pieces=2)
    # The same megabyte 3,000 times over takes far longer than its deadline.
    endless = Record(record_id("endless"), record.extents * 3000)
    source.records[endless.id] = endless

    def read_back():
        assert tier.get([again := shelf.blank(record, pieces=2)], WAIT_S) == [True]
        assert shelf.read(again) == source.shelf.read(record)

    def kill_their_driver(data, upstream):
        if b"Located" in data:
            os.kill(theirs, signal.SIGKILL)
            wait_until(lambda: endpoints() == 1)

    listener = Listener("rdma://127.0.0.1:0?device=rxe0&port=1&link=roce", source)
    with contextlib.closing(listener), Cable(listener.address.port) as cable:
        tier = connect(f"rdma://{cable.address}")
        theirs, _ = children(os.getpid())
        read_back()

        with pytest.raises(TierError, match="timed out"):
            tier.get([Record(endless.id, place.extents * 3000)], 4)
        assert any(shelf.read(place)), "the transfer had not begun"
        shelf.write(place, bytes(place.size_bytes))
        read_back()
        assert not any(shelf.read(place))

        wait_until(lambda: endpoints() == 2)
        cable.tap = kill_their_driver
        with pytest.raises(TierError):
            tier.get([place], 8)
        wait_until(lambda: state(theirs) == "Z")
        assert not any(shelf.read(place))
        cable.tap = lambda *_: True
        read_back()
        wait_until(lambda: not source.pins)


def test_an_idle_endpoint_is_closed_at_both_ends_and_made_again(source, shelf):
    record = source.add("a", 10_000)
    listener = Listener("rdma://127.0.0.1:0", source)
    with contextlib.closing(listener), Cable(listener.address.port) as cable:
        tier = PeerTier(f"rdma://{cable.address}", shelf.memory, idle_s=0.1)
        drivers, in_use = children(os.getpid()), []

        def count(data, upstream):
            if b"EndRead" in data:
                in_use.append(endpoints())

        cable.tap = count
        with contextlib.closing(tier):
            for _ in range(2):
                assert tier.get([place := shelf.blank(record)], WAIT_S) == [True]
                assert shelf.read(place) == source.shelf.read(record)
                wait_until(lambda: not endpoints(), timeout_s=30)
            assert in_use == [2, 2]
            assert len(drivers) == 2
            assert "Z" not in map(state, drivers)
