"""The copier for pages on a GPU: straight between pages and the pinned pool, on side streams."""

import ctypes
import threading
import weakref
from collections.abc import Sequence

from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.transfer.copier import Blank, Copier, Copy
from vllm_kvplug.transfer.driver import Driver, Kernel
from vllm_kvplug.transfer.pins import PIN_BYTES, PinnedPool
from vllm_kvplug.transfer.plan import plan_blanks, plan_copies
from vllm_kvplug.transfer.runs import mean_run_bytes
from vllm_kvplug.transfer.stream import CopyStream
from vllm_kvplug.transfer.strided import ADDRESS, StridedPlan, batches, columns, sums_before

MIN_DMA_RUN_BYTES = 32 << 10
"""Submitting a descriptor takes about 0.5 µs, in which PCIe 5 moves 25 KB."""
_START_UP_PIN_S = 60.0
_ZEROS_BYTES = 4 << 20


class GpuCopier(Copier):
    """Copies short runs with the kernel, and long ones by DMA, which needs no SM."""

    relative_speed = 8

    def __init__(self, driver: Driver) -> None:
        self.use_dma = True
        self.kernel: Kernel | None = None
        """`select` sets both, from the settings and from what passes its trial."""
        self.warns_of_staging = True
        self._driver = driver
        self._pools: weakref.WeakKeyDictionary[PoolMemory, PinnedPool] = weakref.WeakKeyDictionary()
        self._pools_lock = threading.Lock()
        with driver.current():
            self._zeros = driver.allocate_pinned(_ZEROS_BYTES)
            ctypes.memset(self._zeros.address, 0, _ZEROS_BYTES)
            self._stores, self._loads = CopyStream(driver), CopyStream(driver)

    def mark(self) -> object:
        return self._driver.mark()

    def prepare(self, memory: PoolMemory) -> None:
        self.pinned(memory, paced=False).wait(_START_UP_PIN_S)

    def pinned(self, memory: PoolMemory, paced: bool = True) -> PinnedPool:
        """Starts to pin memory that is new, such as a restarted pool's. Never waits for a pin."""
        with self._pools_lock:
            if memory not in self._pools:
                self._pools[memory] = PinnedPool(self._driver, memory, paced, self.warns_of_staging)
            return self._pools[memory]

    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        self._move(memory, copies, (), after, is_store=True)

    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        self._move(memory, copies, blanks, after, is_store=False)

    def _move(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank],
        after: object,
        is_store: bool,
    ) -> None:
        device = self._driver.device
        plans = [
            self._split(memory, StridedPlan.of(p)) for p in plan_copies(memory, copies, device)
        ]
        zeros = [
            StridedPlan.of_zeros(plan, self._zeros.device_address, _ZEROS_BYTES)
            for plan in plan_blanks(blanks, device)
        ]
        stream = self._stores if is_store else self._loads
        with stream.job(after):
            for pinned, unpinned in plans:
                self._submit(stream, pinned, is_store)
                if len(unpinned.pieces):
                    self._stage(stream, unpinned, is_store)
            for plan in zeros:
                self._submit(stream, plan, is_store)

    def _split(self, memory: PoolMemory, plan: StridedPlan) -> tuple[StridedPlan, StridedPlan]:
        """The pieces in pinned memory, at their device addresses, and the other pieces."""
        pool = self.pinned(memory)
        plan = plan.cut(memory.address, PIN_BYTES)  # No copy may span two registrations.
        offsets = plan.pieces[:, ADDRESS] - memory.address
        is_pinned = offsets < pool.pinned_bytes
        pinned = plan.only(is_pinned).at(pool.device_addresses(offsets[is_pinned]))
        return pinned, plan.only(~is_pinned)

    def _submit(self, stream: CopyStream, plan: StridedPlan, is_store: bool) -> None:
        if not len(plan.pieces):
            return
        if self.kernel and not (self.use_dma and mean_run_bytes(plan) >= MIN_DMA_RUN_BYTES):
            stream.copy_by_kernel(self.kernel, plan, is_store)
        else:
            stream.copy_by_dma(plan, is_store)

    def _stage(self, stream: CopyStream, plan: StridedPlan, is_store: bool) -> None:
        """Pass pieces through the stream's staging buffer, one bufferful at a time."""
        staging = stream.staging
        padded_bytes = plan.piece_bytes + -plan.piece_bytes % PAGE_BYTES
        for batch in batches(padded_bytes, staging.size_bytes):
            part, offsets = plan.only(batch), sums_before(padded_bytes[batch])
            moves = columns(staging.address + offsets, part.pieces[:, ADDRESS], part.piece_bytes)
            if not is_store or part.has_gaps():  # A store must keep the rows that it skips.
                for staged, pooled, size_bytes in moves.tolist():
                    ctypes.memmove(staged, pooled, size_bytes)
            self._submit(stream, part.at(staging.device_address + offsets), is_store)
            stream.drain()
            if is_store:
                for staged, pooled, size_bytes in moves.tolist():
                    ctypes.memmove(pooled, staged, size_bytes)
