"""One side stream of a GPU, which copies between pages and pinned memory in bounded batches."""

import ctypes
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from vllm_kvplug.transfer.driver import Driver, Kernel, PinnedBuffer
from vllm_kvplug.transfer.pins import PIN_BYTES
from vllm_kvplug.transfer.plan import Table
from vllm_kvplug.transfer.runs import run_batches
from vllm_kvplug.transfer.strided import StridedPlan
from vllm_kvplug.transfer.tiles import TABLES_BYTES, kernel_plans

MAX_BATCH_COPIES = 4096
"""Per DMA call. Driver 580 is reported to crash at 51,828, and to hang under many calls."""
MAX_BATCH_BYTES = 256 << 20
"""Per DMA call or launch. A killed worker's batches must finish within `lifeline.GRACE_S`."""
BATCHES_IN_FLIGHT = 2
"""Per stream: the device runs one while the next is submitted."""


class CopyStream:
    """Used by one thread at a time, inside `job`. Pieces must carry device addresses."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._stream = driver.stream()
        self.staging = driver.allocate_pinned(PIN_BYTES)
        """For pool memory that is not pinned. No piece is longer than this buffer."""
        self._drained = driver.event()
        self._device_tables = driver.allocate(TABLES_BYTES)
        self._ring = itertools.cycle(
            [
                (driver.event(), driver.allocate_pinned(TABLES_BYTES))
                for _ in range(BATCHES_IN_FLIGHT)
            ]
        )

    @contextmanager
    def job(self, after: object) -> Iterator[None]:
        """Wait for the engine's event on entry, and for every queued copy on exit."""
        with self._driver.current():
            if after is not None:
                self._driver.wait_on_stream(self._stream, after.cuda_event)  # type: ignore[attr-defined]
                # Queue nothing yet: behind a stuck step, copies could land after this process has
                # died and the pool has reused its slots.
                self.drain()
            try:
                yield
            finally:  # Also after a failure: the caller is about to give up its slots and pages.
                self.drain()

    def copy_by_dma(self, plan: StridedPlan, is_store: bool) -> None:
        for paged, host, lengths in run_batches(plan, MAX_BATCH_COPIES, MAX_BATCH_BYTES):
            targets, sources = (host, paged) if is_store else (paged, host)
            with self._batch():
                self._driver.copy(self._stream, targets, sources, lengths, is_store)

    def copy_by_kernel(self, kernel: Kernel, plan: StridedPlan, is_store: bool) -> None:
        for part in kernel_plans(plan):
            for launch in part.launches(self._device_tables, is_store, MAX_BATCH_BYTES):
                with self._batch() as buffer:
                    if launch.first_tile == 0:
                        self._upload(part.tables, buffer)
                    kernel(self._stream, launch)

    def drain(self) -> None:
        self._driver.record(self._drained, self._stream)
        self._driver.wait(self._drained)

    @contextmanager
    def _batch(self) -> Iterator[PinnedBuffer]:
        """Wait for the oldest batch in flight, and take over its event and its table buffer."""
        end, buffer = next(self._ring)
        self._driver.wait(end)
        yield buffer
        self._driver.record(end, self._stream)

    def _upload(self, tables: tuple[Table, ...], buffer: PinnedBuffer) -> None:
        """In stream order, so earlier launches have finished with the tables that this replaces."""
        words = np.concatenate(tables, axis=None)
        ctypes.memmove(buffer.address, words.ctypes.data, words.nbytes)
        self._driver.upload(self._stream, self._device_tables, buffer.address, words.nbytes)
