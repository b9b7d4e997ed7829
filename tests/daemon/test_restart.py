"""`kvplug restart` on real pools, with clients in the middle of their copies."""

import os
import signal
import socket
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.daemon.test_late_writes import IN_A_CONTAINER, cut_off_worker
from tests.support.commands import free_address, kvplug, scrape
from tests.support.pools import KVPLUG, NEWER_KVPLUG, PoolProcess, kvplug_after, wait_until
from tests.support.prompts import DENSE, HYBRID, Prompt
from tests.support.restarts import before, restart, restart_command
from vllm_kvplug.client.admin import stop_pool
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.prefix.queries import Fetch, Match
from vllm_kvplug.rpc.endpoint import answers, log_path
from vllm_kvplug.rpc.protocol import Clear, Commit, Done, EndHandOver, OpenHandOver, Release, Retain

pytestmark = pytest.mark.slow

PROMPTS = [Prompt.numbered(number) for number in range(10, 20)]
SECRET = {"KVPLUG_PEER_SECRET": "0123456789abcdef0123456789abcdef"}


def filled(pool, prompts=PROMPTS, **settings):
    client = pool.client(HYBRID, **settings)
    for prompt in prompts:
        prompt.store(client)
    return client


def turn_over(pool, first=1000):
    """Store more than the pool holds, so that every slot that is not protected is overwritten."""
    client = pool.client(DENSE)
    for number in range(2 * pool.stats().size_bytes // (32 << 14)):
        (prompt := Prompt.numbered(first + number, 32, DENSE)).store(client)
        client.call(Match(prompt.chain))


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_copies_that_are_under_way_end_in_the_successor_and_nothing_is_lost():
    with PoolProcess(size="8MiB") as pool:
        client, half, read = filled(pool), Prompt.numbered(1), PROMPTS[0]
        memory, was = client.memory, pool.stats()
        pin, reservation = client.call(read.pin()), client.call(half.reserve())
        report = restart_command(pool)
        now = pool.stats()
        assert (report["pid"], report["version"]) == (now.pid, version("vllm-kvplug"))
        assert now.pid != was.pid
        assert (report["entries"], report["size_bytes"]) == (was.entries + 5, 8 << 20)
        assert now.counters.stored_bytes == was.counters.stored_bytes
        assert all(prompt.load(client) for prompt in PROMPTS)
        assert not half.load(client)

        turn_over(pool)
        half.write(memory.view, reservation)
        assert read.is_right(memory.view, pin)
        assert client.call(Commit(reservation.lease)) == client.call(Release(pin.lease)) == Done()
        assert half.load(client)
        assert client.memory is memory, "a GPU would have to register the pool again"
        assert pool.stats().reserved_slots == pool.stats().pinned_slots == 0


def test_timed_pins_hand_overs_and_waiting_lookups_are_carried():
    with PoolProcess(size="4MiB") as pool:
        client, (pinned, handed, other) = filled(pool, PROMPTS[:3]), PROMPTS[:3]
        client.call(Retain(pinned.chain, [pinned.point.key], 600))
        client.call(OpenHandOver(handed.point.key))
        waiting = client.send(Fetch(PROMPTS[3].chain, PROMPTS[3].point, 60, is_expected=True))
        restart(pool)
        PROMPTS[3].store(pool.client(HYBRID))
        assert client.wait(waiting, 60).point_resident
        turn_over(pool)
        assert [each.load(client) for each in (pinned, handed, other)] == [True, True, False]
        client.call(EndHandOver(handed.point.key))
        assert pool.stats().hand_over_leases == 0


def test_a_clear_while_the_index_is_being_copied_holds_and_spares_a_reader():
    with PoolProcess(size="4MiB") as pool:
        client, copied, go = filled(pool), pool.folder / "copied", pool.folder / "go"
        pin = client.call(PROMPTS[0].pin())
        wait = f"open('{copied}', 'w')\n    while not os.path.exists('{go}'): time.sleep(0.01)"
        with ThreadPoolExecutor() as threads:
            restarting = threads.submit(restart, pool, before("end_round", wait))
            wait_until(copied.exists)
            assert client.call(Clear(None, None)).entries == 50
            PROMPTS[1].store(client)
            go.touch()
        assert restarting.result().entries == 5
        assert [prompt for prompt in PROMPTS if prompt.load(client)] == [PROMPTS[1]]
        turn_over(pool)
        assert PROMPTS[0].is_right(client.memory.view, pin)
        assert client.call(Release(pin.lease)) == Done()


def test_slots_that_a_cut_off_worker_may_still_write_stay_out_of_use():
    with PoolProcess(size="4MiB") as pool, cut_off_worker(pool) as worker:
        restart(pool)
        client = filled(pool, prompts := [Prompt.numbered(n) for n in range(10, 30)])
        worker.stdin.write(b"\n")
        assert worker.stdout.readline() == b"written\n"
        assert sum(prompt.load(client) for prompt in prompts) >= 5
        assert pool.stats().reserved_slots
        worker.kill()
        wait_until(lambda: pool.stats().reserved_slots == 0)


def test_a_pool_grows_and_shrinks_under_a_client_and_gives_memory_back():
    with PoolProcess(size="4MiB") as pool:
        client, idle = filled(pool), pool.client(HYBRID)
        first_mapping = weakref.ref(idle.memory)
        assert restart_command(pool, "--pool-size", "16MiB")["size_bytes"] == 16 << 20
        for prompt in (more := [Prompt.numbered(number) for number in range(20, 50)]):
            prompt.store(client)
        assert all(prompt.load(client) for prompt in PROMPTS + more)

        # A reader of the memory that is to go holds the shrink up, and its bytes stay.
        pin, view = client.call(more[-1].pin()), client.memory.view
        with ThreadPoolExecutor() as threads:
            shrinking = threads.submit(restart, pool, pool_size="4MiB")
            wait_until(lambda: pool.stats().size_bytes < 5 << 20)
            turn = Prompt.numbered(99)
            turn.store(client)
            assert more[-1].is_right(view, pin)
            assert not shrinking.done()
            client.call(Release(pin.lease))
        assert shrinking.result().size_bytes == 4 << 20
        assert sum(prompt.load(client) for prompt in [*PROMPTS, *more, turn]) == 10  # All that fit.
        wait_until(lambda: client.memory.backed_bytes == 4 << 20)
        # While a mapping lives, a GPU that pinned it keeps the pages that the pool gave back.
        wait_until(lambda: first_mapping() is None, 10)
        assert idle.memory is client.memory
        assert turn.load(idle)
        assert restart(pool).size_bytes == 4 << 20


def test_a_successor_that_fails_at_any_step_leaves_the_pool_serving(tmp_path):
    impatient = kvplug_after(
        "import vllm_kvplug.daemon.restart.predecessor as p; p.MAX_PAUSE_S = 1"
    )
    metrics = free_address()
    with (
        PoolProcess("--metrics", metrics, size="8MiB", command=impatient) as pool,
        socket.create_server(("127.0.0.1", 0)) as taken,
    ):
        client = filled(pool)
        reservation = client.call(Prompt.numbered(1).reserve())
        for failure, said, arguments in [
            (ConfigError, "does not fit", {"pool_size": "900TiB"}),
            (ConfigError, "cannot listen", {"metrics": f"127.0.0.1:{taken.getsockname()[1]}"}),
            (ConfigError, "cannot read", {"config": str(tmp_path / "absent.toml")}),
            (PoolError, "status 3", {"prelude": "raise SystemExit(3)"}),
            (PoolError, "status -9", {"prelude": before("apply", "os.kill(os.getpid(), 9)")}),
            (PoolError, "ZeroDivision", {"prelude": before("finish", "1 / 0")}),
            (PoolError, "does not answer", {"prelude": before("finish", "time.sleep(600)")}),
        ]:
            with pytest.raises(failure, match=f"the old pool goes on.*{said}"):
                restart(pool, **arguments)
            assert pool.stats().pid == pool.pid
            assert all(prompt.load(client) for prompt in PROMPTS)
            assert scrape(metrics)["kvplug_pool_size_bytes",] == 8 << 20
        wait_until(lambda: not Path(f"/proc/{pool.pid}/task/{pool.pid}/children").read_text())
        restart(pool)
        assert client.call(Commit(reservation.lease)) == Done()
        assert scrape(metrics)["kvplug_pool_size_bytes",] == 8 << 20


@pytest.mark.parametrize("wrapper", [(), IN_A_CONTAINER], ids=["service", "container"])
def test_the_process_that_a_supervisor_watches_lives_as_long_as_the_pool(wrapper):
    if wrapper and subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("PID namespaces are not allowed here")
    with PoolProcess(command=(*wrapper, *KVPLUG), size="8MiB") as pool:
        client = filled(pool)
        children = Path(f"/proc/{pool.pid}/task/{pool.pid}/children")
        watched = int(children.read_text()) if wrapper else pool.pid
        restart(pool)
        restart(pool)
        assert all(prompt.load(client) for prompt in PROMPTS)
        # It has one child left, and holds none of the memory.
        wait_until(
            lambda: len(Path(f"/proc/{watched}/task/{watched}/children").read_text().split()) == 1
        )
        assert "memfd:kvplug" not in Path(f"/proc/{watched}/maps").read_text()
        os.kill(watched, signal.SIGTERM)
        assert pool.wait() == 0
        assert not pool.socket.exists()
        assert "Traceback" not in pool.log


def test_a_second_restart_is_refused_and_a_stop_ends_both_processes(pool):
    pid_file = pool.folder / "successor.pid"
    stuck = before("apply", f"print(os.getpid(), file=open('{pid_file}', 'w')); time.sleep(600)")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(restart, pool, stuck)
        successor = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
        with pytest.raises(PoolError, match="another restart is under way"):
            restart(pool)
        assert stop_pool(pool.socket)
    assert isinstance(first.exception(), PoolError)
    assert pool.wait() == 0
    wait_until(lambda: not is_running(successor))
    assert "Traceback" not in pool.log


def test_a_successor_takes_over_even_if_the_old_process_is_gone_before_its_last_send_returns(pool):
    descheduled = (
        "import socket, time\n"
        "def send_fds(connected, frames, fds, real=socket.send_fds):\n"
        "    return real(connected, frames, fds), time.sleep(b'Ready' in bytes(frames[0]))\n"
        "socket.send_fds = lambda *arguments: send_fds(*arguments)[0]"
    )
    client = filled(pool)
    restart(pool, descheduled)
    assert all(prompt.load(client) for prompt in PROMPTS)


def test_a_supervisor_sees_the_crash_of_a_successor(pool):
    os.kill(restart(pool).pid, signal.SIGKILL)
    assert pool.wait() == 128 + signal.SIGKILL


def test_a_pool_that_an_engine_started_restarts_and_stops():
    with PoolProcess(start=False) as place:
        client = filled(place, autostart=True, pool_size="8MiB")
        old = place.stats().pid
        result = kvplug("restart", env={"KVPLUG_SOCKET": str(place.socket)})
        assert "8 MiB. It kept 50 entries" in result.stdout
        assert all(prompt.load(client) for prompt in PROMPTS)
        wait_until(lambda: not is_running(old))
        new = place.stats().pid
        assert log_path(place.socket).read_text().count("serving 8 MiB") == 2
        assert kvplug("stop", "--socket", place.socket).returncode == 0
        assert not is_running(new)
        assert not answers(place.socket)


def test_a_config_file_is_read_again_and_can_add_a_peer_and_a_port_for_peers(tmp_path):
    config, here, there = tmp_path / "kvplug.toml", free_address(), free_address()
    config.write_text("")
    with (
        PoolProcess("--config", config, size="4MiB") as pool,
        PoolProcess("--listen", f"tcp://{there}", "--storage", f"tcp://{here}", env=SECRET) as peer,
    ):
        # Full to its last page, which a pool with tiers keeps for itself.
        client, dense = pool.client(DENSE), [Prompt.numbered(n, 4, DENSE) for n in range(64)]
        for prompt in dense:
            prompt.store(client)
        assert pool.stats().used_bytes == 4 << 20
        filled(peer, PROMPTS[:1])
        config.write_text(f'storage = "tcp://{there}"\nlisten = "tcp://{here}"\npool_size = "8MiB"')
        assert restart_command(pool, env=SECRET)["size_bytes"] == 4 << 20, "its flag still holds"
        assert all(prompt.load(client) for prompt in dense[1:])
        assert restart_command(pool, "--config", config)["size_bytes"] == 8 << 20

        for reader, prompt in ((pool.client(HYBRID), PROMPTS[0]), (peer.client(DENSE), dense[-1])):
            reader.call(Fetch(prompt.chain, prompt.point, wait_s=30))
            assert prompt.load(reader)


def test_writes_that_a_tier_still_lacks_are_made_by_the_successor(tmp_path):
    pytest.importorskip("lmcache")
    stuck = kvplug_after(
        "import time, vllm_kvplug.storage.lmcache.disk as disk\n"
        "disk.DiskTier.put = lambda *_: time.sleep(600)"
    )
    with PoolProcess("--storage", f"lmcache+fs://{tmp_path}", command=stuck) as pool:
        client = filled(pool)
        restart(pool)
        wait_until(lambda: not next(iter(pool.stats().tiers.values()))["pending_writes"])
        wait_until(lambda: not pool.stats().pinned_slots)
        restart(pool, pool_size="1MiB")
        assert not PROMPTS[0].load(client)
        for prompt in PROMPTS:
            client.call(Fetch(prompt.chain, prompt.point, wait_s=30))
            assert prompt.load(client)


def test_what_cannot_be_restarted_says_so():
    with PoolProcess(command=NEWER_KVPLUG) as pool:
        with pytest.raises(PoolError, match=r"cannot hand its memory.*kvplug stop"):
            restart(pool)
        result = kvplug("restart", "--socket", pool.socket, "--pool-size", "lots")
        assert (result.returncode, "pool_size" in result.stderr) == (2, True)
    with pytest.raises(PoolError, match="no pool answers"):
        restart(pool)
