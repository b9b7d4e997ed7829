"""Writes resident entries to one tier, in the background."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Container

from vllm_kvplug.backoff import Backoff
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.entry_records import BATCH_ENTRIES, markers_of, records_of
from vllm_kvplug.storage.health import warn_once
from vllm_kvplug.storage.tasks import spawn
from vllm_kvplug.storage.tier import Record

MAX_QUEUED_ENTRIES = 1 << 16
_BATCH_BYTES = 16 << 20
"""Small, because a load may have to wait for one batch."""
_BATCH_POOL_SHARE = 1 / 16
_RECHECK_S = 60.0


class Writer:
    """Pins only its latest batch. An entry that is evicted while queued is dropped.

    An entry is useless without its ancestors, so they are queued before it, unless they were in the
    last minute. That refills holes in the tier, and keeps a busy prefix recently used there.
    """

    def __init__(
        self,
        pool: Pool,
        tier: AsyncTier,
        marker_extent: tuple[int, int],
        delivered: Container[Entry],
    ) -> None:
        self._tier, self._delivered = tier, delivered
        self.idle = asyncio.Event()
        """Set while there is nothing to write, or the tier will not take it."""
        self.idle.set()
        self._draining = False
        self._retrying = False
        self._pool = pool
        self._marker_extent = marker_extent
        self._queue: OrderedDict[Entry, None] = OrderedDict()
        self._batch: list[Entry] = []
        self._pin = Lease(pool)
        self._seen: set[Entry] = set()
        self._seen_since = time.monotonic()
        self._refusals = Backoff()
        pool.on_resident.append(self.add)
        pool.on_evicted.append(self._drop)

    @property
    def pending(self) -> int:
        return len(self._queue) + len(self._batch)

    def is_pending(self, entry: Entry) -> bool:
        return entry in self._queue or entry in self._batch

    @property
    def unwritten(self) -> list[Entry]:
        return [*self._batch, *self._queue]

    def add(self, entry: Entry) -> None:
        if len(self._queue) >= MAX_QUEUED_ENTRIES:
            self._tier.stats.dropped_writes += 1
            return
        if time.monotonic() - self._seen_since > _RECHECK_S:
            self._seen, self._seen_since = set(), time.monotonic()
        if entry in self._delivered and not entry.point:  # A point may lack newer markers.
            self._seen.add(entry)
            return
        lineage = [entry]
        while (up := lineage[-1].parent) and up.parent and not up.missing and up not in self._seen:
            lineage.append(up)
        self._seen.update(lineage)
        self._queue.update(dict.fromkeys(reversed(lineage)))
        if not self._draining:
            self._draining = True
            self.idle.clear()
            spawn(self._drain())

    def _drop(self, entry: Entry) -> None:
        self._seen.discard(entry)
        if entry in self._queue:
            del self._queue[entry]
            self._tier.stats.dropped_writes += 1

    async def _drain(self) -> None:
        while self._queue:
            await self._tier.let_reads_pass()
            if not self._tier.health.up.is_set():
                await self._idle_until(self._tier.health.up.wait())
            elif self._queue and not await self._write_batch() and self._tier.health.up.is_set():
                fault = f"writes are refused: {self._tier.refusal}"
                warn_once(self._refusals, self._tier.name, fault)
                await self._idle_until(asyncio.sleep(self._refusals.take_delay_s()))
        self._draining = False
        self._pin.release()
        self.idle.set()

    async def _idle_until(self, until: Awaitable[object]) -> None:
        self._pin.release()
        self.idle.set()
        await until
        self.idle.clear()

    async def _write_batch(self) -> bool:
        room_bytes = min(_BATCH_BYTES, self._pool.size_bytes * _BATCH_POOL_SHARE)
        while self._queue and room_bytes > 0 and len(self._batch) < BATCH_ENTRIES:
            entry, _ = self._queue.popitem(last=False)
            self._batch.append(entry)
            room_bytes -= entry.size_bytes
        records = [record for entry in self._batch for record in records_of(entry)]
        # The new pin comes first, so that neither has to walk back to the root.
        pin, self._pin = self._pin, Lease.pin(self._pool, self._batch, len(records))
        pin.release()
        ids = dict.fromkeys(id for entry in self._batch for id in markers_of(entry))
        written = await self._tier.write(
            records, [Record(id, (self._marker_extent,)) for id in ids]
        )
        # A fault may pass, so the batch gets one more try when the tier is back.
        self._retrying = not (written or self._tier.health.up.is_set() or self._retrying)
        if self._retrying:
            # The slots of a dropped entry are reused once the pin ends.
            for entry in (each for each in reversed(self._batch) if not each.dropped):
                self._queue[entry] = None
                self._queue.move_to_end(entry, last=False)
        elif not written:
            self._tier.stats.dropped_writes += len(self._batch)
            self._seen.clear()
        self._batch.clear()
        return written
