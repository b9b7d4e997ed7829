"""Makes entries resident by reading them from tiers, straight into their slots."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence

from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.entry_records import BATCH_ENTRIES, records_of
from vllm_kvplug.storage.tasks import spawn

BATCH_BYTES = 32 << 20
"""Enough to hide the millisecond that a call into a tier costs."""
_BATCHES_IN_FLIGHT = 4

Read = asyncio.Task[set[AsyncTier]]
"""The reading of one batch. Its result is the tiers that supplied bytes."""


class Loader:
    def __init__(self, pool: Pool, tiers: Sequence[AsyncTier]) -> None:
        self._pool = pool
        self._tiers = tiers
        self._reads: dict[Entry, Read] = {}

    async def load(
        self, scope: Scope, chain: list[Key], point: Point | None, suppliers: set[AsyncTier]
    ) -> None:
        """Read what is not resident, shallowest first, up to a gap. `suppliers` grows meanwhile."""

        async def land() -> bool:
            keys, reads = in_flight.popleft()
            for read in reads:
                suppliers.update(await read)
            return all(key in tree.entries and not tree.entries[key].missing for key in keys)

        # A session of its own, since the client's may close under a read.
        session = Session(self._pool, scope)
        tree, parts = session.tree, [i for i, part in enumerate(scope.parts) if part.local]
        in_flight: deque[tuple[list[Key], set[Read]]] = deque()
        for prefix, skip_chunks, points in _batches(session, chain, point):
            if len(in_flight) == _BATCHES_IN_FLIGHT and not await land():
                break
            keys = prefix[skip_chunks + 1 :] + [point.key for point in points]
            reservation = session.reserve(prefix, skip_chunks, points, parts)
            read = spawn(self._read(reservation))
            self._reads |= {entry: read for entry, _ in reservation.writes}
            # What another load has reserved is waited for, and not read twice.
            entries = [tree.entries.get(key) for key in keys]
            in_flight.append((keys, {self._reads[e] for e in entries if e and e in self._reads}))
        while in_flight:
            await land()
        session.close()

    async def _read(self, reservation: Lease) -> set[AsyncTier]:
        writes = reservation.writes
        wanted = {record: entry for entry, parts in writes for record in records_of(entry, parts)}
        suppliers = set()
        for tier in self._tiers:
            if wanted and tier.health.usable:
                records = list(wanted)
                for record, sound in zip(records, await tier.read(records), strict=True):
                    if sound:
                        del wanted[record]
                        suppliers.add(tier)
        for entry, _ in writes:
            self._reads.pop(entry, None)
        reservation.commit(failed=set(wanted.values()))
        return suppliers


def _batches(
    session: Session, chain: list[Key], point: Point | None
) -> Iterator[tuple[list[Key], int, list[Point]]]:
    step = min(max(BATCH_BYTES // max(sum(session.tree.chunk_bytes), 1), 1), BATCH_ENTRIES)
    for skip_chunks in range(session.resident_chunks(chain), len(chain) - 1, step):
        yield chain[: skip_chunks + step + 1], skip_chunks, []
    if point:
        yield chain, len(chain) - 1, [point]
