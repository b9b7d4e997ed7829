"""A process's mapping of the pool's memory."""

import ctypes
import mmap
import os
import threading
import time
import weakref

from vllm_kvplug.shm.linux import sealed_memfd

PAGE_BYTES = mmap.PAGESIZE
SEGMENT_BYTES = 1 << 30
"""No extent crosses a multiple of this, so a driver can register the memory piece by piece."""

_MADV_POPULATE_WRITE = 23
_POPULATE_STEP_BYTES = 4 << 20
"""A step holds the process's mmap lock, so it is kept short."""

# Through ctypes, because `mmap.madvise` keeps the GIL.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class PoolMemory:
    """Maps the memfd `fd`, and owns it. The mapping lasts as long as this object or a view."""

    def __init__(self, fd: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self.size_bytes = os.fstat(fd).st_size
        mapping = mmap.mmap(fd, self.size_bytes)
        mapping.madvise(mmap.MADV_DONTDUMP)
        self.view = memoryview(mapping)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))

    def __del__(self) -> None:
        self._file.close()

    @property
    def fd(self) -> int:
        return self._file.fileno()


def create_memory(size_bytes: int) -> PoolMemory:
    """New memory, not yet backed by pages. It is sealed, so no client can shrink it."""
    return PoolMemory(sealed_memfd("kvplug", size_bytes - size_bytes % PAGE_BYTES))


_mapped: weakref.WeakValueDictionary[int, PoolMemory] = weakref.WeakValueDictionary()
_mapping = threading.Lock()


def share_memory(fd: int) -> PoolMemory:
    """This process's one mapping of the memfd. Takes over `fd`."""
    inode = os.fstat(fd).st_ino
    with _mapping:
        if (memory := _mapped.get(inode)) is not None:
            os.close(fd)
            return memory
        memory = _mapped[inode] = PoolMemory(fd)
    populate_in_background(memory)
    return memory


def populate_in_background(memory: PoolMemory) -> None:
    """Fill this process's page tables, so that first copies take no page faults."""
    reference = weakref.ref(memory)
    threading.Thread(target=_populate, args=(reference,), name="kvplug-map", daemon=True).start()


def _populate(reference: weakref.ref[PoolMemory]) -> None:
    done_bytes = waits = 0
    while (memory := reference()) is not None and done_bytes < memory.size_bytes:
        step_bytes = min(_POPULATE_STEP_BYTES, memory.size_bytes - done_bytes)
        # Stay behind the pool, so that it checks and pays for each page.
        if os.fstat(memory.fd).st_blocks * 512 < done_bytes + step_bytes:
            del memory
            if (waits := waits + 1) > 600:
                return  # The pool ran short of memory, and stopped here.
            time.sleep(0.1)
        elif _madvise(memory.address + done_bytes, step_bytes, _MADV_POPULATE_WRITE) == 0:
            done_bytes, waits = done_bytes + step_bytes, 0
        else:
            return  # Before Linux 5.14. Copies fault their own pages in.
