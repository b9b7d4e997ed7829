"""A driver for `CudaCopier` whose device memory is host memory."""

import ctypes
from types import SimpleNamespace


class HostDriver:
    """As lazy as a device may be: nothing lands before a wait, and a batch runs backwards."""

    def __init__(self):
        self.pinned = {}
        self.pageable_copies = 0
        self.batches = []
        """The lengths in each call."""
        self.most_in_flight = 0
        """The most that one stream had queued: batches, and work of the engine's to follow."""

    def stream(self):
        return []

    def event(self):
        return SimpleNamespace(stream=[], last=None)

    def pin(self, address, size_bytes):
        assert address not in self.pinned
        self.pinned[address] = size_bytes

    def unpin(self, address):
        ctypes.string_at(address, 1)  # Still mapped.
        del self.pinned[address]

    def wait_on_stream(self, stream, event_handle):
        stream.append(lambda: event_handle())

    def copy(self, stream, *columns):
        assert all(column.flags.c_contiguous and column.dtype == "int64" for column in columns)
        runs = list(zip(*(column.tolist() for column in columns), strict=True))
        assert min(length for _, _, length in runs) > 0
        for target, source, length in runs:
            self.pageable_copies += not any(self._is_pinned(a, length) for a in (target, source))
        self.batches.append([length for _, _, length in runs])
        stream.append(lambda: [ctypes.memmove(*run) for run in reversed(runs)])
        self.most_in_flight = max(self.most_in_flight, len(stream))

    def record(self, event, stream):
        event.stream, event.last = stream, stream[-1] if stream else None

    def wait(self, event):
        while event.last in event.stream:
            event.stream.pop(0)()

    def _is_pinned(self, address, length):
        return any(a <= address <= a + size - length for a, size in list(self.pinned.items()))
