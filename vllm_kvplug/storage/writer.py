"""Writing resident entries to one tier, behind the requests that stored them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable

from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.store import Store
from vllm_kvplug.storage.entry_records import BATCH_ENTRIES, markers_of, records_of
from vllm_kvplug.storage.health import Backoff, Link, spawn
from vllm_kvplug.storage.tier import Record

MAX_QUEUED_ENTRIES = 1 << 16
_BATCH_BYTES = 16 << 20
"""A load may have to share the tier with one batch, so it is short."""
_BATCH_POOL_SHARE = 1 / 16
_RECHECK_S = 60.0


class Writer:
    """Holds only the batch that it is writing. What is evicted while it waits is dropped.

    An entry is of no use without its ancestors, so they are queued before it, unless they were
    in the last minute. That mends holes, and keeps a busy prefix fresh in the tier.
    """

    def __init__(self, store: Store, link: Link, marker_extent: tuple[int, int]) -> None:
        self._link = link
        self.at_rest = asyncio.Event()
        """Set while there is nothing to write, or the tier will not take it."""
        self.at_rest.set()
        self._draining = False
        self._retrying = False
        self._store = store
        self._marker_extent = marker_extent
        self._queue: OrderedDict[Entry, None] = OrderedDict()
        self._batch: list[Entry] = []
        self._seen: set[Entry] = set()
        self._seen_since = time.monotonic()
        self._refusals = Backoff(link.tier.name)
        store.on_resident.append(self._add)
        store.on_evicted.append(self._drop)

    @property
    def pending(self) -> int:
        return len(self._queue) + len(self._batch)

    def _add(self, entry: Entry) -> None:
        if len(self._queue) >= MAX_QUEUED_ENTRIES:
            self._link.stats.dropped_writes += 1
            return
        if time.monotonic() - self._seen_since > _RECHECK_S:
            self._seen, self._seen_since = set(), time.monotonic()
        line = [entry]
        while (up := line[-1].parent) and up.parent and not up.missing and up not in self._seen:
            line.append(up)
        self._seen.update(line)
        self._queue.update(dict.fromkeys(reversed(line)))
        if not self._draining:
            self._draining = True
            self.at_rest.clear()
            spawn(self._drain())

    def _drop(self, entry: Entry) -> None:
        self._seen.discard(entry)
        if entry in self._queue:
            del self._queue[entry]
            self._link.stats.dropped_writes += 1

    async def _drain(self) -> None:
        while self._queue:
            await self._link.let_reads_pass()
            if not self._link.up.is_set():
                await self._rest(self._link.up.wait())
            elif self._queue and not await self._write_batch() and self._link.up.is_set():
                self._refusals.note("writes are refused: it may be full, or not writable")
                await self._rest(self._refusals.rest())
        self._draining = False
        self.at_rest.set()

    async def _rest(self, until: Awaitable[object]) -> None:
        self.at_rest.set()
        await until
        self.at_rest.clear()

    async def _write_batch(self) -> bool:
        room_bytes = min(_BATCH_BYTES, self._store.allocator.size_bytes * _BATCH_POOL_SHARE)
        while self._queue and room_bytes > 0 and len(self._batch) < BATCH_ENTRIES:
            entry, _ = self._queue.popitem(last=False)
            self._store.hold(entry)
            self._batch.append(entry)
            room_bytes -= entry.size_bytes
        records = [record for entry in self._batch for record in records_of(entry)]
        ids = dict.fromkeys(id for entry in self._batch for id in markers_of(entry))
        written = await self._link.write(
            records, [Record(id, (self._marker_extent,)) for id in ids]
        )
        # A fault may pass, so the batch gets one more try when the tier is back.
        self._retrying = not (written or self._link.up.is_set() or self._retrying)
        if self._retrying:
            for entry in reversed(self._batch):
                self._queue[entry] = None
                self._queue.move_to_end(entry, last=False)
        elif not written:
            self._link.stats.dropped_writes += len(self._batch)
            self._seen.clear()
        while self._batch:
            self._store.release(self._batch.pop())
        return written
