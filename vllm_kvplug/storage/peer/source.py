"""Offers the pool to peers: answers from the index what a store would answer from its records."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import TypeVar

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import record_extents
from vllm_kvplug.storage.markers import chunk_labels, kind_marker, point_labels, point_markers
from vllm_kvplug.storage.peer.listener import Listener
from vllm_kvplug.storage.record import seal
from vllm_kvplug.storage.tier import Record, RecordId

T = TypeVar("T")


@asynccontextmanager
async def offer(pool: Pool, memory: PoolMemory, listen: str) -> AsyncIterator[Listener]:
    listener = Listener(listen, PoolSource(pool, memory))
    try:
        yield listener
    finally:
        await asyncio.to_thread(listener.close)  # Its threads need the loop to release their pins.


class PoolSource:
    """A listener's `Source`. The index is touched only on the pool's loop, and bytes never are."""

    def __init__(self, pool: Pool, memory: PoolMemory) -> None:
        self.memory, self._pool = memory, pool
        self._loop = asyncio.get_running_loop()
        self._sealed_offsets: set[int] = set()
        pool.store.on_evicted.append(self._forget)

    def exists(self, ids: Sequence[RecordId]) -> list[bool]:
        labels_under = cache(self._labels_under)
        return self._on_loop(lambda: [id.label in labels_under(id.key) for id in ids])

    @contextmanager
    def pinned(self, ids: Sequence[RecordId]) -> Iterator[list[Record | None]]:
        held: list[Entry] = []

        def pin(id: RecordId) -> Record | None:
            if (found := self._pool.find_record(*id)) is None:
                return None
            entry, part = found
            self._pool.store.hold(entry)
            held.append(entry)
            return Record(id, record_extents(entry.slots[part]))

        try:
            yield self._on_loop(lambda: list(map(pin, ids)))
        finally:
            self._loop.call_soon_threadsafe(self._release, held)

    def seal(self, record: Record) -> None:
        if (offset := record.extents[0][0]) not in self._sealed_offsets:
            seal(self.memory.view, record)
            self._sealed_offsets.add(offset)

    def _on_loop(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _release(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._pool.store.release(entry)

    def _forget(self, entry: Entry) -> None:
        self._sealed_offsets.difference_update(
            record_extents(slot)[0][0] for slot in entry.slots if slot
        )

    def _labels_under(self, key: Key) -> set[str]:
        entries = (tree.entries.get(key) for tree in self._pool.store.trees.values())
        return {label for entry in entries if entry is not None for label in _labels(entry)}


def _labels(entry: Entry) -> Iterator[str]:
    """Those of the records and markers that a store would hold under this entry's key."""
    if entry.missing:
        return
    scope = entry.tree.scope
    if entry.point:
        yield from point_labels(scope)
        yield kind_marker(entry.key, entry.point.kind).label
    elif entry.parent is not None:
        yield from chunk_labels(scope)
    for position in entry.positions or ():
        markers = point_markers(entry.key, position % scope.chunk_tokens, scope.chunk_tokens)
        yield from (marker.label for marker in markers)
