"""Starting a pool, finding the wrong one, and ending it."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.pools import KVPLUG, NEWER_KVPLUG, PoolProcess, kvplug_after, wait_until
from tests.support.prompts import HYBRID, Prompt
from vllm_kvplug.client.admin import stop_pool
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.rpc.protocol import Stats

pytestmark = pytest.mark.slow
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

NOBODY = 65534
PROMPT = Prompt.numbered(1)
ENGINE = """
import sys
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.rpc.protocol import Stats

client = PoolClient(Settings(sys.argv[1], pool_size=1 << 22, pool_timeout=60), None)
sys.stdin.readline()
client.connect()
print(client.call(Stats()).stats.pid)
"""


@pytest.fixture
def place():
    with PoolProcess(start=False) as place:
        yield place


def autostart(place, **settings):
    return place.client(HYBRID, **{"autostart": True, "pool_size": "4MiB"} | settings)


def test_racing_engines_get_one_pool_that_outlives_them(place):
    command = [sys.executable, "-c", ENGINE, place.socket]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    engines = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for engine in engines:
        engine.stdin.write(b"go\n")
    assert {int(engine.communicate()[0]) for engine in engines} == {place.stats().pid}


def test_a_started_pool_takes_nothing_from_the_engine(place, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    with open(place.folder / "engine.file", "w") as file:
        os.set_inheritable(file.fileno(), True)
        autostart(place)
    process = Path(f"/proc/{place.stats().pid}")
    assert f"PPid:\t{os.getpid()}\n" not in (process / "status").read_text()
    assert os.getsid(int(process.name)) != os.getsid(0)
    assert b"hunter2" not in (process / "environ").read_bytes()
    assert b"pool.sock" not in (process / "cmdline").read_bytes()
    assert "engine.file" not in {fd.resolve().name for fd in (process / "fd").iterdir()}
    for name in ("pool.sock", "pool.sock.log"):
        assert (place.folder / name).stat().st_mode & 0o777 == 0o600


def test_a_started_pool_exits_only_once_it_has_been_idle(place):
    impatient = place.folder / "kvplug"
    prelude = "import vllm_kvplug.daemon.detach as detach; detach.IDLE_EXIT_S = 2"
    impatient.write_text(f"#!{sys.executable}\n{kvplug_after(prelude)[2]}")
    impatient.chmod(0o700)
    client = autostart(place, pool_command=impatient)
    wait_until(lambda: place.stats().uptime_seconds > 2.5)
    client.close()
    wait_until(lambda: not place.socket.exists())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pool_size": "900TiB"}, "set pool_size to"),
        ({"pool_command": "/nowhere/kvplug"}, "cannot run"),
        ({"storage": "lmcache+fs:///kv?colour=red"}, "did not start"),
    ],
)
def test_what_stops_the_pool_from_starting_reaches_the_engine(place, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        autostart(place, **settings)
    assert not place.socket.exists()


def test_a_stale_socket_is_replaced_but_another_file_is_not(place):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(place.socket))
    PROMPT.store(autostart(place))
    assert stop_pool(place.socket)
    place.socket.write_text("precious")
    with pytest.raises(ConfigError, match="not a socket"):
        autostart(place)
    assert place.socket.read_text() == "precious"


def test_a_second_pool_leaves_the_first_alone(pool):
    second = subprocess.run([*KVPLUG, "serve", "--socket", pool.socket], capture_output=True)
    assert second.returncode == 2
    assert pool.stats().pid == pool.pid


def test_an_engine_may_start_before_its_pool(place):
    client = place.client(HYBRID)
    with pytest.raises(PoolError):
        client.call(Stats())
    place.start()
    wait_until(lambda: not client.send(Stats()).done())
    PROMPT.store(client)
    assert PROMPT.load(client)


def test_settings_that_a_running_pool_lacks_get_one_warning(pool, caplog):
    pool.client(HYBRID, pool_size="64MiB")
    assert not caplog.records
    for _ in range(2):
        pool.client(HYBRID, pool_size="1GiB", storage=[{"type": "x", "key": "hunter2"}])
    assert len(caplog.records) == 1
    assert "hunter2" not in caplog.text


def test_a_pool_of_another_version_is_refused_and_can_be_stopped():
    with PoolProcess(command=NEWER_KVPLUG) as pool:
        with pytest.raises(ConfigError, match="kvplug stop"):
            autostart(pool)
        assert stop_pool(pool.socket)
        assert not pool.socket.exists()


def test_a_frozen_pool_can_be_stopped(pool):
    pool.freeze()
    assert stop_pool(pool.socket, timeout_s=0.2)
    wait_until(lambda: not stop_pool(pool.socket))


def as_nobody(function):
    os.seteuid(NOBODY)
    try:
        return function()
    finally:
        os.seteuid(0)


@needs_root
def test_a_pool_turns_away_another_user_even_through_an_open_socket(pool):
    pool.folder.chmod(0o755)
    pool.socket.chmod(0o666)
    with socket.socket(socket.AF_UNIX) as stranger:
        as_nobody(lambda: stranger.connect(str(pool.socket)))
        assert b"another user" in stranger.makefile("rb").read()


@needs_root
def test_an_engine_refuses_another_users_socket_or_folder(place):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(place.socket))
        as_nobody(listener.listen)
        with pytest.raises(ConfigError, match="another user"):
            PoolClient(place.settings, HYBRID).connect()
    os.chown(place.folder, NOBODY, NOBODY)
    with pytest.raises(ConfigError, match="another user"):
        autostart(place)


def test_memory_is_faulted_in_ahead_and_then_the_pool_sleeps(pool):
    memory = pool.client(HYBRID).memory
    wait_until(lambda: os.fstat(memory.fd).st_blocks * 512 == memory.size_bytes)
    status = Path(f"/proc/{pool.pid}/status")
    wait_until(lambda: "Threads:\t1\n" in status.read_text() and "sleeping" in status.read_text())
    switches = re.findall(r"ctxt_switches:.*", status.read_text())
    time.sleep(1)
    assert re.findall(r"ctxt_switches:.*", status.read_text()) == switches != []


def test_a_pool_whose_memory_runs_short_keeps_to_what_it_got():
    prelude = (
        "import vllm_kvplug.daemon.backing as backing\n"
        "backing.available_bytes = iter([1 << 40, 0]).__next__"
    )
    with PoolProcess(size="1GiB", command=kvplug_after(prelude)) as pool:
        wait_until(lambda: pool.stats().size_bytes == 64 << 20)
        PROMPT.store(client := pool.client(HYBRID))
        assert PROMPT.load(client)
        assert os.fstat(client.memory.fd).st_blocks * 512 == 64 << 20
