"""Offers loads to a simulated tier at a steady rate, on a clock that only sleeping moves."""

import asyncio
import random
import selectors
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.prefix.queries import Fetch
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.storage.loader import Loader

CHUNK_BYTES = 8 << 20
SCOPE = Scope("hybrid", 256, (Part("attention", CHUNK_BYTES),), needs_point=True)


class _Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


def simulate(main):
    clock = _Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    with (
        mock.patch("vllm_kvplug.storage.loader.time", SimpleNamespace(monotonic=loop.time)),
        mock.patch("vllm_kvplug.storage.admission.time", SimpleNamespace(monotonic=loop.time)),
        mock.patch("vllm_kvplug.storage.bandwidth.time", SimpleNamespace(monotonic=loop.time)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(main)


class SimulatedTier:
    """One device. It reads a record at a time, so batches in flight share it."""

    name, health = "simulated", SimpleNamespace(usable=True)

    def __init__(self, chunks_per_s, jitter=0.0):
        self.reads = Counter()
        self._chunk_s, self._jitter = 1 / chunks_per_s, jitter
        self._device, self._rng = asyncio.Lock(), random.Random(0)

    async def read(self, records, is_stale):
        for record in records:
            async with self._device:
                await asyncio.sleep(self._chunk_s * (1 + self._jitter * self._rng.uniform(-1, 1)))
            self.reads[record.id] += 1
        return [record.origin for record in records]


class Requests:
    def __init__(self, tier, scope=SCOPE):
        self.pool, self._tier, self._scope = Pool(1 << 44), tier, scope
        self._loader = Loader(self.pool, [tier])

    async def fetch(self, chain, wait_s=1.8, recompute_s=0.0):
        """Whether the whole chain arrived in time, and whether it is worth asking again."""
        query = Fetch(chain, None, wait_s, recompute_s)
        _, is_arriving = await self._loader.fetch(self._scope, query, self._tier)
        resident_chunks = Session(self.pool, self._scope).resident_chunks(chain)
        return resident_chunks == len(chain) - 1, is_arriving


def chain_of(seed, chunks):
    rng = random.Random(seed)
    return [bytes(32), *(rng.randbytes(32) for _ in range(chunks))]
