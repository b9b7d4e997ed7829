"""Times a tier through a private pool, and plain files that hold the same bytes."""

import asyncio
import os
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm_kvplug.cli.bench import private_pool as private
from vllm_kvplug.config.urls import TierSpec
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.tier import RecordId, Tier


def time_rounds(
    spec: TierSpec, folder: Path, record_bytes: int, records: int, rounds: int
) -> tuple[str, list[dict[str, float]]]:
    """The tier's name, and each round's seconds per step. Leaves no record or file behind."""
    memory = private.random_memory(record_bytes, records)
    with closing(open_tier(spec, memory)) as tier:
        if not tier.writable:
            raise ConfigError(f"{tier.name} cannot be written to")
        try:
            with TemporaryDirectory(prefix="kvplug-bench-", dir=folder) as files:
                arguments = tier, memory, Path(files), record_bytes, records
                return tier.name, [asyncio.run(_time_round(*arguments)) for _ in range(rounds)]
        except OSError as error:
            raise ConfigError(f"cannot use files in {str(folder)!r}: {error.strerror}") from None


async def _time_round(
    tier: Tier, memory: PoolMemory, folder: Path, record_bytes: int, records: int
) -> dict[str, float]:
    def empty_pool() -> private.TieredPool:
        return private.TieredPool(memory, record_bytes, tier)

    first, second = private.random_chain(records), private.random_chain(records)
    quarter = first[: 1 + private.quarter(records)]
    try:
        pool = empty_pool()
        slots = pool.store(first)
        seconds = {"put": await pool.drain()}
        seconds |= _time_files(folder, [private.views(memory, slot) for slot in slots])
        seconds["get"] = await empty_pool().load(first)
        seconds["idle_load"] = await empty_pool().load(quarter)
        pool = empty_pool()
        pool.store(second)
        await asyncio.sleep(0.002)  # Until the first write is well under way.
        return seconds | {"busy_load": await pool.load(quarter)}
    finally:
        tier.discard([RecordId(key, private.LABEL) for key in first + second], private.TIMEOUT_S)


def _time_files(folder: Path, slots: list[list[memoryview]]) -> dict[str, float]:
    paths, seconds = [folder / str(number) for number in range(len(slots))], {}
    for step, mode, move in (("file_write", "wb", os.writev), ("file_read", "rb", os.readv)):
        started_at = time.perf_counter()
        for path, slot in zip(paths, slots, strict=True):
            with path.open(mode, buffering=0) as file:
                move(file.fileno(), slot)
        seconds[step] = time.perf_counter() - started_at
    for path in paths:
        path.unlink()
    return seconds
