"""Makes entries resident by reading them from tiers, a batch at a time, into their slots."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Fetch
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.storage.admission import ReadQueue
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.bandwidth import ReadMeter
from vllm_kvplug.storage.entry_records import records_of
from vllm_kvplug.storage.load import TierLoad
from vllm_kvplug.storage.record import Verdict
from vllm_kvplug.storage.tasks import spawn
from vllm_kvplug.storage.tier import Origin, Record


class Loader:
    def __init__(self, pool: Pool, tiers: Sequence[AsyncTier]) -> None:
        self._pool, self._tiers = pool, tiers
        self._queues = {tier: ReadQueue() for tier in tiers}
        self._loads: dict[tuple[Scope, Key], tuple[TierLoad, AsyncTier]] = {}
        """By the last key that each wants, with the tier in whose queue it waits."""
        self._reading: set[Entry] = set()
        self.delivered: dict[AsyncTier, set[Entry]] = {tier: set() for tier in tiers}
        """Entries that came whole from a tier, until they are resident. Its writer skips them."""

    async def fetch(self, scope: Scope, query: Fetch, tier: AsyncTier) -> tuple[str | None, bool]:
        """Wait for a load, which is expected to read from `tier`, for up to `query.wait_s`.

        Returns the last tier that supplied bytes, and whether the load is worth waiting for again.
        """
        name = scope, query.point.key if query.point else query.chain[-1]
        if name not in self._loads:
            load = TierLoad(self._pool, scope, query)
            try:
                load.advance(self._reading)
            except Exception:
                load.close()
                raise
            self._loads[name] = load, tier
        load, tier = self._loads[name]
        load.due_at = max(load.due_at, time.monotonic() + max(query.wait_s, query.recompute_s))
        load.settled.clear()
        self._schedule()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(load.settled.wait(), query.wait_s)
        last = next((each.name for each in reversed(self._tiers) if each in load.suppliers), None)
        queue = self._queues[tier]
        is_late = load.settled.is_set() or (load.next_key and load not in queue.admitted)
        return last, not is_late and queue.meter.is_moving

    def _schedule(self, suppliers: Sequence[AsyncTier] = ()) -> None:
        """Call when a load is wanted, and when `suppliers` have delivered a batch."""
        self._advance(suppliers)
        for tier, queue in self._queues.items():
            for load in queue.admit([load for load, its in self._loads.values() if its is tier]):
                while load.next_key and queue.has_room:
                    self._start_batch(load, queue.meter)
        loads = len(self._loads)
        self._advance(())
        if len(self._loads) < loads:  # One ended with no batch in flight to wake the others.
            asyncio.get_running_loop().call_soon(self._schedule)

    def _advance(self, suppliers: Sequence[AsyncTier]) -> None:
        for name, (load, _) in list(self._loads.items()):
            arrived = load.arrived_entries
            if not load.advance(self._reading):
                self._loads.pop(name)[0].close()
            if load.arrived_entries > arrived:
                load.suppliers.update(suppliers)

    def _start_batch(self, load: TierLoad, meter: ReadMeter) -> None:
        load.advance(self._reading)  # The load before it may just have reserved the same chunks.
        if (key := load.next_key) is None:
            return
        reservation = load.reserve_batch()
        wanted = {r: entry for entry, parts in reservation.writes for r in records_of(entry, parts)}
        self._reading.update(wanted.values())
        load.advance(self._reading)
        if load.next_key == key:  # The pool has no room, or an engine is storing that entry.
            load.cut_short()
        if not wanted:
            reservation.release()
            return
        load.batches_started += 1
        meter.start(_size_bytes(wanted))
        spawn(self._read(load, meter, reservation, wanted))

    async def _read(
        self, load: TierLoad, meter: ReadMeter, reservation: Lease, wanted: dict[Record, Entry]
    ) -> None:
        """Each record comes from the first tier that has a valid copy."""
        size_bytes, entries, suppliers = _size_bytes(wanted), set(wanted.values()), []
        untouched = set(entries)
        for tier in self._tiers:
            if wanted and tier.health.usable:
                read = await self._read_from(tier, load, wanted)
                self.delivered[tier] |= (read & untouched).difference(wanted.values())
                untouched -= read
                suppliers += [tier] if read else []
        self._reading -= entries
        reservation.commit(failed=set(wanted.values()))
        for delivered in self.delivered.values():
            delivered -= entries
        meter.end(size_bytes, size_bytes - _size_bytes(wanted))
        load.batches_done += 1
        load.suppliers.update(suppliers)
        self._schedule(suppliers)

    async def _read_from(
        self, tier: AsyncTier, load: TierLoad, wanted: dict[Record, Entry]
    ) -> set[Entry]:
        """Takes the records that arrive out of `wanted`, and returns their entries."""
        clears, expired_up_to = self._pool.namespaces.clears, self._pool.retention.expired_up_to

        def is_stale(record: Record, origin: Origin) -> bool:
            cleared_at_ns = max(record.origin.cleared_at_ns, clears.cleared_at_ns(origin.namespace))
            return origin.cleared_at_ns < cleared_at_ns or origin.stored_at <= expired_up_to

        records, read, stale = list(wanted), set(), []
        for record, result in zip(records, await tier.read(records, is_stale), strict=True):
            if isinstance(result, Origin):
                read.add(entry := wanted.pop(record))
                entry.stored_at = min(entry.stored_at, result.stored_at)
            elif result is Verdict.STALE:
                stale.append(wanted[record])
        if stale:  # What follows is stale too, and would keep fresh records from being written.
            ids = [record.id for entry in dict.fromkeys(stale) for record in records_of(entry)]
            spawn(tier.discard(ids + load.ids_after(stale[-1])))
        return read


def _size_bytes(records: dict[Record, Entry]) -> int:
    return sum(record.size_bytes for record in records)
