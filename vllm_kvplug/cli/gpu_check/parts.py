"""The parts of the GPU check: `python -m vllm_kvplug.cli.gpu_check.parts PART SOCKET RESULTS`."""

import logging.handlers
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from vllm_kvplug.cli.bench.copy_cases import CASES, KIMI_K3, LLAMA_70B, QWEN_STATE, CopyCase
from vllm_kvplug.cli.bench.copy_speed import measure
from vllm_kvplug.cli.gpu_check.correctness import check_bytes, check_capture, check_order
from vllm_kvplug.cli.gpu_check.machine import Machine
from vllm_kvplug.cli.gpu_check.measurements import (
    decode_slowdown,
    pinning_cost,
    pool_memory,
    scattered_runs,
)
from vllm_kvplug.cli.gpu_check.run import SEND_REPORT, GpuFinding
from vllm_kvplug.config.parsers import GpuCopy
from vllm_kvplug.daemon.headroom import available_bytes
from vllm_kvplug.doctor.finding import CheckStatus
from vllm_kvplug.errors import KVPlugError
from vllm_kvplug.sizes import format_size
from vllm_kvplug.transfer.copier import Copier
from vllm_kvplug.transfer.plain import PlainCopier
from vllm_kvplug.transfer.select import gpu_copier

GPU_CASES = [case for case in CASES if case.runs_on("cuda")]
SPEED_TARGETS = {KIMI_K3: 0.9, QWEN_STATE: 0.9, LLAMA_70B: 0.8}
"""As a share of the speed of one contiguous copy to or from pinned memory."""
SLOWDOWN_TARGET = 0.03
RUN_SIZES = [size << 10 for size in (4, 8, 16, 32, 64, 256, 1024)]
MODEL_BYTES = 1280 << 20
"""32,768 tokens of `LLAMA_70B`."""
SWEEP_BYTES = {"dma": 256 << 20, "kernel": 256 << 20, "staged": 64 << 20, "plain": 8 << 20}
POOL_BYTES = {"at start-up": 16 << 30, "while serving": 2 << 30}

_FORCED: dict[str, GpuCopy] = {"dma": "dma", "mapped": "dma", "kernel": "kernel"}

Outcome = tuple[bool, str, dict[str, Any]]
"""Whether it met its target, what to tell the user, and the figures for the report."""
Steps = Iterator[tuple[str, Callable[[], Outcome]]]


def run(part: str, socket: Path, machine: Machine) -> Iterator[GpuFinding]:
    """A step that fails does not stop the others. Whatever it logs goes into its finding."""
    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("vllm_kvplug").addHandler(log)
    for name, step in _steps(part, socket, machine):
        try:
            good, detail, figures = step()
            status = CheckStatus.OK if good and not log.buffer else CheckStatus.WARNING
        except Exception as error:
            detail = str(error) if isinstance(error, KVPlugError) else repr(error)
            status, figures = CheckStatus.FAILED, {"traceback": traceback.format_exc()}
        detail = "; ".join([detail, *(record.getMessage() for record in log.buffer)])
        log.flush()
        fix = None if status is CheckStatus.OK or part == "device" else SEND_REPORT
        yield GpuFinding(f"{part} {name}".strip(), status, detail, fix, figures)


