"""One tier as the pool's thread sees it: calls that do not block, health, and figures."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from vllm_kvplug.errors import TierError
from vllm_kvplug.storage.record import Verdict, check, seal
from vllm_kvplug.storage.tier import PROBE, Record, RecordId, Tier

logger = logging.getLogger(__name__)
T = TypeVar("T")

ASK_TIMEOUT_S = 5.0
_STALLED_S = 1.0
_SLOWEST_BYTES_PER_S = 4 << 20
_FIRST_REST_S, _LONGEST_REST_S, _FORGET_S = 0.25, 10.0, 60.0
_WRITES_YIELD_S = 0.5
_tasks: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that goes on even if nobody waits for it."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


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
    writes: int = 0
    write_seconds: float = 0.0
    written_bytes: int = 0
    dropped_writes: int = 0
    errors: int = 0


class Backoff:
    """Rests that double while faults keep coming. Only the first of such a run is logged."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rest_s = _FIRST_REST_S
        self._faulted_at = -float("inf")

    def note(self, fault: str) -> None:
        now = time.monotonic()
        if now - self._faulted_at > _FORGET_S:
            self._rest_s = _FIRST_REST_S
            logger.warning("%s: %s; it will be tried again", self._name, ascii(fault)[1:-1])
        self._faulted_at = now

    async def rest(self) -> None:
        await asyncio.sleep(self._rest_s)
        self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)


class Link:
    """No method raises: a fault is a miss, and takes the tier out of use until a probe passes."""

    def __init__(self, tier: Tier, view: memoryview) -> None:
        self.tier = tier
        self.stats = TierStats()
        self.up = asyncio.Event()
        self.up.set()
        self._view = view
        self._backoff = Backoff(tier.name)
        self._ask_lane, self._read_lane = asyncio.Semaphore(4), asyncio.Semaphore(4)
        self._write_lane = asyncio.Semaphore(1)
        self._late_at: dict[object, float] = {}
        self._reading = 0
        self._no_reads = asyncio.Event()
        self._no_reads.set()

    @property
    def usable(self) -> bool:
        """Lookups also pass over a tier that is sitting on a call, long before that call fails."""
        return self.up.is_set() and not self._stalled()

    async def exists(self, ids: Sequence[RecordId]) -> list[bool]:
        started_at = time.monotonic()
        found = await self._ask(ids) if self.up.is_set() else None
        self.stats.asks += 1
        self.stats.ask_seconds += time.monotonic() - started_at
        return found or [False] * len(ids)

    async def read(self, records: Sequence[Record]) -> list[bool]:
        """Which records are now in memory, and sound. Damaged ones are removed from the tier."""

        def work() -> list[Verdict | None]:
            read = zip(records, self.tier.get(records, timeout_s), strict=True)
            verdicts = {record: check(self._view, record) if ok else None for record, ok in read}
            if damaged := [r.id for r, verdict in verdicts.items() if verdict is Verdict.DAMAGED]:
                with contextlib.suppress(TierError):
                    self.tier.discard(damaged, ASK_TIMEOUT_S)
            return list(verdicts.values())

        stats, started_at, timeout_s = self.stats, time.monotonic(), _timeout_s(records)
        self._reading += 1
        self._no_reads.clear()
        verdicts = await self._call(self._read_lane, work, timeout_s) or [None] * len(records)
        self._reading -= 1
        if not self._reading:
            self._no_reads.set()
        sound = [verdict is Verdict.SOUND for verdict in verdicts]
        stats.reads += 1
        stats.read_seconds += time.monotonic() - started_at
        stats.read_bytes += sum(r.size_bytes for r, ok in zip(records, sound, strict=True) if ok)
        stats.hits += sum(sound)
        stats.misses += len(records) - sum(sound)
        stats.damaged_records += verdicts.count(Verdict.DAMAGED)
        stats.newer_records += verdicts.count(Verdict.NEWER)
        return sound

    async def let_reads_pass(self) -> None:
        """Loads go first, though not for so long that nothing is ever written."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WRITES_YIELD_S):
                while self._reading:
                    await self._no_reads.wait()

    async def write(self, records: Sequence[Record], markers: Sequence[Record]) -> bool:
        """Write those that the tier lacks, markers last. Whether it now has them all."""

        def work() -> int | None:
            every = [*records, *markers]
            found = self.tier.exists([record.id for record in every], ASK_TIMEOUT_S)
            absent = {record for record, there in zip(every, found, strict=True) if not there}
            for record in absent.intersection(records):
                seal(self._view, record)
            for group in (records, markers):
                wanted = [record for record in group if record in absent]
                if wanted and not all(self.tier.put(wanted, timeout_s)):
                    return None
            return sum(record.size_bytes for record in absent)

        started_at, timeout_s = time.monotonic(), _timeout_s(records)
        written_bytes = await self._call(self._write_lane, work, timeout_s)
        self.stats.writes += 1
        self.stats.write_seconds += time.monotonic() - started_at
        self.stats.written_bytes += written_bytes or 0
        return written_bytes is not None

    async def _ask(self, ids: Sequence[RecordId], probing: bool = False) -> list[bool] | None:
        def work() -> list[bool]:
            return self.tier.exists(ids, ASK_TIMEOUT_S)

        return await self._call(self._ask_lane, work, _STALLED_S, probing)

    async def _call(
        self, lane: asyncio.Semaphore, work: Callable[[], T], due_s: float, probing: bool = False
    ) -> T | None:
        """None on a fault. It ends only when `work` does, which may be using the pool's memory.

        A caller that gives up leaves the queue, but work that has begun keeps its lane.
        """
        await lane.acquire()
        running = spawn(self._run(work, due_s, probing))
        running.add_done_callback(lambda _: lane.release())
        return await asyncio.shield(running)

    async def _run(self, work: Callable[[], T], due_s: float, probing: bool) -> T | None:
        if not (self.up.is_set() or probing):
            return None
        call = _in_thread(work)
        self._late_at[call] = time.monotonic() + due_s
        try:
            if not (await asyncio.wait([call], timeout=due_s + 2 * ASK_TIMEOUT_S))[0]:
                self._fail("does not answer")
            return await call
        except Exception as error:
            self._fail(str(error) if isinstance(error, TierError) else repr(error))
            return None
        finally:
            del self._late_at[call]

    def _stalled(self) -> bool:
        return min(self._late_at.values(), default=float("inf")) < time.monotonic()

    def _fail(self, fault: str) -> None:
        self.stats.errors += 1
        self._backoff.note(fault)
        if self.up.is_set():
            self.up.clear()
            spawn(self._recover())

    async def _recover(self) -> None:
        while not self.up.is_set():
            await self._backoff.rest()
            if not self._stalled() and await self._ask([PROBE], probing=True):
                self.up.set()


def _timeout_s(records: Sequence[Record]) -> float:
    return ASK_TIMEOUT_S + sum(record.size_bytes for record in records) / _SLOWEST_BYTES_PER_S


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's threads, this one cannot keep a stopped pool alive by hanging."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    try:
        threading.Thread(target=run, name="tier", daemon=True).start()
    except RuntimeError as error:  # At the limit of threads.
        future.set_exception(error)
    return asyncio.wrap_future(future)
