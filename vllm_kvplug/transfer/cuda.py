"""The copier for pages on an NVIDIA GPU: batched DMA, straight between pages and the pool."""

import itertools
import logging
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch

from vllm_kvplug.shm.memory import SEGMENT_BYTES, PoolMemory, create_memory
from vllm_kvplug.transfer.copier import Blank, Copier, Copy
from vllm_kvplug.transfer.cuda_driver import CudaDriver
from vllm_kvplug.transfer.plan import Table, plan_blanks, plan_copies
from vllm_kvplug.transfer.runs import blank_runs, slot_runs

logger = logging.getLogger(__name__)

_ZEROS_BYTES = 4 << 20
_MAX_BATCH_COPIES = 4096
"""Per driver call. Driver 580 is reported to crash at 51,828, and to hang under many calls."""
_MAX_BATCH_BYTES = 256 << 20
"""Per driver call. A killed worker's queued copies must finish within `lifeline.GRACE_S`."""
_BATCHES_IN_FLIGHT = 2
"""Per stream: the device runs one while the next is submitted."""


class CudaCopier(Copier):
    """Each direction has a stream of its own. It runs no kernel and allocates no device memory."""

    def __init__(self, device: torch.device, driver: CudaDriver) -> None:
        self._device = device
        self._stores, self._loads = _CopyStream(driver), _CopyStream(driver)
        self._pins = _Pins(driver)
        self._zeros = create_memory(_ZEROS_BYTES)
        self._pins.ensure(self._zeros, [0])

    def mark(self) -> object:
        return torch.cuda.current_stream(self._device).record_event()

    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        plans = plan_copies(memory, copies, self._device)
        self._pins.ensure(memory, _offsets(copies))
        with self._stores.job(after):
            for paged, host, lengths in map(slot_runs, plans):
                self._stores.copy(host, paged, lengths)

    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        plans = plan_copies(memory, copies, self._device)
        blank_plans = plan_blanks(blanks, self._device)
        self._pins.ensure(memory, _offsets(copies))
        with self._loads.job(after):
            for plan in plans:
                self._loads.copy(*slot_runs(plan))
            for plan in blank_plans:
                self._loads.copy(*blank_runs(plan, self._zeros))


class _CopyStream:
    """A CUDA stream with at most `_BATCHES_IN_FLIGHT` batches queued, each of bounded size."""

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._stream = driver.stream()
        self._batch_ends = itertools.cycle([driver.event() for _ in range(_BATCHES_IN_FLIGHT)])
        self._drained = driver.event()

    @contextmanager
    def job(self, after: object) -> Iterator[None]:
        """Wait for the engine's event on entry, and for every queued copy on exit."""
        if after is not None:
            self._driver.wait_on_stream(self._stream, after.cuda_event)  # type: ignore[attr-defined]
            # Copies queued behind a stuck step could run at any time after this process dies.
            self._drain()
        try:
            yield
        finally:  # Also after a failure: the caller is about to give up its slots and pages.
            self._drain()

    def copy(self, targets: Table, sources: Table, lengths_bytes: Table) -> None:
        for batch in _batches(lengths_bytes):
            end = next(self._batch_ends)
            self._driver.wait(end)  # For the earlier batch that last recorded this event.
            self._driver.copy(self._stream, targets[batch], sources[batch], lengths_bytes[batch])
            self._driver.record(end, self._stream)

    def _drain(self) -> None:
        self._driver.record(self._drained, self._stream)
        self._driver.wait(self._drained)


def _batches(lengths_bytes: Table) -> Iterator[slice]:
    """Cut copies into driver calls. One that is over the limit in bytes gets a call to itself."""
    start = 0
    while start < len(lengths_bytes):
        totals = np.cumsum(lengths_bytes[start : start + _MAX_BATCH_COPIES])
        stop = start + max(int(np.searchsorted(totals, _MAX_BATCH_BYTES, "right")), 1)
        yield slice(start, stop)
        start = stop


class _Pins:
    """Pins each segment of a pool's memory at its first use, and unpins it with that memory."""

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._tried: weakref.WeakKeyDictionary[PoolMemory, set[int]] = weakref.WeakKeyDictionary()
        self._warned = False

    def ensure(self, memory: PoolMemory, offsets_bytes: Iterable[int]) -> None:
        tried = self._tried.setdefault(memory, set())
        for start in sorted({offset - offset % SEGMENT_BYTES for offset in offsets_bytes} - tried):
            with self._lock:
                if start not in tried:
                    self._pin(memory, start)
                    tried.add(start)

    def _pin(self, memory: PoolMemory, start: int) -> None:
        address = memory.address + start
        try:
            self._driver.pin(address, min(SEGMENT_BYTES, memory.size_bytes - start))
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot pin the pool, so copies will be slower: %s", error)
            self._warned = True
        else:
            weakref.finalize(memory, _unpin, self._driver, address, memory.view).atexit = False


def _unpin(driver: CudaDriver, address: int, view: memoryview) -> None:
    """`view` keeps the address mapped until now, so a new pool cannot inherit a stale pin."""
    with suppress(OSError):  # The device is lost, and its pins with it.
        driver.unpin(address)


def _offsets(copies: Sequence[Copy]) -> Iterator[int]:
    return (e.offset_bytes for copy in copies for e in copy.extents if e.length_bytes)
