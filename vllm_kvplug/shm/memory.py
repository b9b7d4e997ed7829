"""A process's mapping of the pool's memory."""

import ctypes
import mmap
import os
import threading
import time
import weakref

from vllm_kvplug.shm.linux import MADV_POPULATE_WRITE, madvise, map_at, sealed_memfd

PAGE_BYTES = mmap.PAGESIZE
SEGMENT_BYTES = 1 << 30
"""No extent crosses a multiple of this, so a driver can register the memory piece by piece."""

HUGE_PAGE_BYTES = PAGE_BYTES * (PAGE_BYTES // 8)
"""What one page of page-table entries maps: 2 MiB on x86."""

_POPULATE_STEP_BYTES = 4 << 20
"""A step holds the process's mmap lock, so it is kept short."""


class PoolMemory:
    """Maps the memfd `fd`, and owns it. The mapping lasts as long as this object or a view."""

    def __init__(self, fd: int, size_bytes: int | None = None) -> None:
        """By default all of it. The file of a pool that has shrunk is longer than the pool."""
        self._file = os.fdopen(fd, "r+b", buffering=0)
        self.size_bytes = size_bytes or os.fstat(fd).st_size
        self.view, self.address = _map_aligned(fd, self.size_bytes)

    def __del__(self) -> None:
        self._file.close()

    @property
    def fd(self) -> int:
        return self._file.fileno()

    @property
    def backed_bytes(self) -> int:
        return os.fstat(self.fd).st_blocks * 512


def _map_aligned(fd: int, size_bytes: int) -> tuple[memoryview, int]:
    """Huge pages can be mapped only at a multiple of their size, which `mmap` does not promise."""
    # An empty file reserves the addresses, since anonymous memory would count as committed.
    with open(sealed_memfd("reserved", size_bytes + HUGE_PAGE_BYTES), "rb") as empty:
        mapping = mmap.mmap(empty.fileno(), 0)
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    skip_bytes = -start % HUGE_PAGE_BYTES
    map_at(start + skip_bytes, size_bytes, fd)
    mapping.madvise(mmap.MADV_DONTDUMP)
    return memoryview(mapping)[skip_bytes : skip_bytes + size_bytes], start + skip_bytes


def create_memory(size_bytes: int) -> PoolMemory:
    """New memory, not yet backed by pages. It is sealed, so no client can shrink it."""
    return PoolMemory(sealed_memfd("kvplug", size_bytes - size_bytes % PAGE_BYTES))


def backed_memory(size_bytes: int) -> PoolMemory:
    """New memory that is backed by pages, as a running pool's is."""
    memory = create_memory(size_bytes)
    os.posix_fallocate(memory.fd, 0, memory.size_bytes)
    return memory


class SharedMapping:
    """This process's mapping of one pool, for all its clients. So an idle client keeps no mapping
    from before a resize, whose pages a GPU would keep pinned. A leased slot lies in both."""

    memory: PoolMemory
    resizes = -1


_mapped: weakref.WeakValueDictionary[int, SharedMapping] = weakref.WeakValueDictionary()
_mapping = threading.Lock()


def share_memory(fd: int, size_bytes: int, resizes: int) -> SharedMapping:
    """Takes over `fd`.

    Every resize gets a new mapping, even at an earlier size. A pool that shrinks and grows again
    has new pages, while a GPU that registered the earlier mapping would go on using the old ones.
    """
    with _mapping:
        shared = _mapped.setdefault(os.fstat(fd).st_ino, SharedMapping())
        if resizes <= shared.resizes:
            os.close(fd)
            return shared
        shared.memory, shared.resizes = PoolMemory(fd, size_bytes), resizes
    populate_in_background(shared.memory)
    return shared


def populate_in_background(memory: PoolMemory) -> None:
    """Fill this process's page tables, so that first copies take no page faults."""
    reference = weakref.ref(memory)
    threading.Thread(target=_populate, args=(reference,), name="kvplug-map", daemon=True).start()


def _populate(reference: weakref.ref[PoolMemory]) -> None:
    done_bytes = waits = 0
    while (memory := reference()) is not None and done_bytes < memory.size_bytes:
        step_bytes = min(_POPULATE_STEP_BYTES, memory.size_bytes - done_bytes)
        # Stay behind the pool, so that it checks and pays for each page.
        if memory.backed_bytes < done_bytes + step_bytes:
            del memory
            if (waits := waits + 1) > 600:
                return  # The pool ran short of memory, and stopped here.
            time.sleep(0.1)
        elif madvise(memory.address + done_bytes, step_bytes, MADV_POPULATE_WRITE):
            done_bytes, waits = done_bytes + step_bytes, 0
        else:
            return  # Before Linux 5.14. Copies fault their own pages in.
