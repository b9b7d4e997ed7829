"""What the contract leaves out: faults of the store's members, and of our own drivers."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from tests.network.conversation import assert_resumes, store
from tests.network.processes import children, state
from tests.support.clusters import etcd_server, loopback_namespace, master_command, mooncake_master
from tests.support.pools import PoolProcess, free_port, wait_until
from tests.support.restarts import restart
from vllm_kvplug.errors import TierError

WAIT_S = 30

pytestmark = pytest.mark.slow


@pytest.fixture
def url():
    with loopback_namespace(), mooncake_master() as url:
        yield url


def read_back(tier, shelf, record):
    with contextlib.suppress(TierError):
        place = shelf.blank(record)
        return tier.get([place], WAIT_S) == [True] and shelf.read(place) == shelf.read(record)


def test_a_read_from_a_frozen_member_never_lands_later(url, shelf, connect):
    tier = connect(f"{url}?segment_size=32MiB")
    *_, lender = children(os.getpid())
    record = shelf.sealed("a", 1_000_000)
    assert tier.put([record], WAIT_S) == [True]
    assert read_back(tier, shelf, record)

    os.kill(lender, signal.SIGSTOP)
    wait_until(lambda: state(lender) == "T")
    with pytest.raises(TierError):
        tier.get([place := shelf.blank(record)], 0.5)
    os.kill(lender, signal.SIGCONT)

    wait_until(lambda: read_back(tier, shelf, record))  # So our kill lost nothing that we lend.
    time.sleep(0.2)
    assert not any(shelf.read(place))


def test_a_restart_adds_the_store_and_a_later_one_shrinks_the_memory_that_its_driver_maps(url):
    lender = PoolProcess("--storage", f"{url}?segment_size=32MiB")
    with lender, PoolProcess(size="8MiB") as pool:
        store(lender)
        restart(pool, storage=f"{url}?segment_size=0")
        restart(pool, pool_size="4MiB")
        assert_resumes(pool, "mooncake")
        wait_until(lambda: pool.client(None).memory.backed_bytes == 4 << 20)


def test_a_killed_member_costs_its_records_and_is_replaced(url, shelf, connect):
    tier = connect(f"{url}?segment_size=32MiB")
    *_, lender = children(os.getpid())
    lost = shelf.sealed("lost", 100_000)
    assert tier.put([lost], WAIT_S) == [True]
    os.kill(lender, signal.SIGKILL)
    wait_until(lambda: state(lender) == "Z")
    with contextlib.suppress(TierError):
        assert tier.get([shelf.blank(lost)], 1) == [False]

    def round_trip():
        record = shelf.sealed(time.time_ns(), 1000)
        with contextlib.suppress(TierError):
            return tier.put([record], 1) == [True] and read_back(tier, shelf, record)

    wait_until(round_trip)


def test_a_store_with_no_memory_refuses_writes_and_is_no_error(url, shelf, connect):
    assert connect(f"{url}?segment_size=0").put([shelf.sealed("a", 10)], WAIT_S) == [False]


def test_a_host_that_only_lends_joins_a_master_that_starts_later(shelf, connect):
    with loopback_namespace():
        port, record = free_port(), shelf.sealed("a", 100_000)
        url = f"mooncake://127.0.0.1:{port}?segment_size="
        with PoolProcess("--storage", f"{url}16MiB", size="1MiB") as lender:
            wait_until(lambda: "lends no memory" in lender.log)
            with mooncake_master(port):
                tier = connect(f"{url}0")
                wait_until(lambda: tier.put([record], WAIT_S) == [True])
                assert read_back(tier, shelf, record)


def test_a_record_with_two_replicas_outlives_a_member(url, shelf, connect):
    leaving = connect(f"{url}?segment_size=16MiB")
    alone = shelf.sealed("alone", 10_000)
    assert leaving.put([alone], WAIT_S) == [True]
    staying = connect(f"{url}?segment_size=16MiB&replicas=2")
    doubled = [shelf.sealed(n, 10_000) for n in range(16)]
    assert all(staying.put(doubled, WAIT_S))
    leaving.close()
    wait_until(lambda: staying.exists([alone.id], WAIT_S) == [False])
    assert all(read_back(staying, shelf, record) for record in doubled)


def test_a_full_store_gives_up_old_records_for_new_ones(url, shelf, connect):
    tier = connect(f"{url}?segment_size=16MiB")
    records = [shelf.sealed(n, 2_000_000) for n in range(12)]
    for record in records:
        wait_until(lambda record=record: tier.put([record], WAIT_S) == [True])
    places = [shelf.blank(record) for record in records]
    found = tier.get(places, WAIT_S)
    assert 0 < sum(found) < len(records)
    for record, place, there in zip(records, places, found, strict=True):
        assert (shelf.read(place) == shelf.read(record)) == there


def test_a_killed_pool_leaves_no_driver(url):
    with PoolProcess("--storage", f"{url}?segment_size=16MiB") as pool:
        drivers = children(pool.pid)
        assert len(drivers) == 2
        pool.kill()
        wait_until(lambda: set(map(state, drivers)) == {"Z"})


def test_a_put_that_was_cut_short_is_stored_by_its_retry(url, shelf, connect):
    tier = connect(f"{url}?segment_size=32MiB")
    *_, lender = children(os.getpid())
    record = shelf.sealed("a", 1_000_000, pieces=3)
    os.kill(lender, signal.SIGSTOP)
    wait_until(lambda: state(lender) == "T")
    with pytest.raises(TierError):
        tier.put([record], 1)
    os.kill(lender, signal.SIGCONT)
    assert tier.put([record], WAIT_S) == [True]
    assert read_back(tier, shelf, record)


def test_a_standby_master_takes_over(shelf, connect, tmp_path):
    def round_trip():
        record = shelf.sealed(time.time_ns(), 1000)
        with contextlib.suppress(TierError):
            return tier.put([record], 1) == [True] and read_back(tier, shelf, record)

    with loopback_namespace(), etcd_server(tmp_path) as etcd:
        flags = ("--enable_ha=true", f"--etcd_endpoints={etcd}")
        standby = [*master_command(free_port()), *flags]
        with contextlib.ExitStack() as stack:
            with mooncake_master(None, *flags):
                tier = connect(f"mooncake://?etcd=127.0.0.1:1,{etcd}&segment_size=16MiB")
                wait_until(round_trip)
                stack.callback(stack.enter_context(subprocess.Popen(standby)).kill)
            assert not round_trip()
            wait_until(round_trip)
            tier.close()
