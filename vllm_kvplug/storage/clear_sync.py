"""Keeps the log of clears equal in a pool and one tier or peer, and deletes what was cleared.

Safety does not rest on deleting: a pool refuses any record that its log says was cleared.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence

from vllm_kvplug.errors import TierError
from vllm_kvplug.shm.clears import ClearLog
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.listing import TierClearance
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.clear_record import TIMEOUT_S, ClearRecord
from vllm_kvplug.storage.entry_records import BATCH_ENTRIES, records_of
from vllm_kvplug.storage.record import origin_in
from vllm_kvplug.storage.tasks import in_thread, spawn
from vllm_kvplug.storage.tier import RecordId, Tier

logger = logging.getLogger(__name__)

POLL_S = 2.0
_RECORDING_S = 20.0
"""How long `kvplug clear` waits for a tier to take the log."""


class ClearSync:
    """`record` is None for a peer, which keeps a log of its own and deletes for itself."""

    def __init__(
        self, pool: Pool, tier: Tier, wrapped: AsyncTier, record: ClearRecord | None
    ) -> None:
        self._pool, self._tier, self._wrapped, self._record = pool, tier, wrapped, record
        self._syncing, self._changed = asyncio.Lock(), asyncio.Event()
        self._dropped: list[Entry] = []
        self._must_scan = False
        self._scanned_for = ClearLog()
        self._deletion: asyncio.Task[TierClearance] | None = None
        self._scan: asyncio.Task[TierClearance] | None = None
        """The latest deletion, and the latest that included a scan."""
        pool.on_cleared.append(self._note_clear)

    async def follow(self) -> None:
        """Sync every `POLL_S`, and whenever the pool learns of a clear."""
        while True:
            if self._wrapped.health.awaits_clears:
                await self._wrapped.health.up.wait()
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), POLL_S)
            await self.sync()

    async def complete_clear(self) -> TierClearance:
        """For a clear that was just made in this pool. The work goes on if this is cancelled."""
        self._must_scan, is_peer = self._record is not None, self._record is None
        try:
            async with asyncio.timeout(_RECORDING_S):
                while not (error := await asyncio.shield(spawn(self.sync()))) and self._must_scan:
                    pass  # Another clear came during that sync.
        except TimeoutError:
            error = "it does not answer"
        if error or self._scan is None:
            return TierClearance(self._tier.name, not error, error=error, is_peer=is_peer)
        return await asyncio.shield(self._scan)

    async def sync(self) -> str | None:
        """Merge the two logs. Returns what kept the tier from taking the pool's."""
        async with self._syncing:
            self._changed.clear()
            self._wrapped.health.awaits_clears |= bool(self._record and not self._record.was_read)
            ours = self._pool.namespaces.clears
            try:
                theirs, refusal = await in_thread(lambda: self._swap(ours))
            except Exception as error:
                fault = str(error) if isinstance(error, TierError) else repr(error)
                if self._record:
                    self._wrapped.health.awaits_clears = True
                    self._wrapped.fail(fault)
                return fault
            is_current = ours is self._pool.namespaces.clears  # If not, another sync follows.
            self._pool.learn_clears(theirs)
            self._wrapped.health.awaits_clears = False
            # Of the pools that share a tier, the one that brings it the news scans it.
            scans = self._must_scan or (ours | theirs != theirs and ours != self._scanned_for)
            if self._record and is_current and (scans or self._dropped):
                dropped, self._dropped, self._must_scan = self._dropped, [], False
                self._deletion = spawn(self._delete(self._deletion, dropped, scans))
                if scans:
                    self._scan, self._scanned_for = self._deletion, ours
            return refusal

    def _note_clear(self, dropped: list[Entry]) -> None:
        self._dropped += dropped if self._record else ()
        self._changed.set()

    def _swap(self, ours: ClearLog) -> tuple[ClearLog, str | None]:
        if self._record is None:
            return ClearLog.decode(self._tier.swap_clears(ours.encode(), TIMEOUT_S)), None
        theirs = self._record.read()
        return theirs, self._record.write(ours | theirs)

    async def _delete(
        self, earlier: asyncio.Task[TierClearance] | None, dropped: list[Entry], scans: bool
    ) -> TierClearance:
        """What was in memory is deleted by name, unless a scan has found it. No scan can tell
        whose the first release's records are."""
        log, name = self._pool.namespaces.clears, self._tier.name

        def is_cleared(header: bytes) -> bool:
            origin = origin_in(header)
            return origin is not None and origin.cleared_at_ns < log.cleared_at_ns(origin.namespace)

        def work() -> int | None:
            deleted = None
            try:
                deleted = self._tier.delete_where(is_cleared)
            finally:
                for ids in _batches([e for e in dropped if deleted is None or not e.stored_at]):
                    self._tier.discard(ids, TIMEOUT_S)
            return deleted

        if earlier:
            await earlier
        if not scans:  # In turn with the writes, since an engine may store these keys again.
            for ids in _batches(dropped):
                await self._wrapped.discard(ids)
            return TierClearance(name, True)
        await self._wrapped.let_writes_pass()
        try:
            return TierClearance(name, True, await in_thread(work))
        except Exception as error:
            logger.warning("%s: cleared records were not deleted: %a", name, str(error))
            return TierClearance(name, True, error=str(error))


def _batches(entries: Sequence[Entry]) -> Iterator[list[RecordId]]:
    for start in range(0, len(entries), BATCH_ENTRIES):
        yield [r.id for entry in entries[start : start + BATCH_ENTRIES] for r in records_of(entry)]
