"""A driver for `GpuCopier` whose device memory is host memory."""

import contextlib
import ctypes
import functools
import mmap
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import torch

from vllm_kvplug.shm.memory import backed_memory, create_memory
from vllm_kvplug.transfer.driver import Driver, PinnedBuffer
from vllm_kvplug.transfer.gpu import GpuCopier

MAX_DESCRIPTORS = 4096
_libc = ctypes.CDLL(None)
_libc.mremap.restype = ctypes.c_void_p
_libc.mremap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MREMAP_MAYMOVE = 1


def emulated_copier(driver, method):
    """With no trial, which takes the interpreter a while."""
    copier = GpuCopier(driver)
    copier.use_dma = method != "kernel"
    copier.kernel = None if method == "dma" else driver.load_kernel()
    return copier


def pinned_memory(copier, size_bytes):
    """Memory as it is after start-up: allocated by the pool, then prepared by the copier."""
    memory = backed_memory(size_bytes)
    copier.prepare(memory)
    return memory


def interpret(launch):
    """Run the real kernel in Triton's interpreter."""
    from vllm_kvplug.transfer import gpu_kernel

    *arguments, alignment = launch
    _interpreted()[gpu_kernel.PROGRAMS, 1, 1](*arguments, **gpu_kernel.constants(alignment))


@functools.cache
def _interpreted():
    from triton.runtime.interpreter import InterpretedFunction

    from vllm_kvplug.transfer import gpu_kernel

    return InterpretedFunction(gpu_kernel.copy_tiles.fn)


class HostDriver(Driver):
    """As lazy and as strict as a device may be.

    Nothing lands before a wait, and a batch runs backwards. The device sees pinned memory at other
    addresses than the host does, and a copy must lie within one registration.
    """

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.pinned = {}
        """By host address: the size and the device address."""
        self.batches = []
        """The lengths in each DMA call."""
        self.launches = []
        self.most_in_flight = 0
        """The most batches and launches that one stream had queued."""
        self.free_bytes = 1 << 30
        self._allocations = []
        self._thread = threading.local()

    @contextlib.contextmanager
    def current(self):
        outer, self._thread.entered = getattr(self._thread, "entered", False), True
        try:
            yield
        finally:
            self._thread.entered = outer

    def stream(self):
        self._require_context()
        return []

    def event(self):
        self._require_context()
        return SimpleNamespace(stream=[], last=None)

    def record(self, event, stream):
        self._require_context()
        event.stream, event.last = stream, stream[-1] if stream else None

    def wait(self, event):
        self._require_context()
        while event.last in event.stream:
            event.stream.pop(0)()

    def wait_on_stream(self, stream, event):
        """The engine's event is a function that does the work before it."""
        self._queue(stream, lambda: event())

    def pin(self, address, size_bytes):
        self._require_context()
        assert address not in self.pinned
        assert address % mmap.PAGESIZE == 0
        alias = _libc.mremap(address, 0, size_bytes, _MREMAP_MAYMOVE)
        self.pinned[address] = size_bytes, alias
        return alias

    def unpin(self, address):
        self._require_context()
        ctypes.string_at(address, 1)  # Still mapped.
        size_bytes, alias = self.pinned.pop(address)
        _libc.munmap(alias, size_bytes)

    def allocate(self, size_bytes):
        self._require_context()
        self._allocations.append(np.zeros(size_bytes, np.uint8))
        return self._allocations[-1].ctypes.data

    def allocate_pinned(self, size_bytes):
        self._allocations.append(memory := create_memory(size_bytes))
        device_address = HostDriver.pin(self, memory.address, size_bytes)
        weakref.finalize(self, _libc.munmap, device_address, size_bytes)
        return PinnedBuffer(memory.address, device_address, size_bytes)

    def upload(self, stream, target, host_address, size_bytes):
        assert size_bytes <= self.pinned[host_address][0]
        self._queue(stream, lambda: ctypes.memmove(target, host_address, size_bytes))

    def copy(self, stream, targets, sources, lengths_bytes, is_store):
        columns = targets, sources, lengths_bytes
        assert all(column.flags.c_contiguous and column.dtype == "int64" for column in columns)
        if not 0 < len(lengths_bytes) <= MAX_DESCRIPTORS or lengths_bytes.min() <= 0:
            raise OSError(f"a batch of {len(lengths_bytes)} copies is invalid")
        self._require_pinned(targets if is_store else sources, lengths_bytes)
        runs = list(zip(*(column.tolist() for column in columns), strict=True))
        self.batches.append(lengths_bytes.tolist())
        self._queue(stream, lambda: [ctypes.memmove(*run) for run in reversed(runs)], counts=True)

    def load_kernel(self):
        return self._launch

    def run_kernel(self, launch):
        tile, piece = launch.first_tile, launch.piece_address
        while tile < launch.stop_tile:
            tile, *_, start, stop, address = (ctypes.c_int64 * 10).from_address(piece)
            self._require_pinned(np.array([address]), stop - start)
            piece += 80
        interpret(launch)

    def mark(self):
        return None

    def spare_bytes(self):
        return self.free_bytes

    def _launch(self, stream, launch):
        self.launches.append(launch)
        self._queue(stream, lambda: self.run_kernel(launch), counts=True)

    def _queue(self, stream, work, counts=False):
        self._require_context()
        work.counts = counts
        stream.append(work)
        self.most_in_flight = max(self.most_in_flight, sum(each.counts for each in stream))

    def _require_context(self):
        assert getattr(self._thread, "entered", False), "called outside `current()`"

    def _require_pinned(self, addresses, lengths_bytes):
        sizes, starts = np.array(list(self.pinned.values())).T[:, :, None]
        if not ((starts <= addresses) & (addresses + lengths_bytes <= starts + sizes)).any(0).all():
            raise OSError("a copy does not lie within one registration")
