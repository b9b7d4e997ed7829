"""Chooses the fastest copier that passes a trial copy on the device."""

import logging

import torch

from vllm_kvplug.config.parsers import GpuCopy
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import backed_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Blank, Copier, Copy, Pages
from vllm_kvplug.transfer.driver import Driver
from vllm_kvplug.transfer.gpu import GpuCopier
from vllm_kvplug.transfer.hip_driver import HipDriver
from vllm_kvplug.transfer.plain import PlainCopier

logger = logging.getLogger(__name__)


def copier_for(device: torch.device, gpu_copy: GpuCopy = "auto") -> Copier:
    """A copier whose kernels are already compiled, so that no request waits for a compiler."""
    try:
        device = torch.empty(0, device=device).device  # With its index.
        if device.type == "cpu":
            return _cpu_copier(device)
        if device.type == "cuda":  # ROCm calls its devices "cuda" too.
            return gpu_copier(driver_for(device), gpu_copy)
    except Exception as error:
        if device.type == "cuda" and gpu_copy != "auto":
            raise ConfigError(f"gpu_copy={gpu_copy} does not work on {device}: {error}") from error
        logger.warning("Falling back to slower, plain torch copies on %s: %s", device, error)
    try:
        copier = PlainCopier(device)
        check_round_trip(copier, device)
    except Exception as error:
        raise ConfigError(f"cannot copy between {device} and host memory: {error}") from error
    return copier


def _cpu_copier(device: torch.device) -> Copier:
    from vllm_kvplug.transfer.cpu import CpuCopier  # Needs numba, and compiles.

    copier = CpuCopier()
    check_round_trip(copier, device)
    return copier


def driver_for(device: torch.device) -> Driver:
    if torch.version.hip:
        return HipDriver(device)
    from vllm_kvplug.transfer.cuda_driver import CudaDriver  # Needs cuda-bindings.

    return CudaDriver(device)


def gpu_copier(driver: Driver, gpu_copy: GpuCopy = "auto") -> GpuCopier:
    """Try each method alone. `auto` goes on with one if the other fails."""
    copier = GpuCopier(driver)
    copier.warns_of_staging = False  # The trial's memory is not the pool.
    available = ["dma", "kernel"] if driver.has_dma else ["kernel"]
    methods = available if gpu_copy == "auto" else [gpu_copy]
    faults: dict[str, Exception] = {}
    for method in methods:
        try:
            if method == "kernel":
                with driver.current():
                    copier.use_dma, copier.kernel = False, driver.load_kernel()
            check_round_trip(copier, driver.device)
        except Exception as error:
            faults[method], copier.kernel = error, None
    reasons = "; ".join(f"{method}: {error}" for method, error in faults.items())
    if len(faults) == len(methods):
        raise RuntimeError(reasons)
    if faults:
        logger.warning(
            "Only one way to copy works on %s, so some are slower: %s", driver.device, reasons
        )
    copier.use_dma = "dma" in methods and "dma" not in faults
    copier.warns_of_staging = True
    return copier


def check_round_trip(copier: Copier, device: torch.device) -> None:
    """Store some rows, load them elsewhere and zero others. Raise unless every byte is right."""
    _check_rows(copier, device, row_bytes=301, first=Extent(8_195, 1_000))
    _check_rows(copier, device, row_bytes=304, first=Extent(8_192, 1_008))  # Aligned to 16 bytes.


def _check_rows(copier: Copier, device: torch.device, row_bytes: int, first: Extent) -> None:
    pages, lanes, rows, _ = shape = 3, 2, 4, row_bytes
    expected = (torch.arange(pages * lanes * rows * row_bytes, device="cpu") % 251 + 1).byte()
    buffer = expected.to(device, copy=True)
    plane = Plane(0, 0, lanes * rows * row_bytes, row_bytes, lanes, rows * row_bytes)
    cache = Pages(PageLayout("check", (plane,), rows, pages), (buffer,))
    slot = expected.view(shape)[1, :, 1:].flatten()
    memory = backed_memory(1 << 16)
    copier.prepare(memory)
    pool = torch.frombuffer(memory.view, dtype=torch.uint8)
    extents = first, Extent(64, len(slot) - first.length_bytes)

    copier.store(memory, [Copy(cache, Region((Span(1, 1, 0, 3),), 3), extents)], copier.mark())
    stored = torch.cat([pool.narrow(0, e.offset_bytes, e.length_bytes) for e in extents])
    if not stored.equal(slot) or pool.count_nonzero() != len(slot):
        raise RuntimeError("a trial store wrote wrong bytes")

    load = Copy(cache, Region((Span(2, 0, 0, 3),), 3), extents)
    copier.load(memory, [load], [Blank(cache, (Span(2, 3, 0, 1),))], copier.mark())
    expected.view(shape)[2, :, :3] = slot.view(lanes, 3, row_bytes)
    expected.view(shape)[2, :, 3:] = 0
    if not buffer.cpu().equal(expected):
        raise RuntimeError("a trial load wrote wrong bytes")
