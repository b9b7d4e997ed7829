"""One chain on its way from the tiers into the pool."""

import asyncio
from bisect import bisect_left
from collections.abc import Container

from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Fetch
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.entry_records import BATCH_ENTRIES
from vllm_kvplug.storage.markers import chunk_labels, point_labels
from vllm_kvplug.storage.tier import RecordId

BATCH_BYTES = 32 << 20
"""Enough to hide the millisecond that a call into a tier costs."""


class TierLoad:
    """Goes shallowest first, up to a gap. Entries that another load is reading are not read again.

    It pins its deepest entry, so what has arrived stays until the load ends.
    """

    def __init__(self, pool: Pool, scope: Scope, query: Fetch) -> None:
        self.due_at = 0.0
        """Until when a request will wait for it."""
        self.batches_started = self.batches_done = 0
        self.suppliers: set[AsyncTier] = set()
        self.settled = asyncio.Event()
        """Set when the load has ended or been turned away, so that its requests stop waiting."""
        self.needs_point = scope.needs_point
        self._pool, self._session = pool, Session(pool, scope)
        tree = self._session.tree
        self._parts = [index for index, part in enumerate(scope.parts) if part.local]
        self._chunk_bytes = sum(tree.chunk_bytes)
        self._chain, self._point, self._tenant = query.chain, query.point, query.tenant
        self._path: list[Entry] = []
        """The entries that are resident or being read: the root, chunks, and last the point."""
        self._arrived = 1
        self._pin = Lease(pool)

    @property
    def next_key(self) -> Key | None:
        """The first entry that nobody is reading yet."""
        if len(self._path) < len(self._chain):
            return self._chain[len(self._path)]
        return self._point.key if self._point and len(self._path) == len(self._chain) else None

    def unread_bytes(self, after: "TierLoad | None" = None) -> int:
        """What is left to read, once the load `after` has read the prefix that they share."""
        start = len(self._path)
        if after:
            ours, theirs = self._chain, after._chain
            depths = range(min(len(ours), len(theirs)))
            start = max(start, bisect_left(depths, True, key=lambda at: ours[at] != theirs[at]))
        size_bytes = max(len(self._chain) - start, 0) * self._chunk_bytes
        if self._point and self.next_key:
            size_bytes += sum(self._session.tree.local_bytes(self._point.part_bytes))
        return size_bytes

    def advance(self, reading: Container[Entry]) -> bool:
        """Catch up with the index. False once the load has ended, whole or at a gap."""
        path, entries, known = self._path, self._session.tree.entries, len(self._path)
        if not path:
            path.append(self._session.root(self._chain[0]))
        while (key := self.next_key) and (entry := entries.get(key)) is not None:
            is_point = len(path) == len(self._chain)
            belongs = entry.parent is path[-1] and bool(entry.point) == is_point
            if not belongs or (entry.missing and entry not in reading):
                break
            path.append(entry)
        if len(path) > known:
            # The new pin comes first, so that neither has to walk back to the root.
            pin, self._pin = self._pin, Lease.pin(self._pool, path[-1:], slots=0)
            pin.release()
        while self._arrived < len(path) and not path[self._arrived].missing:
            self._arrived += 1
        return path[self._arrived] in reading if self._arrived < len(path) else bool(self.next_key)

    @property
    def arrived_entries(self) -> int:
        return self._arrived

    def reserve_batch(self) -> Lease:
        """Slots for the next chunks, or for the point."""
        count = min(max(BATCH_BYTES // max(self._chunk_bytes, 1), 1), BATCH_ENTRIES)
        keys = self._chain[len(self._path) : len(self._path) + count]
        points = [self._point] if self._point and not keys else []
        return self._session.reserve_below(self._path[-1], keys, points, self._parts, self._tenant)

    def ids_after(self, entry: Entry) -> list[RecordId]:
        """The records that it wants beyond one of its entries."""
        scope, chunks = self._session.scope, self._chain[entry.depth + 1 :]
        ids = [RecordId(key, label) for key in chunks for label in chunk_labels(scope)]
        if self._point and not entry.point:
            ids += (RecordId(self._point.key, label) for label in point_labels(scope))
        return ids

    def cut_short(self) -> None:
        """End at the entries that are already resident or being read."""
        self._chain, self._point = self._chain[: len(self._path)], None

    def close(self) -> None:
        self._pin.release()
        self._session.close()
        self.cut_short()
        self.settled.set()
