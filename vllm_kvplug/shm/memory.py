"""A process's mapping of the pool's memory."""

import ctypes
import mmap
import os

PAGE_BYTES = mmap.PAGESIZE
SEGMENT_BYTES = 1 << 30
"""No extent crosses a multiple of this, so a driver can register the memory piece by piece."""


class PoolMemory:
    """Maps the memfd `fd`, and owns it. The mapping lasts as long as this object or a view."""

    def __init__(self, fd: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self.size_bytes = os.fstat(fd).st_size
        self.view = memoryview(mmap.mmap(fd, self.size_bytes))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))

    def __del__(self) -> None:
        self._file.close()

    @property
    def fd(self) -> int:
        return self._file.fileno()
