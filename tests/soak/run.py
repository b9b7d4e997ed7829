"""Mixed load under random kills: `python -m tests.soak.run`, or `make soak`.

A process that is killed hides its leaks, so there are two pools and two kinds of client. The
steady pool and the first client are at most frozen, and are watched for growth. The other pool is
restarted, resized and killed, and its clients race to start it again. The steady pool has a disk
tier if LMCache is installed, and is the other pool's peer.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from unittest import mock

from tests.soak.clears import Clears
from tests.soak.growth import grown, trends, usage
from tests.soak.load import Tally, run_client
from tests.soak.starter import starter
from tests.support.commands import free_address
from tests.support.pools import KVPLUG, PoolProcess
from vllm_kvplug.client.admin import read_stats
from vllm_kvplug.errors import PoolError
from vllm_kvplug.rpc.endpoint import log_path

CLIENTS = 4
POOL_SIZE = "12MiB"
RESIZES = ("2MiB", "5MiB", "12MiB", "24MiB")
MISHAPS = (None, None, None, "client", "client", "pool")
DEADLINE_S = 1.0
HANG_S = 60.0
_fork = multiprocessing.get_context("fork")


class Failure(Exception):
    pass


class Soak:
    def __init__(self, steady, unlucky, seed, **unlucky_settings):
        self.steady, self.unlucky, self.rng = steady, unlucky, random.Random(seed)
        self.started_at = time.monotonic()
        self.settings = [
            steady.settings_with(pool_timeout=DEADLINE_S),
            unlucky.settings_with(
                pool_timeout=DEADLINE_S, autostart=True, pool_size=POOL_SIZE, **unlucky_settings
            ),
        ]
        self.clears = Clears([steady.socket, unlucky.socket])
        self.tallies = [_fork.RawValue(Tally) for _ in range(CLIENTS)]
        self.clients = [self._start_client(tally) for tally in self.tallies]
        self.counts = Counter()
        self.samples = {"pool": [], "client": []}

    def run(self, seconds, kills):
        pool_kills = kills // 3
        events = [self.clear] * (kills // 3)
        events += [self.kill_pool] * pool_kills + [self.kill_client] * (kills - pool_kills)
        events += [self.freeze] * (kills // 6)
        events += [self.restart] * (kills // 6)
        self.rng.shuffle(events)
        times = sorted(self.rng.uniform(0, seconds) for _ in events)
        for at, event in [*zip(times, events, strict=True), (seconds, self._await_hits)]:
            self._wait(lambda at=at: time.monotonic() > self.started_at + at, limit_s=seconds + 1)
            event()
        self._await_hits()
        self.end_clients()
        self._wait(self._nothing_is_held, "slots are held with no client left")
        log = self.steady.log + log_path(self.unlucky.socket).read_text()
        if "Traceback" in log:
            raise Failure(f"a pool logged an exception:\n{log[log.index('Traceback') :][:2000]}")

    def clear(self):
        self._await_hits()
        self.counts["cleared_entries"] += self.clears.clear(self.rng)
        self.counts["clears"] += 1

    def kill_pool(self):
        self._await_hits()
        os.kill(self._unlucky_pid(), signal.SIGKILL)
        self.counts["pool_kills"] += 1

    def kill_client(self, counted_as="client_kills"):
        number = self.rng.randrange(1, CLIENTS)
        self.clients[number].kill()
        self.clients[number].join()
        self.counts[counted_as] += 1
        self.counts["client_kills_with_slots_held"] += self.tallies[number].holds_slots
        self.tallies[number].holds_slots = False
        self.clients[number] = self._start_client(self.tallies[number])

    def freeze(self):
        """A pool or a client, for less or more than the deadline."""
        pid = self.rng.choice([self.steady.pid, self._unlucky_pid(), self.clients[-1].pid])
        os.kill(pid, signal.SIGSTOP)
        try:
            time.sleep(self.rng.uniform(0, 2.5 * DEADLINE_S))
        finally:
            os.kill(pid, signal.SIGCONT)
        self.counts["freezes"] += 1

    def restart(self):
        """Often with a resize, and sometimes with a client or the old pool killed in the middle."""
        self._await_hits()
        old_pid, size = self._unlucky_pid(), self.rng.choice([None, *RESIZES])
        command = [*KVPLUG, "restart", "--json", "--socket", self.unlucky.socket]
        command += ["--pool-size", size] if size else []
        log, mishap = log_path(self.unlucky.socket), self.rng.choice(MISHAPS)
        restarts = log.read_text().count("restarting")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            self._wait(lambda: log.read_text().count("restarting") > restarts, "no restart began")
            time.sleep(self.rng.uniform(0, 0.6))
            if mishap == "client":
                self.kill_client("client_kills_in_restarts")
            elif mishap == "pool":
                with contextlib.suppress(ProcessLookupError):
                    os.kill(old_pid, signal.SIGKILL)
            self._wait(lambda: process.poll() is not None, "a restart hangs")
            printed, said = process.communicate()
        if process.returncode and mishap != "pool":
            raise Failure(f"a restart failed: {said.decode()}")
        if not process.returncode:
            self.counts["restarts"] += 1
            self.counts["resizes"] += bool(size)
            self.counts["entries_kept_by_restarts"] += json.loads(printed)["entries"]

    def end_clients(self):
        while self.clients:
            self.clients[-1].kill()
            self.clients.pop().join()

    def report(self):
        summed = ("stores", "hits", "tier_hits", "misses", "faults", "checked_bytes")
        summed += ("wrong_loads", "cleared_loads")
        return {
            "seconds": round(time.monotonic() - self.started_at),
            **dict(sorted(self.counts.items())),
            **{name: sum(getattr(tally, name) for tally in self.tallies) for name in summed},
            # Only the first client is never frozen itself.
            "longest_call_seconds": round(self.tallies[0].longest_call_s, 2),
            **{name: trends(samples) for name, samples in self.samples.items()},
        }

    def _start_client(self, tally):
        tally.alive_at = time.monotonic()
        arguments = self.settings, tally, self.rng.random(), self.started_at, self.clears
        client = _fork.Process(target=run_client, args=arguments)
        client.start()
        return client

    def _await_hits(self):
        """The client that outlived the last pool has hits on the next."""
        before = self.tallies[0].hits_on_last_pool
        # One hit may have been under way when the pool died.
        self._wait(lambda: self.tallies[0].hits_on_last_pool > before + 1, "hits did not come back")

    def _unlucky_pid(self):
        def pid():
            with contextlib.suppress(PoolError):
                return read_stats(self.unlucky.socket).pid

        return self._wait(pid, "no pool was started")

    def _nothing_is_held(self):
        every = self.steady.stats(), self.unlucky.stats()
        return not any(s.clients or s.reserved_slots or s.pinned_slots for s in every)

    def _wait(self, condition, otherwise="", limit_s=HANG_S):
        deadline = time.monotonic() + limit_s
        while True:
            self._inspect()
            if value := condition():
                return value
            if time.monotonic() > deadline:
                raise Failure(otherwise)
            time.sleep(0.1)

    def _inspect(self):
        if any(tally.wrong_loads for tally in self.tallies):
            raise Failure("a load had wrong bytes")
        if any(tally.cleared_loads for tally in self.tallies):
            raise Failure("a load had cleared bytes")
        for client, tally in zip(self.clients, self.tallies, strict=False):
            if not client.is_alive():
                raise Failure("a client crashed")
            if time.monotonic() - tally.alive_at > HANG_S:
                raise Failure("a client hangs")
        if self.clients:
            self.samples["pool"].append(usage(self.steady.pid))
            self.samples["client"].append(usage(self.clients[0].pid))


def soak(seconds, kills, seed, command=KVPLUG, disk=True):
    """The counts, with `failures` empty if all was well."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, KVPLUG_PEER_SECRET=os.urandom(16).hex()))
        peer_url = f"tcp://{free_address()}"
        flags = ["--listen", peer_url]
        if disk := disk and find_spec("lmcache") is not None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvplug-soak-"))
            flags += ["--storage", f"lmcache+fs://{folder}?size=64MiB"]
        steady = stack.enter_context(PoolProcess(*flags, size=POOL_SIZE, command=command))
        unlucky = stack.enter_context(PoolProcess(start=False))
        pool_command = stack.enter_context(starter(unlucky))
        run = Soak(steady, unlucky, seed, storage=peer_url, pool_command=pool_command)
        stack.callback(run.end_clients)
        failures = []
        try:
            run.run(seconds, kills)
        except Failure as failure:
            failures.append(str(failure))
        report = {"seed": seed, "disk_tier": disk} | run.report()
    failures += [f"the {who}'s {name} grew" for who in run.samples for name in grown(report[who])]
    return report | {"failures": failures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Mixed load on real pools, under random kills.")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"{options.kills} kills in {options.minutes:g} minutes, seed {options.seed}", flush=True)
    result = soak(60 * options.minutes, options.kills, options.seed)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["failures"]))
