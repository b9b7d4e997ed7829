"""Pins a pool's memory ahead of use, on its own thread, and unpins it once the pool is gone."""

import logging
import threading
import time
import weakref
from contextlib import suppress

import numpy as np

from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.sizes import format_size
from vllm_kvplug.transfer.driver import Driver
from vllm_kvplug.transfer.plan import Table

logger = logging.getLogger(__name__)

PIN_BYTES = 32 << 20
"""Per registration. Each holds a driver lock that stalls the engine's launches, so it is small."""
MIN_SPARE_BYTES = 256 << 20
"""Page tables for pinned memory can take GPU memory. Pinning stops before it leaves less."""
_PAUSE_RATIO = 3
"""While the engine serves, each driver call is followed by a pause this many times as long."""
_POLL_S, _GIVE_UP_S = 0.02, 60.0
"""While waiting for the pool to back its next pages. One that ran short of memory never does."""


class PinnedPool:
    """Pins a `PoolMemory` from offset 0 upward, and holds only a weak reference to it."""

    def __init__(self, driver: Driver, memory: PoolMemory, paced: bool, warns: bool = True) -> None:
        self._driver = driver
        self._log_level = logging.WARNING if warns else logging.DEBUG
        self._paced = paced
        self._memory = weakref.ref(memory)
        self._size_bytes = memory.size_bytes
        self._offsets = range(0, memory.size_bytes, PIN_BYTES)
        self._device_addresses = np.zeros(len(self._offsets), np.int64)
        self.pinned_bytes = 0
        self._settled, self._dropped = threading.Event(), threading.Event()
        weakref.finalize(memory, self._dropped.set).atexit = False
        self.thread = threading.Thread(
            target=self._run, args=(memory.address, memory.view), name="kvplug-pin", daemon=True
        )
        self.thread.start()

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    def wait(self, timeout_s: float) -> None:
        """Until pinning ends or fails. What is left after `timeout_s` goes on, with pauses."""
        self._settled.wait(timeout_s)
        self._paced = True

    def device_addresses(self, offsets_bytes: Table) -> Table:
        """For offsets below `pinned_bytes`."""
        return self._device_addresses[offsets_bytes // PIN_BYTES] + offsets_bytes % PIN_BYTES

    def _run(self, address: int, view: memoryview) -> None:
        """`view` keeps the memory mapped until it is unpinned, so its address cannot be reused."""
        try:
            self._pin_all(address)
        except Exception as error:
            logger.log(
                self._log_level,
                "Only %s of the pool's %s could be pinned, so copies to and from the rest go "
                "through a staging buffer, and are slower: %s",
                format_size(self.pinned_bytes),
                format_size(self._size_bytes),
                error,
            )
        self._settled.set()
        self._dropped.wait()
        with suppress(OSError), self._driver.current():  # A lost device has no pins to release.
            for offset in range(0, self.pinned_bytes, self._offsets.step):
                started = time.monotonic()
                self._driver.unpin(address + offset)
                self._pause(started)

    def _pin_all(self, address: int) -> None:
        with self._driver.current():
            for index, offset in enumerate(self._offsets):
                stop = min(offset + self._offsets.step, self._size_bytes)
                if not self._wait_until_backed(stop):
                    return
                started = time.monotonic()
                if (spare_bytes := self._driver.spare_bytes()) < MIN_SPARE_BYTES:
                    raise OSError(f"the GPU has only {max(spare_bytes, 0) >> 20} MiB to spare")
                self._device_addresses[index] = self._driver.pin(address + offset, stop - offset)
                self.pinned_bytes = stop
                self._pause(started)

    def _wait_until_backed(self, size_bytes: int) -> bool:
        """A pin would fault the pages in itself, before the pool has checked that they fit."""
        deadline = time.monotonic() + _GIVE_UP_S
        while (memory := self._memory()) is not None and time.monotonic() < deadline:
            if memory.backed_bytes >= size_bytes:
                return True
            del memory
            time.sleep(_POLL_S)
        return False

    def _pause(self, started: float) -> None:
        if self._paced:
            time.sleep(_PAUSE_RATIO * (time.monotonic() - started))
