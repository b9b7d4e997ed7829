"""Real pools that share what they hold: as peers, or through a real Mooncake master."""

import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.conversations import drained
from tests.support.pools import KVPLUG, PoolProcess, free_port, kvplug_after, wait_until

SECRET = {"KVPLUG_PEER_SECRET": "dummy-secret-of-the-tests"}
ETCD = Path(__file__).parents[2] / ".venv-etcd/bin/etcd"
SHORT_LEASES = kvplug_after("import vllm_kvplug.rpc.protocol as p; p.HAND_OVER_LEASE_S = 0.5")
_CLONE_NEWNET = 0x40000000


@contextmanager
def peer_pools(size="64MiB", command=KVPLUG, source_flags=()):
    """`(source, reader)`: the second pool reads from the first through tcp://."""
    address = f"tcp://127.0.0.1:{free_port()}"
    with (
        PoolProcess(
            "--listen", address, *source_flags, size=size, env=SECRET, command=command
        ) as source,
        PoolProcess("--storage", address, size=size, env=SECRET, command=command) as reader,
    ):
        yield source, reader


@contextmanager
def mooncake_pools(size="64MiB", segment_size="256MiB"):
    """`(first, second)` on one master. The first lends the store's memory, and each writes behind.

    Only their Unix sockets reach out of their namespace. Do not `restart` them.
    """
    with ExitStack() as stack:
        with loopback_namespace():
            url = stack.enter_context(mooncake_master())
            pools = tuple(
                stack.enter_context(
                    PoolProcess("--storage", f"{url}?segment_size={lent}", size=size)
                )
                for lent in (segment_size, 0)
            )
        yield pools


def wait_for_writes(pool):
    """Until its tiers have been given all that was committed to it."""
    wait_until(lambda: drained(pool.stats()))


def wait_for_no_lease(pool):
    """Until it holds nothing for anyone. That must be well before a hand-over's lease expires."""

    def holds_nothing():
        stats = pool.stats()
        return not (stats.hand_over_leases or stats.pinned_slots or stats.reserved_slots)

    wait_until(holds_nothing, timeout_s=15)


@contextmanager
def loopback_namespace():
    """Move this thread, and so what it starts, into a network that has only loopback.

    Mooncake's clients listen on every interface, and ask nobody who they are.
    """
    if not shutil.which("ip"):
        pytest.skip("needs ip: apt-get install iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("needs a network namespace: run as root, or under `unshare -rn`")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def master_command(port):
    if not (package := find_spec("mooncake")):
        pytest.skip("needs Mooncake: run scripts/setup-network.sh")
    assert {name for _, name in socket.if_nameindex()} <= {"lo", "roce0"}, "not isolated"
    return [
        Path(package.origin).with_name("mooncake_master"),
        *("--rpc_address=127.0.0.1", f"--rpc_port={port}", "--rpc_thread_num=2"),
        *("--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"),
        "--enable_metric_reporting=false",
    ]


@contextmanager
def mooncake_master(port=None, *flags):
    """Its URL. For use in `loopback_namespace`, or in the Soft-RoCE guest."""
    port = port or free_port()

    def listens():
        assert master.poll() is None, log.seek(0) or log.read()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*master_command(port), *flags], stdout=log, stderr=log) as master,
    ):
        try:
            wait_until(listens)
            yield f"mooncake://127.0.0.1:{port}"
        finally:
            master.kill()


@contextmanager
def etcd_server(folder):
    """Its address. For use in `loopback_namespace`."""
    if not ETCD.exists():
        pytest.skip("needs etcd: run scripts/setup-network.sh")
    address, peers = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = [ETCD, "--data-dir", folder, "--listen-peer-urls", f"http://{peers}"]
    command += [f"--{kind}-client-urls=http://{address}" for kind in ("listen", "advertise")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as etcd:
        try:
            yield address
        finally:
            etcd.kill()
