"""Real verbs, on the Soft-RoCE device of scripts/softroce.sh: run `make test-rdma`."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from tests.network.conversation import assert_resumes, store
from tests.network.doubles import Cable
from tests.network.processes import children
from tests.support.clusters import free_port, mooncake_master
from tests.support.pools import PoolProcess, wait_until
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.storage.peer.listener import Listener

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


def cpu_seconds(pids):
    fields = (Path(f"/proc/{pid}/stat").read_text().split()[13:15] for pid in pids)
    return sum(int(ticks) for pair in fields for ticks in pair) / os.sysconf("SC_CLK_TCK")


def test_pools_share_through_dlslime_and_then_use_no_core():
    address = f"{HOST}:{free_port()}"
    with (
        PoolProcess("--listen", address, size="8MiB") as source,
        PoolProcess("--storage", f"rdma://{address}", size="8MiB") as reader,
    ):
        store(source)
        with carried_by_verbs(1_000_000):
            assert_resumes(reader, "rdma")
        pids = [source.pid, reader.pid, *children(source.pid), *children(reader.pid)]
        before = cpu_seconds(pids)
        time.sleep(2)
        print("IDLE", cpu_seconds(pids) - before)
        assert cpu_seconds(pids) - before < 1


def test_pools_share_through_mooncake():
    with mooncake_master() as master:
        url = f"{master}?protocol=rdma&host={HOST}&segment_size="
        with (
            PoolProcess("--storage", f"{url}16MiB", size="8MiB") as first,
            PoolProcess("--storage", f"{url}0", size="8MiB") as second,
        ):
            store(first)
            with carried_by_verbs(1_000_000):
                assert_resumes(second, "mooncake")


def test_mooncakes_silent_fallback_to_tcp_is_refused(monkeypatch, connect):
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with mooncake_master() as master, pytest.raises(ConfigError, match="did not register"):
        connect(f"{master}?protocol=rdma&host={HOST}&segment_size=0")


def test_a_read_that_fails_half_way_is_an_error_and_never_lands_later(source, shelf, connect):
    small, large = source.add("small", 200_000, pieces=3), source.add("large", 24 << 20)

    def read_back():
        assert tier.get([place := shelf.blank(small, pieces=2)], WAIT_S) == [True]
        assert shelf.read(place) == source.shelf.read(small)

    with (
        contextlib.closing(
            Listener("rdma://127.0.0.1:0?device=rxe0&port=1&link=roce", source)
        ) as listener,
        Cable(listener.address.port) as cable,
    ):
        tier = connect(f"rdma://{cable.address}")
        theirs, _ = children(os.getpid())
        read_back()

        # The deadline passes while the device is writing.
        place = shelf.blank(large)
        with pytest.raises(TierError):
            tier.get([place], 0.5)
        left = shelf.read(place)
        assert left[:6] == b"KVPLUG", "the transfer had not begun"
        assert not any(left[-100:]), "the transfer was over"
        read_back()
        assert shelf.read(place) == left

        # The peer's queue pair vanishes between the pin and the read.
        cable.tap = lambda data, _: (b"Pinned" in data and os.kill(theirs, signal.SIGKILL)) or None
        with pytest.raises(TierError):
            tier.get([place], WAIT_S)
        cable.tap = lambda *_: True
        read_back()
        wait_until(lambda: not source.pins)
