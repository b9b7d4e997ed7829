"""Times a tier through a private pool, beside plain files that hold the same bytes."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from vllm_kvplug.config.urls import TierSpec
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.prefix.queries import Fetch, Fetched
from vllm_kvplug.shm.memory import PAGE_BYTES, SEGMENT_BYTES, PoolMemory, create_memory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.shm.slots import slot_bytes
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.manager import TierManager
from vllm_kvplug.storage.tier import RecordId, Tier

_LABEL = "bench"
_PATIENCE_S = 600.0


class Speeds(NamedTuple):
    """Medians over the rounds. A ratio is taken within each round."""

    tier: str
    record_bytes: int
    records: int
    put_gb_per_s: float
    file_write_gb_per_s: float
    put_vs_file: float
    get_gb_per_s: float
    file_read_gb_per_s: float
    get_vs_file: float
    idle_load_seconds: float
    """To load a quarter of the records."""
    busy_load_seconds: float
    """The same, with all of them queued to be written."""
    busy_vs_idle: float


class Seconds(NamedTuple):
    """What each step of one round took. `write` and `read` are of the plain files."""

    put: float
    write: float
    get: float
    read: float
    idle: float
    busy: float


def pool_bytes(record_bytes: int, records: int) -> int:
    size_bytes = slot_bytes(record_bytes) * (records + _quarter(records))
    return size_bytes + PAGE_BYTES * (2 + size_bytes // SEGMENT_BYTES)


def measure(spec: TierSpec, folder: Path, record_bytes: int, records: int, rounds: int) -> Speeds:
    name, timed = time_rounds(spec, folder, record_bytes, records, rounds)
    seconds = Seconds(*map(median, zip(*timed, strict=True)))
    gigabytes = record_bytes * records / 1e9
    return Speeds(
        name,
        record_bytes,
        records,
        put_gb_per_s=gigabytes / seconds.put,
        file_write_gb_per_s=gigabytes / seconds.write,
        put_vs_file=median(one.write / one.put for one in timed),
        get_gb_per_s=gigabytes / seconds.get,
        file_read_gb_per_s=gigabytes / seconds.read,
        get_vs_file=median(one.read / one.get for one in timed),
        idle_load_seconds=seconds.idle,
        busy_load_seconds=seconds.busy,
        busy_vs_idle=median(one.busy / one.idle for one in timed),
    )


def time_rounds(
    spec: TierSpec, folder: Path, record_bytes: int, records: int, rounds: int
) -> tuple[str, list[Seconds]]:
    """The tier's name and the rounds. Plain files go in `folder`. Nothing is left behind."""
    memory = create_memory(pool_bytes(record_bytes, records))
    with closing(open_tier(spec, memory)) as tier:
        if not tier.writable:
            raise ConfigError(f"{tier.name} cannot be written to")
        bench = _Bench(tier, memory, record_bytes, records)
        try:
            with TemporaryDirectory(prefix="kvplug-bench-", dir=folder) as files:
                return tier.name, [asyncio.run(bench.round(Path(files))) for _ in range(rounds)]
        except OSError as error:
            raise ConfigError(f"cannot use files in {str(folder)!r}: {error.strerror}") from None


class _Bench:
    def __init__(self, tier: Tier, memory: PoolMemory, record_bytes: int, records: int) -> None:
        self._tier = tier
        self._memory = memory
        self._scope = Scope("bench", 1, (Part(_LABEL, record_bytes),), needs_point=False)
        self._records = records
        self._seconds: dict[str, float] = {}
        np.random.default_rng().random(out=np.frombuffer(memory.view, np.float64))

    async def round(self, files: Path) -> Seconds:
        first, second = (
            [Key(os.urandom(KEY_BYTES)) for _ in range(1 + self._records)] for _ in range(2)
        )
        quarter = first[: 1 + _quarter(self._records)]
        try:
            self._empty_pool()
            slots = self._store(first)
            with self._timed("put"):
                await self._drain()
            self._use_files(files, slots)
            for step, chain in (("get", first), ("idle", quarter)):
                self._empty_pool()
                await self._load(step, chain)
            self._empty_pool()
            self._store(second)
            await asyncio.sleep(0.002)  # Until the first write is well under way.
            await self._load("busy", quarter)
        finally:
            self._tier.discard([RecordId(key, _LABEL) for key in first + second], _PATIENCE_S)
        return Seconds(**self._seconds)

    def _empty_pool(self) -> None:
        pool = Pool(self._memory.size_bytes)
        self._tiering = TierManager(pool, self._memory, [self._tier])
        self._session = Session(pool, self._scope)

    def _store(self, chain: list[Key]) -> list[list[memoryview]]:
        """Commit slots with the random bytes that they hold."""
        granted = self._session.reserve(chain, 0, [], [0])
        granted.commit()
        view = self._memory.view
        return [
            [view[e.offset_bytes :][: e.length_bytes] for e in s.extents] for s in granted.chunks
        ]

    def _use_files(self, files: Path, slots: list[list[memoryview]]) -> None:
        paths = [files / str(number) for number in range(len(slots))]
        for step, mode, move in (("write", "wb", os.writev), ("read", "rb", os.readv)):
            with self._timed(step):
                for path, slot in zip(paths, slots, strict=True):
                    with path.open(mode, buffering=0) as file:
                        move(file.fileno(), slot)
        for path in paths:
            path.unlink()

    async def _load(self, step: str, chain: list[Key]) -> None:
        with self._timed(step):
            fetched = await self._tiering.answer(self._scope, Fetch(chain, None, _PATIENCE_S))
        await self._drain()
        if not isinstance(fetched, Fetched) or fetched.resident_chunks != len(chain) - 1:
            raise TierError(f"{self._tier.name} did not return every record: is it too small?")

    async def _drain(self) -> None:
        await self._tiering.drain(_PATIENCE_S)
        figures = self._tiering.stats()[self._tier.name]
        if figures["pending_writes"] or figures["dropped_writes"]:
            raise TierError(f"{self._tier.name} did not take every record")

    @contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        started_at = time.perf_counter()
        yield
        self._seconds[step] = time.perf_counter() - started_at


def _quarter(records: int) -> int:
    return -(-records // 4)
