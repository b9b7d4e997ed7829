"""The copier for pages on an NVIDIA GPU: batched DMA, straight between pages and the pool."""

import logging
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from vllm_kvplug.shm.memory import SEGMENT_BYTES, PoolMemory, create_memory
from vllm_kvplug.transfer.copier import Blank, Copier, Copy
from vllm_kvplug.transfer.cuda_driver import CudaDriver, Stream
from vllm_kvplug.transfer.plan import Table, plan_blanks, plan_copies
from vllm_kvplug.transfer.runs import blank_runs, slot_runs

logger = logging.getLogger(__name__)

_ZEROS_BYTES = 4 << 20


class CudaCopier(Copier):
    """Each direction has a stream of its own. It runs no kernel and allocates no device memory."""

    def __init__(self, device: torch.device, driver: CudaDriver) -> None:
        self._device, self._driver = device, driver
        self._stores, self._loads = driver.stream(), driver.stream()
        self._pins = _Pins(driver)
        self._zeros = create_memory(_ZEROS_BYTES)
        self._pins.ensure(self._zeros, [0])

    def mark(self) -> object:
        return torch.cuda.current_stream(self._device).record_event()

    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        plans = plan_copies(memory, copies, self._device)
        self._pins.ensure(memory, _offsets(copies))
        with self._turn(self._stores, after):
            for paged, host, lengths in map(slot_runs, plans):
                self._copy(self._stores, host, paged, lengths)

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
        with self._turn(self._loads, after):
            for plan in plans:
                self._copy(self._loads, *slot_runs(plan))
            for plan in blank_plans:
                self._copy(self._loads, *blank_runs(plan, self._zeros))

    def _copy(self, stream: Stream, targets: Table, sources: Table, lengths_bytes: Table) -> None:
        if len(lengths_bytes):
            self._driver.copy(stream, targets, sources, lengths_bytes)

    @contextmanager
    def _turn(self, stream: Stream, after: object) -> Iterator[None]:
        if after is not None:
            self._driver.follow(stream, after.cuda_event)  # type: ignore[attr-defined]
        try:
            yield
        finally:  # Also after a failure: the caller is about to give up its slots and pages.
            self._driver.drain(stream)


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
