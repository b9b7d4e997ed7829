"""Makes a tier's blocking calls from the pool's event loop, and checks the records read."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import Struct

from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.health import TierHealth
from vllm_kvplug.storage.record import Verdict, check, origin_of, seal
from vllm_kvplug.storage.tasks import in_thread, spawn
from vllm_kvplug.storage.tier import PROBE, Origin, Record, RecordId, Tier

T = TypeVar("T")

ASK_TIMEOUT_S = 5.0
_STALLED_S = 1.0
_SLOWEST_BYTES_PER_S = 4 << 20
_WRITES_YIELD_S = 0.5
_SLOWEST_DISCARD_S = 0.05


class TierStats(Struct):
    """Totals since the pool started. The field names are those of `kvplug stats --json`."""

    asks: int = 0
    ask_seconds: float = 0.0
    reads: int = 0
    read_seconds: float = 0.0
    read_bytes: int = 0
    hits: int = 0
    misses: int = 0
    damaged_records: int = 0
    newer_records: int = 0
    stale_records: int = 0
    writes: int = 0
    write_seconds: float = 0.0
    written_bytes: int = 0
    dropped_writes: int = 0
    errors: int = 0


class AsyncTier:
    """No method raises: a fault is a miss."""

    def __init__(self, tier: Tier, view: memoryview) -> None:
        self.name, self._tier = tier.name, tier
        self.stats = TierStats()
        self.health = TierHealth(tier.name, lambda: self._ask([PROBE], probing=True))
        self._view = view
        self._ask_limit, self._read_limit = asyncio.Semaphore(4), asyncio.Semaphore(4)
        self._write_limit = asyncio.Semaphore(1)
        self._reading = 0
        self._no_reads = asyncio.Event()
        self._no_reads.set()

    @property
    def refusal(self) -> str:
        return self._tier.refusal

    async def exists(self, ids: Sequence[RecordId]) -> list[bool]:
        started_at = time.monotonic()
        found = await self._ask(ids) if self.health.up.is_set() else None
        self.stats.asks += 1
        self.stats.ask_seconds += time.monotonic() - started_at
        return found or [False] * len(ids)

    async def read(
        self, records: Sequence[Record], is_stale: Callable[[Record, Origin], bool]
    ) -> list[Origin | Verdict | None]:
        """For each record, its origin if it is now in memory and valid; None if it is absent.

        Damaged ones are removed from the tier.
        """

        def judge(record: Record) -> Origin | Verdict:
            if (verdict := check(self._view, record)) is not Verdict.VALID:
                return verdict
            origin = origin_of(self._view, record)
            return Verdict.STALE if is_stale(record, origin) else origin

        def work() -> list[Origin | Verdict | None]:
            read = zip(records, self._tier.get_each(records, timeout_s), strict=True)
            verdicts = {record: judge(record) if ok else None for record, ok in read}
            if damaged := [r.id for r, verdict in verdicts.items() if verdict is Verdict.DAMAGED]:
                self._try_discard(damaged, ASK_TIMEOUT_S)
            return list(verdicts.values())

        stats, started_at, timeout_s = self.stats, time.monotonic(), _timeout_s(records)
        self._reading += 1
        self._no_reads.clear()
        verdicts = await self._call(self._read_limit, work, timeout_s) or [None] * len(records)
        self._reading -= 1
        if not self._reading:
            self._no_reads.set()
        valid = [isinstance(verdict, Origin) for verdict in verdicts]
        stats.reads += 1
        stats.read_seconds += time.monotonic() - started_at
        stats.read_bytes += sum(r.size_bytes for r, ok in zip(records, valid, strict=True) if ok)
        stats.hits += sum(valid)
        stats.misses += len(records) - sum(valid)
        stats.damaged_records += verdicts.count(Verdict.DAMAGED)
        stats.newer_records += verdicts.count(Verdict.NEWER)
        stats.stale_records += verdicts.count(Verdict.STALE)
        return verdicts

    async def discard(self, ids: Sequence[RecordId]) -> None:
        """In turn with the writes, so that a later one finds these records absent."""
        timeout_s = ASK_TIMEOUT_S + len(ids) * _SLOWEST_DISCARD_S
        await self._call(self._write_limit, lambda: self._try_discard(ids, timeout_s), timeout_s)

    async def let_writes_pass(self) -> None:
        """Wait for the writes that have been started."""
        async with self._write_limit:
            pass

    async def end_hand_over(self, key: Key) -> None:
        def work() -> None:
            self._tier.end_hand_over(key, ASK_TIMEOUT_S)

        await self._call(self._ask_limit, work, _STALLED_S)

    async def let_reads_pass(self) -> None:
        """Wait for running reads to end, but only briefly, so that writes are never starved."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WRITES_YIELD_S):
                while self._reading:
                    await self._no_reads.wait()

    async def write(self, records: Sequence[Record], markers: Sequence[Record]) -> bool:
        """Write those that the tier lacks, markers last. Whether it now has them all."""

        def work() -> int | None:
            every = [*records, *markers]
            found = self._tier.exists([record.id for record in every], ASK_TIMEOUT_S)
            absent = {record for record, there in zip(every, found, strict=True) if not there}
            for record in absent.intersection(records):
                seal(self._view, record)
            for group in (records, markers):
                wanted = [record for record in group if record in absent]
                if wanted and not all(self._tier.put(wanted, timeout_s)):
                    return None
            return sum(record.size_bytes for record in absent)

        started_at, timeout_s = time.monotonic(), _timeout_s(records)
        written_bytes = await self._call(self._write_limit, work, timeout_s)
        self.stats.writes += 1
        self.stats.write_seconds += time.monotonic() - started_at
        self.stats.written_bytes += written_bytes or 0
        return written_bytes is not None

    def _try_discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        with contextlib.suppress(TierError):  # A read-only tier can still be read.
            self._tier.discard(ids, timeout_s)

    async def _ask(self, ids: Sequence[RecordId], probing: bool = False) -> list[bool] | None:
        def work() -> list[bool]:
            return self._tier.exists(ids, ASK_TIMEOUT_S)

        return await self._call(self._ask_limit, work, _STALLED_S, probing)

    async def _call(
        self, limit: asyncio.Semaphore, work: Callable[[], T], due_s: float, probing: bool = False
    ) -> T | None:
        """None on a fault. It ends only when `work` does, which may be using the pool's memory.

        A caller that gives up leaves the queue, but running work still counts against `limit`.
        """
        await limit.acquire()
        running = spawn(self._run(work, due_s, probing))
        running.add_done_callback(lambda _: limit.release())
        return await asyncio.shield(running)

    async def _run(self, work: Callable[[], T], due_s: float, probing: bool) -> T | None:
        if not (self.health.up.is_set() or probing):
            return None
        call = in_thread(work)
        self.health.due_at[call] = time.monotonic() + due_s
        try:
            if not (await asyncio.wait([call], timeout=due_s + 2 * ASK_TIMEOUT_S))[0]:
                self.fail("does not answer")
            return await call
        except Exception as error:
            self.fail(str(error) if isinstance(error, TierError) else repr(error))
            return None
        finally:
            del self.health.due_at[call]

    def fail(self, fault: str) -> None:
        self.stats.errors += 1
        self.health.fail(fault)


def _timeout_s(records: Sequence[Record]) -> float:
    return ASK_TIMEOUT_S + sum(record.size_bytes for record in records) / _SLOWEST_BYTES_PER_S
