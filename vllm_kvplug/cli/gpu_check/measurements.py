"""What copies and pinning cost the engine."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from vllm_kvplug.cli.bench.copy_cases import CopyCase, Workload
from vllm_kvplug.cli.gpu_check.machine import Machine
from vllm_kvplug.daemon.backing import Backing
from vllm_kvplug.errors import KVPlugError
from vllm_kvplug.projection.kinds import FullAttention
from vllm_kvplug.projection.layout import Plane
from vllm_kvplug.shm.linux import MADV_POPULATE_WRITE, madvise
from vllm_kvplug.shm.memory import PoolMemory, create_memory
from vllm_kvplug.transfer.copier import Copier
from vllm_kvplug.transfer.driver import Driver
from vllm_kvplug.transfer.pins import PinnedPool

ROUNDS, STEPS = 5, 40
_PIN_TIMEOUT_S = 25.0


def pool_memory(size_bytes: int) -> PoolMemory:
    """Backed and mapped as a running pool's is: huge pages change the cost of pins and copies."""
    memory = create_memory(size_bytes)
    Backing(memory, huge_pages=True, numa_nodes=None).fill(on_short=lambda _: None)
    if memory.backed_bytes < memory.size_bytes:
        raise KVPlugError("the host has too little free memory for this measurement")
    madvise(memory.address, memory.size_bytes, MADV_POPULATE_WRITE)
    return memory


def scattered_runs(run_bytes: int) -> CopyCase:
    plane = Plane(0, 0, run_bytes, run_bytes // 16)
    return CopyCase(f"runs of {run_bytes >> 10} KiB", FullAttention(16), 256, 8, (plane,))


def decode_slowdown(
    copier: Copier, case: CopyCase, size_bytes: int, machine: Machine
) -> dict[str, float]:
    """Alternate between decode steps alone, and steps while another thread stores nonstop."""
    workload, step = Workload(case, size_bytes, machine.device), machine.decode_step()
    memory, copies = pool_memory(workload.pool_bytes), workload.copies()
    copier.prepare(memory)
    alone, storing, stop = [], [], threading.Event()

    def store_until_stopped() -> None:
        while not stop.is_set():
            copier.store(memory, copies)

    with ThreadPoolExecutor(1) as thread:
        for _ in range(ROUNDS):
            alone += [_seconds(step) for _ in range(STEPS)]
            stop.clear()
            stores = thread.submit(store_until_stopped)
            try:
                storing += [_seconds(step) for _ in range(STEPS)]
            finally:
                stop.set()
            stores.result()
    alone_s, storing_s = statistics.median(alone), statistics.median(storing)
    return {
        "step_ms": 1e3 * alone_s,
        "slowdown": storing_s / alone_s - 1,
        "slowest_step_ms": 1e3 * max(storing),
    }


def pinning_cost(driver: Driver, size_bytes: int, paced: bool) -> dict[str, float]:
    """Pin a pool while this thread launches small kernels, as an engine does."""
    memory, counter = pool_memory(size_bytes), torch.zeros(1, device=driver.device)

    def launch() -> object:
        return counter.add_(1).item()

    idle = [_seconds(launch) for _ in range(1000)][1:]
    spare_bytes, started = driver.spare_bytes(), time.perf_counter()
    pool, launches = PinnedPool(driver, memory, paced), [_seconds(launch)]
    while not pool.is_settled and time.perf_counter() - started < _PIN_TIMEOUT_S:
        launches.append(_seconds(launch))
    figures = {
        "pool_bytes": memory.size_bytes,
        "pinned_bytes": pool.pinned_bytes,
        "seconds": time.perf_counter() - started,
        "gpu_bytes": spare_bytes - driver.spare_bytes(),
        "launch_ms": 1e3 * statistics.median(idle),
        "mean_launch_ms_while_pinning": 1e3 * statistics.mean(launches),
        "slowest_launch_ms_while_pinning": 1e3 * max(launches),
    }
    del memory
    pool.thread.join()
    return figures


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