def _steps(part: str, socket: Path, machine: Machine) -> Steps:
    if part == "device":
        yield "", partial(_describe, machine)
        return
    if part == "pinning":
        for name, size_bytes in POOL_BYTES.items():
            yield "", partial(_pin, machine, name, min(size_bytes, available_bytes() // 4))
        return
    if _FORCED.get(part) == "dma" and not machine.driver().has_dma:
        return
    copier = _copier(part, machine)
    # Order goes first. Unpinning an earlier step's pool may wait for the busy compute stream
    # while it holds the driver's lock, which would look like a copy that waits.
    yield "order", partial(_order, copier, machine)
    yield "bytes", partial(_bytes, copier, socket, machine)
    if part == "auto":
        for case, target in SPEED_TARGETS.items():
            yield "speed", partial(_speed, copier, machine, case, MODEL_BYTES, target)
        for case in (QWEN_STATE, LLAMA_70B):
            yield "decode", partial(_decode, copier, machine, case)
    elif part in SWEEP_BYTES:
        for run_bytes in RUN_SIZES:
            case = scattered_runs(run_bytes)
            yield "speed", partial(_speed, copier, machine, case, SWEEP_BYTES[part], 0)
    if part == "dma":  # What gpu_copy=dma would spare a model that `auto` gives the kernel.
        yield "decode", partial(_decode, copier, machine, LLAMA_70B)


def _copier(part: str, machine: Machine) -> Copier:
    if part == "plain":
        return PlainCopier(machine.device)
    driver = machine.driver()
    copier = gpu_copier(driver, _FORCED.get(part, "auto"))
    if part == "staged":  # As if the GPU had no memory left for the pool's page tables.
        driver.spare_bytes = lambda: 0  # type: ignore[method-assign]
        copier.warns_of_staging = False
    return copier


def _describe(machine: Machine) -> Outcome:
    if (figures := machine.describe()) is None:
        raise KVPlugError(f"no GPU: torch {torch.__version__} finds no CUDA or ROCm device")
    return True, f"{figures['name']}, with torch {torch.__version__}", figures


def _bytes(copier: Copier, socket: Path, machine: Machine) -> Outcome:
    for case in GPU_CASES:
        check_bytes(copier, case, socket, machine.device)
    return True, f"right through a pool, for {len(GPU_CASES)} layouts", {}


def _order(copier: Copier, machine: Machine) -> Outcome:
    if isinstance(copier, PlainCopier):
        check_order(copier, machine, overlaps=False)
        return True, "right against a busy compute stream", {}
    check_order(copier, machine, overlaps=True)
    check_capture(copier, machine)
    return True, "right against a busy compute stream, and during a graph capture", {}


def _speed(
    copier: Copier, machine: Machine, case: CopyCase, size_bytes: int, target: float
) -> Outcome:
    speed = measure(case, copier, machine.device, size_bytes, pool_memory)
    detail = (
        f"{case.name}: stores {speed.store_gb_per_s:.1f} GB/s, loads {speed.load_gb_per_s:.1f}; "
        f"{speed.store_vs_memcpy:.2f} and {speed.load_vs_memcpy:.2f} of one pinned copy"
    )
    good = min(speed.store_vs_memcpy, speed.load_vs_memcpy) >= target
    return good, detail if good else f"{detail}, where {target} is expected", speed._asdict()


def _decode(copier: Copier, machine: Machine, case: CopyCase) -> Outcome:
    figures = decode_slowdown(copier, case, MODEL_BYTES, machine)
    detail = (
        f"storing {case.name} slows a step of {figures['step_ms']:.1f} ms "
        f"by {figures['slowdown']:.1%}"
    )
    good = figures["slowdown"] < SLOWDOWN_TARGET
    detail += "" if good else f", where under {SLOWDOWN_TARGET:.0%} is expected"
    return good, detail, {"case": case.name, **figures}


def _pin(machine: Machine, when: str, size_bytes: int) -> Outcome:
    figures = pinning_cost(machine.driver(), size_bytes, paced=when == "while serving")
    detail = (
        f"{when}: {format_size(int(figures['pinned_bytes']))} in {figures['seconds']:.1f} s, for "
        f"{figures['gpu_bytes'] / 2**20:.0f} MiB of GPU memory; the slowest launch meanwhile took "
        f"{figures['slowest_launch_ms_while_pinning']:.1f} ms"
    )
    return figures["pinned_bytes"] == figures["pool_bytes"], detail, {"when": when, **figures}


def main(machine: Machine) -> None:
    part, socket, results = sys.argv[1:]
    with open(results, "ab", buffering=0) as file:
        for finding in run(part, Path(socket), machine):
            file.write(msgspec.json.encode(finding) + b"\n")


if __name__ == "__main__":
    main(Machine())
