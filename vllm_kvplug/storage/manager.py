"""Answers lookups from the pool and its tiers, and starts the loads and writes between them.

All of it runs on the pool's thread, except the calls into a tier.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing

from msgspec.structs import asdict, replace

from vllm_kvplug.config.urls import TierSpec
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.queries import Answer, Fetch, Fetched, Find, Found, Match, Matched, Query
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.loader import Loader
from vllm_kvplug.storage.record import MAGIC
from vllm_kvplug.storage.search import TierSearch
from vllm_kvplug.storage.tasks import run_within, spawn
from vllm_kvplug.storage.tier import Tier
from vllm_kvplug.storage.writer import Writer

_LAST_WRITES_S = 6.0
"""Within the time that `kvplug stop` gives a pool."""


@asynccontextmanager
async def open_tiers(
    specs: Sequence[TierSpec], pool: Pool, memory: PoolMemory
) -> AsyncIterator["TierManager"]:
    """Join tiers to a pool that is still empty. On leaving, writes get a few seconds to drain."""
    with ExitStack() as stack:
        tiers = [stack.enter_context(closing(open_tier(spec, memory))) for spec in specs]
        manager = TierManager(pool, memory, tiers)
        yield manager
        await manager.drain(_LAST_WRITES_S)


class TierManager:
    def __init__(self, pool: Pool, memory: PoolMemory, tiers: Sequence[Tier]) -> None:
        names = [tier.name for tier in tiers]
        for number, tier in enumerate(tiers, 1):
            tier.name += f"#{number}" if names.count(tier.name) > 1 else ""
        # Tiers write only from the pool's memory, so its last page holds the content of a marker.
        page = pool.size_bytes - PAGE_BYTES
        pool.shrink_to(page)
        memory.view[page : page + len(MAGIC)] = MAGIC
        self._pool = pool
        self._tiers = [AsyncTier(tier, memory.view) for tier in tiers]
        self._loader = Loader(pool, self._tiers)
        self._writers = {
            wrapped: Writer(pool, wrapped, (page, len(MAGIC)))
            for tier, wrapped in zip(tiers, self._tiers, strict=True)
            if tier.writable
        }

    async def answer(self, scope: Scope, query: Query) -> Answer:
        """What the pool and its tiers know, within the query's `wait_s`."""
        with closing(Session(self._pool, scope)) as session:
            match query:
                case Match():
                    return await self._match(session, query)
                case Find():
                    return await self._find(session, query)
                case Fetch():
                    return await self._fetch(session, query)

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

    async def _match(self, session: Session, query: Match) -> Matched:
        searches, resident = self._searches(session), session.resident_chunks(query.chain)
        await run_within(query.wait_s, [search.match(query.chain, resident) for search in searches])
        here = session.match(query.chain)
        chunks = max([here.resident_chunks, *(search.chunks for search in searches)])
        positions = set(here.positions).union(*(search.positions for search in searches))
        if (chunks or positions) and not (here.resident_chunks or here.positions):
            self._pool.counters.lookups_matched += 1
        return Matched(here.resident_chunks, chunks, list(positions))

    async def _find(self, session: Session, query: Find) -> Found:
        here = session.find(query.keys)
        deeper = query.keys[: here.resident[0]] if here.resident else query.keys
        searches = self._searches(session) if deeper else []
        await run_within(query.wait_s, [search.find(deeper) for search in searches])
        kinds = dict(zip(here.stored, here.kinds, strict=True))
        for search in searches:
            kinds |= search.kinds
        return Found(here.resident, sorted(kinds), [kinds[index] for index in sorted(kinds)])

    async def _fetch(self, session: Session, query: Fetch) -> Fetched:
        suppliers: set[AsyncTier] = set()
        if any(tier.health.usable for tier in self._tiers):
            # Past the deadline the load goes on, for the next request that wants it.
            load = spawn(self._loader.load(session.scope, query.chain, query.point, suppliers))
            await asyncio.wait([load], timeout=query.wait_s)
        last = next((tier.name for tier in reversed(self._tiers) if tier in suppliers), None)
        return replace(session.residence(query.chain, query.point), tier=last)

    def _searches(self, session: Session) -> list[TierSearch]:
        return [TierSearch(tier, session.scope) for tier in self._tiers if tier.health.usable]
