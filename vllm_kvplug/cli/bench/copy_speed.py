"""Times a copier against one contiguous copy of as many bytes, and checks what it copied."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from vllm_kvplug.cli.bench.copy_cases import CopyCase, Workload
from vllm_kvplug.errors import KVPlugError
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory, backed_memory, create_memory
from vllm_kvplug.transfer.copier import Copier
from vllm_kvplug.transfer.plain import PlainCopier

MIN_BYTES = 256 << 20
ROUNDS = 9


class CopySpeed(NamedTuple):
    """Medians. A ratio of 1 is the speed of the contiguous copy."""

    case: str
    size_bytes: int
    store_gb_per_s: float
    load_gb_per_s: float
    store_vs_memcpy: float
    load_vs_memcpy: float


def measure(
    case: CopyCase,
    copier: Copier,
    device: torch.device,
    min_bytes: int = MIN_BYTES,
    allocate: Callable[[int], PoolMemory] = backed_memory,
) -> CopySpeed:
    workload = Workload(case, min_bytes, device)
    memory, copies = allocate(workload.pool_bytes), workload.copies()
    verify(copier, workload, memory)
    memcpy_out, memcpy_in = _memcpy(workload.size_bytes, device)
    seconds = alternate(
        {
            "memcpy out": memcpy_out,
            "store": lambda: copier.store(memory, copies),
            "memcpy in": memcpy_in,
            "load": lambda: copier.load(memory, copies),
        }
    )
    return CopySpeed(
        case.name,
        workload.size_bytes,
        round(workload.size_bytes / statistics.median(seconds["store"]) / 1e9, 2),
        round(workload.size_bytes / statistics.median(seconds["load"]) / 1e9, 2),
        round(statistics.median(speedups(seconds["store"], seconds["memcpy out"])), 3),
        round(statistics.median(speedups(seconds["load"], seconds["memcpy in"])), 3),
    )


def alternate(jobs: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """The seconds that each job took in each round, after one round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + ROUNDS):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def speedups(seconds: list[float], other_seconds: list[float]) -> list[float]:
    """Round by round, so that a noisy moment slows both sides."""
    return [theirs / ours for ours, theirs in zip(seconds, other_seconds, strict=True)]


def verify(copier: Copier, workload: Workload, memory: PoolMemory) -> None:
    """Compare a store, and a load into zeroed pages, with what plain torch copies."""
    copies, buffers = workload.copies(), workload.pages.buffers
    plain, expected = PlainCopier(buffers[0].device), create_memory(memory.size_bytes)
    plain.store(expected, copies, plain.mark())
    copier.prepare(memory)
    copier.store(memory, copies, copier.mark())
    stored_right = _tensor(memory).equal(_tensor(expected))
    for buffer in buffers:
        buffer.zero_()
    copier.load(memory, copies, after=copier.mark())
    plain.store(memory, copies, plain.mark())
    if not (stored_right and _tensor(memory).equal(_tensor(expected))):
        raise KVPlugError(f"wrong bytes were copied for {workload.pages.layout.name}")


def _memcpy(size_bytes: int, device: torch.device) -> tuple[Callable[[], object], ...]:
    """One copy out of the device's memory, and one back in."""
    paged = torch.ones(size_bytes + PAGE_BYTES, dtype=torch.uint8, device=device)
    # Page-aligned, like the pool. At other offsets in a page, memcpy can be 3 times slower.
    paged = paged.narrow(0, -paged.data_ptr() % PAGE_BYTES, size_bytes)
    if device.type == "cpu":
        memory = create_memory(size_bytes + PAGE_BYTES)
        return (
            lambda: ctypes.memmove(memory.address, paged.data_ptr(), size_bytes),
            lambda: ctypes.memmove(paged.data_ptr(), memory.address, size_bytes),
        )
    pinned = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
    return lambda: pinned.copy_(paged), lambda: paged.copy_(pinned)  # Both wait for the bytes.


def _tensor(memory: PoolMemory) -> torch.Tensor:
    return torch.frombuffer(memory.view, dtype=torch.int64)
