"""The tiers behind a pool: lookups that reach into them, loads from them, and writes to them.

All of it runs on the pool's thread, but for the calls into a tier.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from msgspec.structs import asdict

from vllm_kvplug.config.urls import TierSpec, check_spec
from vllm_kvplug.prefix.queries import Fetch, Fetched, Find, Found, Match, Matched, Message, Query
from vllm_kvplug.rpc.protocol import Refused
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.shm.pool import Pool, Session
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.health import Link, spawn
from vllm_kvplug.storage.loader import Loader
from vllm_kvplug.storage.record import MAGIC
from vllm_kvplug.storage.search import Search
from vllm_kvplug.storage.tier import Tier
from vllm_kvplug.storage.writer import Writer

_LAST_WRITES_S = 6.0
"""Within the time that `kvplug stop` gives a pool."""


@asynccontextmanager
async def open_tiering(
    specs: Sequence[TierSpec], pool: Pool, memory: PoolMemory
) -> AsyncIterator["Tiering"]:
    """Join tiers to a pool that is still empty. On leaving, writes get a few seconds to drain."""
    for spec in specs:
        check_spec(spec)
    with ExitStack() as stack:
        tiers = []
        for spec in specs:
            tiers.append(open_tier(spec, memory))
            stack.callback(tiers[-1].close)
        tiering = Tiering(pool, memory, tiers)
        yield tiering
        await tiering.drain(_LAST_WRITES_S)


class Tiering:
    def __init__(self, pool: Pool, memory: PoolMemory, tiers: Sequence[Tier]) -> None:
        names = [tier.name for tier in tiers]
        for number, tier in enumerate(tiers, 1):
            tier.name += f"#{number}" if names.count(tier.name) > 1 else ""
        # Tiers write only from the pool's memory, so its last page holds what every marker says.
        page = pool.store.allocator.size_bytes - PAGE_BYTES
        pool.store.allocator.retire(page)
        memory.view[page : page + len(MAGIC)] = MAGIC
        self._counters = pool.store.counters
        self._links = [Link(tier, memory.view) for tier in tiers]
        self._loader = Loader(pool, self._links)
        self._writers = {
            link: Writer(pool.store, link, (page, len(MAGIC)))
            for link in self._links
            if link.tier.writable
        }

    async def ask(self, session: Session, query: Query) -> Message:
        """What the pool and its tiers know, within the query's `wait_s`."""
        match query:
            case Match():
                return await self._match(session, query)
            case Find():
                return await self._find(session, query)
            case Fetch():
                return await self._fetch(session, query)

    async def drain(self, timeout_s: float) -> None:
        """Wait until each tier has been given all that is queued for it, or has failed."""
        await _within(timeout_s, [writer.at_rest.wait() for writer in self._writers.values()])

    def stats(self) -> dict[str, dict[str, int | float]]:
        return {
            link.tier.name: {
                "up": int(link.usable),
                "pending_writes": self._writers[link].pending if link in self._writers else 0,
                **asdict(link.stats),
            }
            for link in self._links
        }

    async def _match(self, session: Session, query: Match) -> Message:
        searches = self._searches(session)
        resident = max(len(session.tree.path(query.chain, resident=True)) - 1, 0)
        await _within(query.wait_s, [search.match(query.chain, resident) for search in searches])
        here = _from_memory(session, query)
        if not isinstance(here, Matched):
            return here
        chunks = max([here.resident_chunks, *(search.chunks for search in searches)])
        positions = set(here.positions).union(*(search.positions for search in searches))
        if (chunks or positions) and not (here.resident_chunks or here.positions):
            self._counters.lookups_matched += 1
        return Matched(here.resident_chunks, chunks, list(positions))

    async def _find(self, session: Session, query: Find) -> Message:
        here = _from_memory(session, query)
        if not isinstance(here, Found):
            return here
        deeper = query.keys[: here.resident[0]] if here.resident else query.keys
        searches = self._searches(session) if deeper else []
        await _within(query.wait_s, [search.find(deeper) for search in searches])
        kinds = dict(zip(here.stored, here.kinds, strict=True))
        for search in searches:
            kinds |= search.kinds
        return Found(here.resident, sorted(kinds), [kinds[index] for index in sorted(kinds)])

    async def _fetch(self, session: Session, query: Fetch) -> Message:
        suppliers: set[Link] = set()
        if any(link.usable for link in self._links):
            # Past the deadline the load goes on, for the next request that wants it.
            load = spawn(self._loader.load(session.scope, query.chain, query.point, suppliers))
            await asyncio.wait([load], timeout=query.wait_s)
        here = _from_memory(session, query)
        if not isinstance(here, Fetched):
            return here
        last = next((link.tier.name for link in reversed(self._links) if link in suppliers), None)
        return Fetched(here.resident_chunks, here.point_resident, last)

    def _searches(self, session: Session) -> list[Search]:
        return [Search(link, session.scope) for link in self._links if link.usable]


def _from_memory(session: Session, query: Query) -> Message:
    return Refused("the session is closed") if session.closed else session.handle(query)


async def _within(timeout_s: float, work: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run all of `work` at once, and cancel what is not done in time."""
    if tasks := [spawn(one) for one in work]:
        for late in (await asyncio.wait(tasks, timeout=timeout_s))[1]:
            late.cancel()
