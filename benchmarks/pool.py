"""The pool's index and allocator, with no bytes moved: `python -m benchmarks.pool`."""

import random
import statistics
import time
import tracemalloc

from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.queries import Find, Match
from vllm_kvplug.shm.allocator import slot_bytes
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.protocol import Commit, Pin, Release, Reserve

PROMPT_CHUNKS = 31
OBJECT_BYTES = 100_000
# One object an entry is the most index an object can cost.
ONE_PART = Scope("one part", 256, (Part("attention", OBJECT_BYTES),), needs_point=True)


def _store(session, chain, points):
    parts = list(range(len(session.scope.parts)))
    granted = session.handle(Reserve(chain, 0, points, parts))
    session.handle(Commit(granted.ticket))
    return granted


class _FullPool:
    """A pool of exactly `objects` objects, in prompts of 31 chunks and a resume point."""

    def __init__(self, objects):
        self.pool = Pool(objects * slot_bytes(OBJECT_BYTES))
        self._session = self.pool.connect(ONE_PART)
        self._random = random.Random(0)
        self._prompts = objects // (PROMPT_CHUNKS + 1)
        self._stored = 0
        # Twice over, so that the index has been through evictions.
        for _ in range(2 * self._prompts):
            self._store_next()

    def seconds_an_operation(self, rounds=300):
        """Over lookups, loads and evicting stores, in CPU time."""
        started = time.process_time()
        for _ in range(rounds):
            chain, point = self._prompt(self._stored - self._random.randint(1, self._prompts // 2))
            self._session.handle(Match(chain))
            self._session.handle(Find([point.key]))
            granted = self._session.handle(Pin(chain, 0, point.key, [0]))
            self._session.handle(Release(getattr(granted, "ticket", 0)))
            self._store_next()
        return (time.process_time() - started) / (6 * rounds)

    def _store_next(self):
        chain, point = self._prompt(self._stored)
        self._stored += 1
        _store(self._session, chain, [point])

    @staticmethod
    def _prompt(number):
        first = number * (PROMPT_CHUNKS + 1)
        keys = [(first + n + 1).to_bytes(32) for n in range(PROMPT_CHUNKS + 1)]
        point = Point(keys.pop(), PROMPT_CHUNKS * 256 + 9, PointKind.END, (OBJECT_BYTES,))
        return [bytes(32), *keys], point


def index_bytes_an_object(objects=100_000):
    tracemalloc.start()
    full = _FullPool(objects)
    index_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return index_bytes / full.pool.stats().entries


def seconds_an_operation(sizes=(100_000, 1_000_000), turns=15):
    """The median for each size, taking turns."""
    pools = {objects: _FullPool(objects) for objects in sizes}
    rounds = [{n: pool.seconds_an_operation() for n, pool in pools.items()} for _ in range(turns)]
    return {n: statistics.median(seconds[n] for seconds in rounds) for n in sizes}


def churn(pool_bytes=32 << 30, requests=3000):
    """The share of a full pool in use, with Kimi-K3 (TP8, DCP8, fp8) beside a small hybrid."""
    attention = [Part(f"attention {rank}", 2_654_208) for rank in range(8)]
    k3 = Scope("k3", 1536, (*attention, *(Part(f"state {r}", 0) for r in range(8))), True)
    small = Scope("small", 256, (Part("attention", 786_432), Part("state", 0)), True)
    pool, rng = Pool(pool_bytes), random.Random(0)
    models = [(pool.connect(k3), 56_171_520, 12, []), (pool.connect(small), 6_400_000, 60, [])]
    shares, extents = [], []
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
        granted = _store(
            session, chain, [Point(rng.randbytes(32), position, PointKind.END, part_bytes)]
        )
        if (stats := pool.stats()).counters.evictions:
            shares.append(stats.used_bytes / stats.size_bytes)
            extents += [len(slot.extents) for slot in granted.chunks + granted.points]
    return {
        "mean_share_in_use": statistics.mean(shares),
        "least_share_in_use": min(shares),
        "mean_extents_a_slot": statistics.mean(extents),
    }


def measure():
    seconds = seconds_an_operation()
    return {
        "index_bytes_an_object": index_bytes_an_object(),
        "microseconds_an_operation_at_100k": 1e6 * seconds[100_000],
        "microseconds_an_operation_at_1m": 1e6 * seconds[1_000_000],
        "time_ratio": seconds[1_000_000] / seconds[100_000],
        **churn(),
    }


if __name__ == "__main__":
    for name, figure in measure().items():
        print(f"{name:36} {figure:8.3f}")
