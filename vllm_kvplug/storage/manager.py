"""Answers lookups from the pool and its tiers, and starts the loads and writes between them.

All of it runs on the pool's thread, except the calls into a tier.
"""

import asyncio
import itertools
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing

from msgspec.structs import asdict, replace

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import (
    Announce,
    CellsFound,
    ChunksFound,
    Fetch,
    Fetched,
    Found,
    ScopedAnswer,
    SearchCells,
    SearchChunks,
    SearchPoints,
    TierQuery,
)
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.storage.arrivals import Arrivals
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.clear_record import SLOT_BYTES, ClearRecord
from vllm_kvplug.storage.clear_sync import ClearSync
from vllm_kvplug.storage.coalescer import ExistsCoalescer
from vllm_kvplug.storage.directory_sync import DIRECTORY_SLOT_BYTES, DirectorySync
from vllm_kvplug.storage.loader import Loader
from vllm_kvplug.storage.record import MAGIC
from vllm_kvplug.storage.search import TierSearch
from vllm_kvplug.storage.tasks import run_within, spawn
from vllm_kvplug.storage.tier import Tier
from vllm_kvplug.storage.writer import Writer

ROUNDS_PER_HIT = 6
"""About how many calls into a tier a hit takes, one after another."""
_LAST_WRITES_S = 6.0
"""Within the time that `kvplug stop` gives a pool."""
_FIRST_SYNC_S = 2.0
"""How long start-up waits for the tiers' logs of clears. A later tier is used once it answers."""
_DIRECTORY_WAIT_S = 1.0
BYTES_PER_STORE = SLOT_BYTES + DIRECTORY_SLOT_BYTES


def usable_bytes(size_bytes: int, tiers: Sequence[Tier]) -> int:
    """What is left for entries. Tiers move only the pool's memory, so they take its end: a page
    for the content of a marker, and before it two slots per store, for its log of clears and for
    its directories."""
    stores = sum(tier.writable for tier in tiers)
    taken_bytes = PAGE_BYTES * bool(tiers) + BYTES_PER_STORE * stores
    if taken_bytes >= size_bytes:
        raise ConfigError("pool_size is too small for this many tiers")
    return size_bytes - taken_bytes


@asynccontextmanager
async def join_tiers(
    pool: Pool, memory: PoolMemory, tiers: Sequence[Tier]
) -> AsyncIterator["TierManager"]:
    """Join tiers to a pool that is still empty. On leaving, writes get a few seconds to drain."""
    manager = TierManager(pool, memory, tiers)
    async with manager.following():
        yield manager
    await manager.drain(_LAST_WRITES_S)


