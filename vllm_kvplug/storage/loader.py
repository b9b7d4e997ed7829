"""Making entries resident by reading them from tiers, straight into their slots."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence

from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.protocol import Granted, Reserve
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.leases import Reservation
from vllm_kvplug.shm.pool import Pool, Session
from vllm_kvplug.storage.entry_records import BATCH_ENTRIES, records_of
from vllm_kvplug.storage.health import Link, spawn

BATCH_BYTES = 32 << 20
"""Enough to hide the millisecond that a call into a tier costs."""
_BATCHES_IN_FLIGHT = 4

Read = asyncio.Task[set[Link]]
"""The reading of one batch. Its result is the tiers that supplied bytes."""


class Loader:
    def __init__(self, pool: Pool, links: Sequence[Link]) -> None:
        self._pool = pool
        self._links = links
        self._reads: dict[Entry, Read] = {}

    async def load(
        self, scope: Scope, chain: list[Key], point: Point | None, suppliers: set[Link]
    ) -> None:
        """Read what is not resident, shallowest first, up to a gap. `suppliers` grows meanwhile."""

        async def land() -> bool:
            keys, reads = in_flight.popleft()
            for read in reads:
                suppliers.update(await read)
            return all(key in tree.entries and not tree.entries[key].missing for key in keys)

        # A session of its own, since the client's may close under a read.
        session = self._pool.connect(scope)
        tree, parts = session.tree, [i for i, part in enumerate(scope.parts) if part.local]
        in_flight: deque[tuple[list[Key], set[Read]]] = deque()
        for request in _batches(tree, chain, point, parts):
            if len(in_flight) == _BATCHES_IN_FLIGHT and not await land():
                break
            keys = request.chain[request.skip_chunks + 1 :] + [p.key for p in request.points]
            self._start(session, request)
            # What another load has reserved is waited for, and not read twice.
            entries = [tree.entries.get(key) for key in keys]
            in_flight.append((keys, {self._reads[e] for e in entries if e and e in self._reads}))
        while in_flight:
            await land()
        session.close()

    def _start(self, session: Session, request: Reserve) -> None:
        granted = session.handle(request)
        lease = session.leases.pop(granted.lease, None) if isinstance(granted, Granted) else None
        if isinstance(lease, Reservation):
            read = spawn(self._read(lease))
            self._reads |= {entry: read for entry, _ in lease.writes}

    async def _read(self, reservation: Reservation) -> set[Link]:
        writes = reservation.writes
        wanted = {record: entry for entry, parts in writes for record in records_of(entry, parts)}
        suppliers = set()
        for link in self._links:
            if wanted and link.usable:
                records = list(wanted)
                for record, sound in zip(records, await link.read(records), strict=True):
                    if sound:
                        del wanted[record]
                        suppliers.add(link)
        for entry, _ in writes:
            self._reads.pop(entry, None)
        reservation.commit(failed=set(wanted.values()))
        return suppliers


def _batches(
    tree: Tree, chain: list[Key], point: Point | None, parts: list[int]
) -> Iterator[Reserve]:
    resident_chunks = max(len(tree.path(chain, resident=True)) - 1, 0)
    step = min(max(BATCH_BYTES // max(sum(tree.chunk_bytes), 1), 1), BATCH_ENTRIES)
    for skip_chunks in range(resident_chunks, len(chain) - 1, step):
        yield Reserve(chain[: skip_chunks + step + 1], skip_chunks, [], parts)
    if point:
        yield Reserve(chain, len(chain) - 1, [point], parts)
