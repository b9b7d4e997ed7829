"""Chooses the fastest copier that passes a trial copy on the device."""

import logging

import torch

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Blank, Copier, Copy, Pages
from vllm_kvplug.transfer.cuda import CudaCopier
from vllm_kvplug.transfer.cuda_driver import CudaDriver
from vllm_kvplug.transfer.plain import PlainCopier

logger = logging.getLogger(__name__)


def copier_for(device: torch.device) -> Copier:
    """A copier whose kernels are already compiled, so that no request waits for a compiler."""
    try:
        device = torch.empty(0, device=device).device  # With its index.
        if copier := _fast_copier(device):
            check_round_trip(copier, device)
            return copier
    except Exception as error:
        logger.warning("Falling back to slower, plain torch copies on %s: %s", device, error)
    try:
        copier = PlainCopier(device)
        check_round_trip(copier, device)
    except Exception as error:
        raise ConfigError(f"cannot copy between {device} and host memory: {error}") from error
    return copier


def _fast_copier(device: torch.device) -> Copier | None:
    if device.type == "cpu":
        from vllm_kvplug.transfer.cpu import CpuCopier  # Needs numba, and compiles.

        return CpuCopier()
    if device.type == "cuda" and torch.version.cuda:  # ROCm calls its devices "cuda" too.
        return CudaCopier(device, CudaDriver(device.index))
    return None


def check_round_trip(copier: Copier, device: torch.device) -> None:
    """Store some rows, load them elsewhere and zero others. Raise unless every byte is right."""
    pages, lanes, rows, row_bytes = shape = 3, 2, 4, 301
    expected = (torch.arange(pages * lanes * rows * row_bytes, device="cpu") % 251 + 1).byte()
    buffer = expected.to(device, copy=True)
    plane = Plane(0, 0, lanes * rows * row_bytes, row_bytes, lanes, rows * row_bytes)
    cache = Pages(PageLayout("check", (plane,), rows, pages), (buffer,))
    slot = expected.view(shape)[1, :, 1:].flatten()
    memory = create_memory(1 << 16)
    pool = torch.frombuffer(memory.view, dtype=torch.uint8)
    extents = Extent(8_195, 1_000), Extent(64, len(slot) - 1_000)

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