class TierManager:
    def __init__(self, pool: Pool, memory: PoolMemory, tiers: Sequence[Tier]) -> None:
        names = [tier.name for tier in tiers]
        for number, tier in enumerate(tiers, 1):
            tier.name += f"#{number}" if names.count(tier.name) > 1 else ""
        page, self.usable_bytes = pool.size_bytes - PAGE_BYTES, usable_bytes(pool.size_bytes, tiers)
        pool.shrink_to(self.usable_bytes)
        memory.view[page : page + len(MAGIC)] = MAGIC
        self._pool, pool.has_tiers = pool, True
        self._tiers = [AsyncTier(tier, memory.view) for tier in tiers]
        self.clear_syncs: list[ClearSync] = []
        offsets = itertools.count(page - SLOT_BYTES, -SLOT_BYTES)
        for tier, wrapped in zip(tiers, self._tiers, strict=True):
            record = ClearRecord(tier, memory.view, next(offsets)) if tier.writable else None
            self.clear_syncs.append(ClearSync(pool, tier, wrapped, record))
        offsets = itertools.count(self.usable_bytes, DIRECTORY_SLOT_BYTES)
        self._directory_syncs = [
            DirectorySync(
                pool.directory, tier, wrapped, memory.view, tier.writable and next(offsets)
            )
            for tier, wrapped in zip(tiers, self._tiers, strict=True)
        ]
        self._coalescers = [ExistsCoalescer(tier) for tier in self._tiers]
        self._loader = Loader(pool, self._tiers)
        self.arrivals = Arrivals(pool, self._tiers, self._loader)
        self._writers = {
            wrapped: Writer(pool, wrapped, (page, len(MAGIC)), self._loader.delivered[wrapped])
            for tier, wrapped in zip(tiers, self._tiers, strict=True)
            if tier.writable
        }

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """While it lasts, the pool and its tiers tell each other of clears and deployments."""
        await asyncio.wait([spawn(s.sync()) for s in self.clear_syncs], timeout=_FIRST_SYNC_S)
        tasks = [spawn(sync.follow()) for sync in self.clear_syncs]
        tasks += [spawn(sync.follow()) for sync in self._directory_syncs]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def answer(self, scope: Scope, query: TierQuery) -> ScopedAnswer:
        """What the pool and its tiers know, within the query's `wait_s`."""
        with closing(Session(self._pool, scope)) as session:
            match query:
                case SearchChunks():
                    return await self._search_chunks(session, query)
                case SearchCells():
                    return await self._search_cells(session, query)
                case SearchPoints():
                    return await self._search_points(session, query)
                case Fetch():
                    return await self._fetch(session, query)

    async def read_directories(self, query: Announce) -> None:
        """Wait for the tiers' directories of a model, unless they have been read before."""
        waits = [sync.caught_up(query.model, query.must_sync) for sync in self._directory_syncs]
        await run_within(min(query.wait_s, _DIRECTORY_WAIT_S), waits)

    @property
    def has_writers(self) -> bool:
        return bool(self._writers)

    def is_unwritten(self, entry: Entry) -> bool:
        """Whether the entry is still queued for some tier."""
        return any(writer.is_pending(entry) for writer in self._writers.values())

    def end_hand_over(self, key: Key) -> None:
        """Tell every peer. One that is down ends the lease when its time is up."""
        for tier in self._tiers:
            if tier not in self._writers and tier.health.usable:
                spawn(tier.end_hand_over(key))

    def unwritten(self) -> list[Entry]:
        """The entries that some tier has still to be given, parents first."""
        return list(dict.fromkeys(e for writer in self._writers.values() for e in writer.unwritten))

    def write(self, entries: Sequence[Entry]) -> None:
        """Queue resident entries for every writable tier."""
        for writer in self._writers.values():
            for entry in entries:
                writer.add(entry)

    async def drain(self, timeout_s: float) -> None:
        """Wait until each tier has been given all that is queued for it, or has failed."""
        await run_within(timeout_s, [writer.idle.wait() for writer in self._writers.values()])

    def stats(self) -> dict[str, dict[str, int | float]]:
        return {
            tier.name: {
                "up": int(tier.health.usable),
                "pending_writes": self._writers[tier].pending if tier in self._writers else 0,
                **asdict(tier.stats),
            }
            for tier in self._tiers
        }

    async def _search_chunks(self, session: Session, query: SearchChunks) -> ChunksFound:
        chain, resident = query.chain, session.resident_chunks(query.chain)
        known = min(max(query.known_chunks, resident), len(chain) - 1)
        searches = self._searches(session, query.recompute_s / ROUNDS_PER_HIT)
        work = [search.find_chunks(chain, known, query.first_depth) for search in searches]
        await run_within(query.wait_s, work)
        chunks = max([known, *(search.chunks for search in searches)])
        self._pool.counters.lookups_matched += chunks > known == 0
        return ChunksFound(chunks, list({depth for search in searches for depth in search.depths}))

    async def _search_cells(self, session: Session, query: SearchCells) -> CellsFound:
        searches = self._searches(session, keys=list(query.chunks.values()))
        await run_within(query.wait_s, [s.find_cells(query.cells, query.chunks) for s in searches])
        return CellsFound(
            list({cell for search in searches for cell in search.cells}),
            list({position for search in searches for position in search.positions}),
        )

    async def _search_points(self, session: Session, query: SearchPoints) -> Found:
        here = session.find(query.keys)
        deeper = query.keys[: here.resident[0]] if here.resident else query.keys
        searches = self._searches(session, keys=query.chunks)
        await run_within(
            query.wait_s, [s.find_points(deeper, query.may_be_spread) for s in searches]
        )
        kinds = dict(zip(here.stored, here.kinds, strict=True))
        for search in searches:
            kinds |= search.kinds
        return Found(here.resident, sorted(kinds), [kinds[index] for index in sorted(kinds)])

    async def _fetch(self, session: Session, query: Fetch) -> Fetched:
        tier, is_arriving = None, False
        # The search has probed the last chunk, and the point.
        keys = [query.chain[-1], *([query.point.key] if query.point else [])]
        if likely := self._likely(keys):
            tier, is_arriving = await self._loader.fetch(session.scope, query, likely[0].tier)
        here = session.residence(query.chain, query.point)
        return replace(here, tier=tier, is_arriving=is_arriving)

    def _searches(
        self, session: Session, max_latency_s: float = math.inf, keys: Sequence[Key] = ()
    ) -> list[TierSearch]:
        near = (each for each in self._likely(keys) if each.latency_s <= max_latency_s)
        return [TierSearch(each, session.scope) for each in near]

    def _likely(self, keys: Sequence[Key]) -> list[ExistsCoalescer]:
        """The usable tiers that have lately claimed one of `keys`; if none has, all usable ones."""
        usable = [each for each in self._coalescers if each.tier.health.usable]
        return [each for each in usable if not each.found_keys.keys().isdisjoint(keys)] or usable
