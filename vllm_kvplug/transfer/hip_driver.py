"""AMD's HIP runtime, which torch's ROCm builds have loaded. Copies go through the kernel only."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p

import torch

from vllm_kvplug.transfer.driver import Driver, Event, PinnedBuffer, Stream
from vllm_kvplug.transfer.plan import Table

_CAPTURE_MODE_RELAXED = 2
_EVENT_BLOCKING_UNTIMED = 1 | 2
_HOST_PORTABLE_MAPPED = 1 | 2
_STREAM_NON_BLOCKING = 1


class HipDriver(Driver):
    has_dma = False

    def __init__(self, device: torch.device, library: str = torch._C.__file__) -> None:
        """Looking symbols up through torch's own library finds the runtime that torch uses."""
        super().__init__(device)
        self._index = device.index
        self._hip = ctypes.CDLL(library)

    @contextmanager
    def current(self) -> Iterator[None]:
        previous, mode = c_int(), c_int(_CAPTURE_MODE_RELAXED)
        self._call("hipGetDevice", byref(previous))
        self._call("hipSetDevice", self._index)
        self._call("hipThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._call("hipThreadExchangeStreamCaptureMode", byref(mode))
            self._call("hipSetDevice", previous)

    def stream(self) -> Stream:
        return Stream(self._create("hipStreamCreateWithFlags", _STREAM_NON_BLOCKING))

    def event(self) -> Event:
        return Event(self._create("hipEventCreateWithFlags", _EVENT_BLOCKING_UNTIMED))

    def record(self, event: Event, stream: Stream) -> None:
        self._call("hipEventRecord", c_void_p(event), c_void_p(stream))

    def wait(self, event: Event) -> None:
        self._call("hipEventSynchronize", c_void_p(event))

    def wait_on_stream(self, stream: Stream, event: Event) -> None:
        self._call("hipStreamWaitEvent", c_void_p(stream), c_void_p(event), 0)

    def pin(self, address: int, size_bytes: int) -> int:
        host = c_void_p(address)
        self._call("hipHostRegister", host, c_size_t(size_bytes), _HOST_PORTABLE_MAPPED)
        return self._create("hipHostGetDevicePointer", host, 0)

    def unpin(self, address: int) -> None:
        self._call("hipHostUnregister", c_void_p(address))

    def allocate(self, size_bytes: int) -> int:
        return self._create("hipMalloc", c_size_t(size_bytes))

    def allocate_pinned(self, size_bytes: int) -> PinnedBuffer:
        address = self._create("hipHostMalloc", c_size_t(size_bytes), _HOST_PORTABLE_MAPPED)
        device_address = self._create("hipHostGetDevicePointer", c_void_p(address), 0)
        return PinnedBuffer(address, device_address, size_bytes)

    def upload(self, stream: Stream, target: int, host_address: int, size_bytes: int) -> None:
        ends = c_void_p(target), c_void_p(host_address)
        self._call("hipMemcpyHtoDAsync", *ends, c_size_t(size_bytes), c_void_p(stream))

    def copy(
        self, stream: Stream, targets: Table, sources: Table, lengths_bytes: Table, is_store: bool
    ) -> None:
        raise OSError("batched DMA needs an NVIDIA GPU")

    def _create(self, name: str, *arguments: object) -> int:
        """Call a function that returns a pointer through its first argument."""
        pointer = c_void_p()
        self._call(name, byref(pointer), *arguments)
        return pointer.value or 0

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._hip, name)(*arguments):
            self._hip.hipGetLastError()  # Or torch would report it as its next kernel's.
            raise OSError(f"{name} failed with HIP error {code}")
