"""Waits for entries that another engine is still storing, in this pool or behind one of its tiers.

No tier can announce a record, so the first entry that the pool lacks is polled for. Chunks are read
as they appear, and so may cross while their prefill is still running.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import compress

from msgspec.structs import replace

from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Fetch, Fetched
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.loader import Loader
from vllm_kvplug.storage.markers import chunk_labels, point_labels
from vllm_kvplug.storage.tasks import spawn
from vllm_kvplug.storage.tier import RecordId

_FIRST_POLL_S, _SLOWEST_POLL_S, _POLL_GROWTH = 0.001, 0.05, 1.25
_MAX_FRUITLESS_LOADS = 3
"""A tier may claim an entry that is damaged, or that the pool has no room for."""


class Arrivals:
    def __init__(self, pool: Pool, tiers: Sequence[AsyncTier], loader: Loader) -> None:
        self._pool, self._tiers, self._loader = pool, tiers, loader

    async def fetch(self, scope: Scope, query: Fetch) -> Fetched:
        """Make the query's entries resident as they appear, for up to its `wait_s`."""
        deadline, supplier, is_arriving = time.monotonic() + query.wait_s, None, False
        with closing(Session(self._pool, scope)) as session:
            first_chunks, fruitless_loads = session.resident_chunks(query.chain), 0
            while ids := _first_missing(session, query):
                if time.monotonic() >= deadline:
                    is_arriving |= session.resident_chunks(query.chain) > first_chunks
                    break
                if tier := await self._wait_for(session, ids, deadline):
                    rest = replace(query, wait_s=max(deadline - time.monotonic(), 0))
                    name, is_arriving = await self._loader.fetch(scope, rest, tier)
                    supplier = name or supplier
                    fruitless_loads += _first_missing(session, query) == ids
                    if fruitless_loads == _MAX_FRUITLESS_LOADS:
                        break
            here = session.residence(query.chain, query.point)
        return replace(here, tier=supplier, is_arriving=is_arriving and bool(ids))

    async def _wait_for(
        self, session: Session, ids: list[RecordId], deadline: float
    ) -> AsyncTier | None:
        """The tier that claims the last of `ids` that none has. None if the pool gets them first,
        or at the deadline. The hosts of one prefill engine each have some."""
        # Each polls by itself, so that a frozen peer delays no other.
        in_memory = spawn(_poll_memory(session, ids[0].key))
        unclaimed = set(ids)
        claims = {spawn(_poll_tier(tier, unclaimed)): tier for tier in self._tiers}
        timeout_s = deadline - time.monotonic()
        try:
            done, _ = await asyncio.wait(
                [in_memory, *claims], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:  # This wait is itself cancelled if another deployment's entries arrive first.
            for poll in (in_memory, *claims):
                poll.cancel()
        return next((tier for poll, tier in claims.items() if poll in done), None)


def _first_missing(session: Session, query: Fetch) -> list[RecordId]:
    """The records of the shallowest entry that is not resident; none if all are."""
    here = session.residence(query.chain, query.point)
    if (depth := here.resident_chunks + 1) < len(query.chain):
        return [RecordId(query.chain[depth], label) for label in chunk_labels(session.scope)]
    if query.point and not here.point_resident:
        return [RecordId(query.point.key, label) for label in point_labels(session.scope)]
    return []


async def _poll_memory(session: Session, key: Key) -> None:
    delay_s = await _pause(_FIRST_POLL_S)
    while (entry := session.tree.entries.get(key)) is None or entry.missing:
        delay_s = await _pause(delay_s)


async def _poll_tier(tier: AsyncTier, unclaimed: set[RecordId]) -> None:
    delay_s = _FIRST_POLL_S
    while True:
        if tier.health.usable and (ids := list(unclaimed)):
            unclaimed -= set(compress(ids, await tier.exists(ids)))
            if not unclaimed:
                return
        delay_s = await _pause(delay_s)


async def _pause(delay_s: float) -> float:
    """Returns the next delay."""
    await asyncio.sleep(delay_s)
    return min(delay_s * _POLL_GROWTH, _SLOWEST_POLL_S)
