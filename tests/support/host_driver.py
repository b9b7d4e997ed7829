"""A driver for `CudaCopier` whose device memory is host memory."""

import ctypes


class HostDriver:
    """As lazy as a device may be: nothing lands before a drain, and a batch runs backwards."""

    def __init__(self):
        self.pinned = {}
        self.lengths = []
        self.pageable_copies = 0

    def stream(self):
        return []

    def pin(self, address, size_bytes):
        assert address not in self.pinned
        self.pinned[address] = size_bytes

    def unpin(self, address):
        ctypes.string_at(address, 1)  # Still mapped.
        del self.pinned[address]

    def follow(self, stream, event_handle):
        stream.append(event_handle)

    def copy(self, stream, *columns):
        assert all(column.flags.c_contiguous and column.dtype == "int64" for column in columns)
        runs = list(zip(*(column.tolist() for column in columns), strict=True))
        assert min(length for _, _, length in runs) > 0
        for target, source, length in reversed(runs):
            self.lengths.append(length)
            self.pageable_copies += not any(self._is_pinned(a, length) for a in (target, source))
            stream.append(lambda run=(target, source, length): ctypes.memmove(*run))

    def drain(self, stream):
        while stream:
            stream.pop(0)()

    def _is_pinned(self, address, length):
        return any(a <= address <= a + size - length for a, size in list(self.pinned.items()))
