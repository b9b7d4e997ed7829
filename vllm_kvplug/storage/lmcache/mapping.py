"""A second mmap of records' pages, in which each record is one contiguous buffer."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress

from vllm_kvplug.errors import TierError
from vllm_kvplug.sizes import whole_pages
from vllm_kvplug.storage.tier import Memory, Record

_MAP_FIXED = 0x10
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

# A library may keep raw pointers into a revoked mapping forever, so it is never unmapped.
_revoked: list[mmap.mmap] = []


class RecordMapping:
    """Maps each record's extents side by side, with no copy. `buffers` keep the mmap alive."""

    def __init__(self, memory: Memory, records: Sequence[Record]) -> None:
        size_bytes = sum(whole_pages(record.size_bytes) for record in records)
        self._map = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.buffers: list[memoryview] = []
        start = 0
        for record in records:
            self.buffers.append(memoryview(self._map)[start : start + record.size_bytes])
            for offset, length in record.extents:
                self._remap(start, length, mmap.MAP_SHARED | mmap.MAP_POPULATE, memory.fd, offset)
                start += whole_pages(length)

    def revoke(self) -> None:
        """Point the buffers at anonymous memory, so a late transfer cannot touch the pool."""
        for buffer in self.buffers:  # Transfers that are still queued in Python now fail at once.
            with suppress(BufferError):
                buffer.release()
        self._remap(0, len(self._map), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        for earlier in _revoked:  # Give back the pages that late transfers have filled since.
            earlier.madvise(mmap.MADV_DONTNEED)
        _revoked.append(self._map)

    def _remap(self, start: int, length: int, flags: int, fd: int, offset: int) -> None:
        address, access = self._address + start, mmap.PROT_READ | mmap.PROT_WRITE
        if _mmap(address, length, access, flags | _MAP_FIXED, fd, offset) != address:
            raise TierError(f"cannot map a record (errno {ctypes.get_errno()})")


def contiguous(memory: Memory, record: Record) -> memoryview:
    """A record as one buffer, which cannot be revoked."""
    if len(record.extents) > 1:
        return RecordMapping(memory, [record]).buffers[0]
    offset, length = record.extents[0]
    return memory.view[offset : offset + length]
