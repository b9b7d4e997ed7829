"""The pool's index and allocator, with no bytes moved: `python -m benchmarks.pool`."""

import multiprocessing
import random
import re
import time
from pathlib import Path

from benchmarks.spread import Spread
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.queries import Find, Match
from vllm_kvplug.rpc.protocol import Commit, Pin, Release, Reserve
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import slot_bytes

PROMPT_CHUNKS = 31
OBJECT_BYTES = 100_000
# One object per entry is the worst case for index memory per object.
ONE_PART = Scope("one part", 256, (Part("attention", OBJECT_BYTES),), needs_point=True)

REPORT = """\
| what | measured |
|---|---|
| time per operation, at 100,000 objects | {microseconds_at_100k:.0f} µs |
| time per operation, at 1,000,000 objects | {microseconds_at_1m:.0f} µs |
| ratio of the two times | {time_ratio:.2f} |
| index memory per object, at 100,000 | {index_bytes_at_100k:.0f} B |
| index memory per object, at 1,000,000 | {index_bytes_at_1m:.0f} B |
| pool bytes in use under churn | {share_in_use:.1%} |

An operation is one request on a prompt of 32 objects: a lookup, a pin, a release, a reservation
that evicts, or a commit. The two full pools alternate for 15 rounds, timed in CPU time, with no
socket and no bytes moved. Index memory is the growth of the process's resident memory, with one
object per entry, which is the worst case. The churn is 3,000 requests of Kimi-K3 (TP8, DCP8,
fp8) and a small hybrid in 32 GiB, sampled after each request from the first eviction on."""


def _store(session, chain, points):
    parts = list(range(len(session.scope.parts)))
    granted = session.handle(Reserve(chain, 0, points, parts))
    session.handle(Commit(granted.lease))


def numbered_prompt(scope, number):
    """The chain and the resume point of a prompt that shares only its root with any other."""
    first, object_bytes = number * (PROMPT_CHUNKS + 1), scope.parts[0].chunk_bytes
    keys = [(first + n + 1).to_bytes(32) for n in range(PROMPT_CHUNKS + 1)]
    point = Point(keys.pop(), PROMPT_CHUNKS * 256 + 9, PointKind.END, (object_bytes,))
    return [bytes(32), *keys], point


class _FullPool:
    """A pool of exactly `objects` objects, in prompts of 31 chunks and a resume point."""

    def __init__(self, objects):
        self.pool = Pool(objects * slot_bytes(OBJECT_BYTES))
        self._session = RequestHandler(self.pool, ONE_PART)
        self._random = random.Random(0)
        self._prompts = objects // (PROMPT_CHUNKS + 1)
        self._stored = 0
        # Twice over, so that the index has been through evictions.
        for _ in range(2 * self._prompts):
            self._store_next()

    def seconds_per_operation(self, rounds=300):
        """Over lookups, loads and evicting stores, in CPU time."""
        started = time.process_time()
        for _ in range(rounds):
            chain, point = numbered_prompt(
                ONE_PART, self._stored - self._random.randint(1, self._prompts // 2)
            )
            self._session.handle(Match(chain))
            self._session.handle(Find([point.key]))
            granted = self._session.handle(Pin(chain, 0, point.key, [0]))
            self._session.handle(Release(getattr(granted, "lease", 0)))
            self._store_next()
        return (time.process_time() - started) / (6 * rounds)

    def _store_next(self):
        chain, point = numbered_prompt(ONE_PART, self._stored)
        self._stored += 1
        _store(self._session, chain, [point])


def _resident_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _weighed(objects):
    """A full pool, and the memory that it took per object."""
    before_bytes = _resident_bytes()
    full = _FullPool(objects)
    return full, (_resident_bytes() - before_bytes) / full.pool.stats().entries


def scale():
    (small, small_bytes), (large, large_bytes) = _weighed(100_000), _weighed(1_000_000)
    turns = [(small.seconds_per_operation(), large.seconds_per_operation()) for _ in range(15)]
    return {
        "microseconds_at_100k": Spread.of(1e6 * seconds for seconds, _ in turns),
        "microseconds_at_1m": Spread.of(1e6 * seconds for _, seconds in turns),
        "time_ratio": Spread.of(at_1m / at_100k for at_100k, at_1m in turns),
        "index_bytes_at_100k": small_bytes,
        "index_bytes_at_1m": large_bytes,
    }


def churn(pool_bytes=32 << 30, requests=3000):
    """The share of a full pool in use, with Kimi-K3 (TP8, DCP8, fp8) beside a small hybrid."""
    attention = [Part(f"attention {rank}", 2_654_208) for rank in range(8)]
    k3 = Scope("k3", 1536, (*attention, *(Part(f"state {r}", 0) for r in range(8))), True)
    small = Scope("small", 256, (Part("attention", 786_432), Part("state", 0)), True)
    pool, rng = Pool(pool_bytes), random.Random(0)
    models = [
        (RequestHandler(pool, k3), 56_171_520, 12, []),
        (RequestHandler(pool, small), 6_400_000, 60, []),
    ]
    shares = []
    for _ in range(requests):
        session, state_bytes, most_chunks, history = rng.choices(models, weights=(1, 3))[0]
        scope = session.scope
        chain = rng.choice(history[-30:]) if history and rng.random() < 0.4 else [bytes(32)]
        session.handle(Match(chain))
        chain = chain + [rng.randbytes(32) for _ in range(rng.randint(1, most_chunks))]
        history.append(chain)
        tail = rng.randrange(scope.chunk_tokens)
        part_bytes = tuple(
            part.chunk_bytes * tail // scope.chunk_tokens if part.chunk_bytes else state_bytes
            for part in scope.parts
        )
        position = (len(chain) - 1) * scope.chunk_tokens + tail
        _store(session, chain, [Point(rng.randbytes(32), position, PointKind.END, part_bytes)])
        if (stats := pool.stats()).counters.evictions:
            shares.append(stats.used_bytes / stats.size_bytes)
    return Spread.of(shares)


def measure():
    # In a new process, which has no freed memory for the index to hide in.
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(scale) | {"share_in_use": churn()}


# Targets: a ratio of times within 1.5, under 600 B of index per object, and at least 90% in use.
def report():
    return REPORT.format(**measure())


if __name__ == "__main__":
    print(report())
