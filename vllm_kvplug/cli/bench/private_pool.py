"""An in-process pool full of random bytes, for the benchmarks of tiers and peers."""

import os
import time
from collections.abc import Iterable

import numpy as np

from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.prefix.queries import Fetch, Fetched
from vllm_kvplug.shm.memory import PAGE_BYTES, SEGMENT_BYTES, PoolMemory, create_memory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.shm.slots import Extent, Extents, slot_bytes
from vllm_kvplug.storage.manager import BYTES_PER_STORE, TierManager
from vllm_kvplug.storage.tier import Tier

LABEL = "bench"
TIMEOUT_S = 600.0


class PrivatePool:
    """A new, empty pool over `memory`, in which each chunk is one record."""

    def __init__(self, memory: PoolMemory, record_bytes: int) -> None:
        self.pool = Pool(memory.size_bytes)
        self._scope = Scope("bench", 1, (Part(LABEL, record_bytes),), needs_point=False)

    def store(self, chain: list[Key]) -> list[Extents]:
        """Commit a slot per record, with the bytes that the memory already holds."""
        lease = Session(self.pool, self._scope).reserve(chain, 0, [], [0])
        lease.commit()
        return [slot.extents for slot in lease.chunks]


class TieredPool(PrivatePool):
    def __init__(self, memory: PoolMemory, record_bytes: int, tier: Tier) -> None:
        super().__init__(memory, record_bytes)
        self._tier, self._manager = tier, TierManager(self.pool, memory, [tier])

    async def load(self, chain: list[Key]) -> float:
        """Load every record of `chain` from the tier. Returns the seconds taken."""
        started_at = time.perf_counter()
        fetched = await self._manager.answer(self._scope, Fetch(chain, None, TIMEOUT_S))
        seconds = time.perf_counter() - started_at
        await self.drain()
        if not isinstance(fetched, Fetched) or fetched.resident_chunks != len(chain) - 1:
            hint = ": is it too small?" if self._tier.writable else ""
            raise TierError(f"{self._tier.name} did not return every record{hint}")
        return seconds

    async def drain(self) -> float:
        """Wait until the tier has every stored record. Returns the seconds taken."""
        started_at = time.perf_counter()
        await self._manager.drain(TIMEOUT_S)
        figures = self._manager.stats()[self._tier.name]
        if figures["pending_writes"] or figures["dropped_writes"]:
            raise TierError(f"{self._tier.name} did not take every record")
        return time.perf_counter() - started_at


def quarter(records: int) -> int:
    return -(-records // 4)


def pool_bytes(record_bytes: int, records: int) -> int:
    """Room for the records, and for a quarter more that are loaded while those are written."""
    size_bytes = slot_bytes(record_bytes) * (records + quarter(records))
    return size_bytes + BYTES_PER_STORE + PAGE_BYTES * (2 + size_bytes // SEGMENT_BYTES)


def random_memory(record_bytes: int, records: int) -> PoolMemory:
    memory = create_memory(pool_bytes(record_bytes, records))
    np.random.default_rng().random(out=np.frombuffer(memory.view, np.float64))
    return memory


def random_chain(records: int) -> list[Key]:
    """A root key, then one key per record."""
    return [Key(os.urandom(KEY_BYTES)) for _ in range(1 + records)]


def views(memory: PoolMemory, extents: Iterable[Extent]) -> list[memoryview]:
    return [memory.view[extent.offset_bytes :][: extent.length_bytes] for extent in extents]
