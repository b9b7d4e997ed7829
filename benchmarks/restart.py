"""`kvplug restart` on a real pool that is full and busy: `python -m benchmarks.restart`."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.pool import PROMPT_CHUNKS, numbered_prompt
from benchmarks.spread import Spread
from tests.support.pools import PoolProcess
from vllm_kvplug.client.admin import restart_pool
from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.rpc.protocol import Commit, Granted, Pin, Release, Reserve
from vllm_kvplug.shm.memory import PAGE_BYTES

OBJECTS = 1_000_000
ROUNDS = 3
ONE_PART = Scope("one part", 256, (Part("attention", 1024),), needs_point=True)
"""An object takes one page, so that a million fit in 4 GiB."""

REPORT = """\
| what | measured |
|---|---|
| the pause, at {objects:,} objects | {pause_ms:.0f} ms |
| the longest that a request waited during the restart | {longest_wait_ms:.0f} ms |
| the longest in the 5 s after it | {usual_wait_ms:.0f} ms |
| the whole restart | {seconds:.1f} s |
| loads of a recent prompt that missed | {failures} |

The pool is full, with one object per entry, which is the worst case. All the while a client stores
a prompt of 32 objects, which evicts another, and loads a recent one, about 100 times a second. The
pause is the time in which neither process answers. Before it, the old process copies its index
in batches between requests. There are {rounds} restarts, one after another."""


class _Client:
    def __init__(self, pool):
        self._client, self._random = pool.client(ONE_PART, pool_timeout=120), random.Random(0)
        self._stored = 0
        self._longest_s = 0.0
        self.failures = 0

    def store_next(self):
        chain, point = numbered_prompt(ONE_PART, self._stored)
        self._stored += 1
        self._call(Commit(self._call(Reserve(chain, 0, [point], [0])).lease))

    def longest_wait_s(self, until):
        self._longest_s = 0.0
        while not until():
            self.store_next()
            chain, point = numbered_prompt(ONE_PART, self._stored - self._random.randint(1, 50))
            if isinstance(granted := self._call(Pin(chain, 0, point.key, [0])), Granted):
                self._call(Release(granted.lease))
            else:
                self.failures += 1
            time.sleep(0.008)
        return self._longest_s

    def _call(self, request):
        started = time.perf_counter()
        reply = self._client.call(request)
        self._longest_s = max(self._longest_s, time.perf_counter() - started)
        return reply


def _one_round(pool, client):
    with ThreadPoolExecutor() as threads:
        started = time.monotonic()
        restart = threads.submit(restart_pool, pool.settings, {})
        longest_s = client.longest_wait_s(until=restart.done)
    seconds, ends_at = time.monotonic() - started, time.monotonic() + 5
    usual_s = client.longest_wait_s(until=lambda: time.monotonic() > ends_at)
    return 1000 * restart.result().pause_seconds, 1000 * longest_s, 1000 * usual_s, seconds


def measure(objects=OBJECTS):
    with PoolProcess(size=f"{objects * PAGE_BYTES}B") as pool:
        client = _Client(pool)
        for _ in range(objects // (PROMPT_CHUNKS + 1)):
            client.store_next()
        rounds = [_one_round(pool, client) for _ in range(ROUNDS)]
        entries = pool.stats().entries
    names = ("pause_ms", "longest_wait_ms", "usual_wait_ms", "seconds")
    spreads = dict(zip(names, map(Spread.of, zip(*rounds, strict=True)), strict=True))
    return spreads | {"objects": entries, "failures": client.failures, "rounds": ROUNDS}


# Target: a pause under 2 s.
def report():
    return REPORT.format(**measure())


if __name__ == "__main__":
    print(report())
