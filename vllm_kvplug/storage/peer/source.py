"""Serves the pool to peers, as if it were a tier: records and markers come from the index."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from functools import cache
from typing import TypeVar

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.clears import ClearLog
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import record_extents
from vllm_kvplug.storage.entry_records import labels_of, markers_leading_to, records_of
from vllm_kvplug.storage.peer.listener import Listener
from vllm_kvplug.storage.record import seal
from vllm_kvplug.storage.tier import Record, RecordId

T = TypeVar("T")


@asynccontextmanager
async def serve_peers(
    pool: Pool,
    memory: PoolMemory,
    listen: str,
    end_hand_over: Callable[[Key], None] = lambda _: None,
) -> AsyncIterator[Listener]:
    with closing(PoolSource(pool, memory, end_hand_over)) as source:
        listener = Listener(listen, source)
        try:
            yield listener
        finally:
            await asyncio.to_thread(listener.close)  # Its threads need the loop to end their pins.


class PoolSource:
    """A listener's `Source`. The index is touched only on the pool's loop, and bytes never are."""

    def __init__(
        self, pool: Pool, memory: PoolMemory, end_hand_over: Callable[[Key], None]
    ) -> None:
        self.memory, self._pool, self._end_hand_over = memory, pool, end_hand_over
        pool.serves_peers = True
        self._loop = asyncio.get_running_loop()
        self._sealed_offsets: set[int] = set()
        self._markers = Counter[RecordId]()
        """How many resident points each marker leads to."""
        for tree in pool.trees.values():
            for entry in tree.entries.values():
                if entry.point and not entry.missing:
                    self._note(entry)
        pool.on_resident.append(self._note)
        pool.on_adopted.append(self._note)
        pool.on_evicted.append(self._forget)

    def close(self) -> None:
        self._pool.on_resident.remove(self._note)
        self._pool.on_adopted.remove(self._note)
        self._pool.on_evicted.remove(self._forget)

    def exists(self, ids: Sequence[RecordId]) -> list[bool]:
        labels_under = cache(self._labels_under)
        return self._on_loop(
            lambda: [id in self._markers or id.label in labels_under(id.key) for id in ids]
        )

    @contextmanager
    def pinned(self, ids: Sequence[RecordId]) -> Iterator[list[Record | None]]:
        entries: list[Entry] = []

        def pin() -> tuple[Lease, list[Record | None]]:
            found = [self._find(id) for id in ids]
            entries.extend(each[0] for each in found if each)
            return Lease.pin(self._pool, entries, len(entries)), [x and x[1] for x in found]

        def release() -> None:
            for entry in entries:
                if entry.dropped:  # It may have been sealed after it left the index.
                    self._unseal(entry)
            lease.release()

        lease, records = self._on_loop(pin)
        try:
            yield records
        finally:
            self._loop.call_soon_threadsafe(release)

    def seal(self, record: Record) -> None:
        if (offset := record.extents[0][0]) not in self._sealed_offsets:
            seal(self.memory.view, record)
            self._sealed_offsets.add(offset)

    def swap_clears(self, log: bytes) -> bytes:
        def swap() -> bytes:
            self._pool.learn_clears(ClearLog.decode(log))
            return self._pool.namespaces.clears.encode()

        return self._on_loop(swap)

    def swap_directory(self, model: Key, encoded: bytes) -> bytes:
        def swap() -> bytes:
            self._pool.directory.merge(model, encoded)
            return self._pool.directory.encode(model)

        return self._on_loop(swap)

    def end_hand_over(self, key: Key) -> None:
        self._loop.call_soon_threadsafe(self._end_hand_over, key)

    def _on_loop(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            self._pool.retention.expire()
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _find(self, id: RecordId) -> tuple[Entry, Record] | None:
        for entry in self._pool.resident_entries(id.key):
            part = entry.tree.part_of.get(id.label)
            if part is not None and entry.slots and entry.slots[part]:
                return entry, records_of(entry, 1 << part)[0]
        return None

    def _note(self, entry: Entry) -> None:
        self._markers.update(markers_leading_to(entry))

    def _forget(self, entry: Entry) -> None:
        for marker in markers_leading_to(entry):
            self._markers[marker] -= 1
            if self._markers[marker] <= 0:
                del self._markers[marker]
        self._unseal(entry)

    def _unseal(self, entry: Entry) -> None:
        self._sealed_offsets.difference_update(
            record_extents(slot)[0][0] for slot in entry.slots if slot
        )

    def _labels_under(self, key: Key) -> set[str]:
        return {label for entry in self._pool.resident_entries(key) for label in labels_of(entry)}
