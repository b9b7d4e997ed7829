"""The calls that kvplug makes to NVIDIA's driver (CUDA 12.8 or later). Each releases the GIL."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NewType

from vllm_kvplug.transfer.plan import Table

_ABI_VERSION = 12080
_FUNCTIONS = (
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuDeviceGet",
    "cuDevicePrimaryCtxRetain",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuInit",
    "cuMemHostRegister",
    "cuMemHostUnregister",
    "cuMemcpyBatchAsync",
    "cuStreamCreate",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
)
_CAPTURE_MODE_RELAXED = 2
_EVENT_BLOCKING_UNTIMED = 1 | 2
_REGISTER_PORTABLE = 1
_SOURCE_IN_STREAM_ORDER = 1
_STREAM_NON_BLOCKING = 1

Stream = NewType("Stream", c_void_p)
Event = NewType("Event", c_void_p)


class CudaDriver:
    """One device. Raises `OSError` if the driver is absent or too old, or a call fails.

    Any thread may call any method, also while another captures a CUDA graph.
    """

    def __init__(self, device_index: int, library: str = "libcuda.so.1") -> None:
        driver = ctypes.CDLL(library)
        self._functions = {name: _find(driver, name) for name in _FUNCTIONS}
        device, self._context = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), device_index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    def stream(self) -> Stream:
        """A private stream. torch's come from a shared pool, which graph capture also uses."""
        stream = Stream(c_void_p())
        with self._current():
            self._call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
        return stream

    def event(self) -> Event:
        """A blocking-sync event. Synchronizing the stream instead would busy-wait."""
        event = Event(c_void_p())
        with self._current():
            self._call("cuEventCreate", byref(event), _EVENT_BLOCKING_UNTIMED)
        return event

    def pin(self, address: int, size_bytes: int) -> None:
        with self._current():
            size = c_size_t(size_bytes)
            self._call("cuMemHostRegister", c_void_p(address), size, _REGISTER_PORTABLE)

    def unpin(self, address: int) -> None:
        with self._current():
            self._call("cuMemHostUnregister", c_void_p(address))

    def wait_on_stream(self, stream: Stream, event_handle: int) -> None:
        """Make later work on `stream` wait for the event."""
        with self._current():
            self._call("cuStreamWaitEvent", stream, c_void_p(event_handle), 0)

    def copy(self, stream: Stream, targets: Table, sources: Table, lengths_bytes: Table) -> None:
        """Queue one or more copies, which the device may do in any order."""
        columns = (c_void_p(column.ctypes.data) for column in (targets, sources, lengths_bytes))
        attributes = (c_uint * 6)(_SOURCE_IN_STREAM_ORDER)  # No location hints and no flags.
        with self._current():
            self._call(
                "cuMemcpyBatchAsync",
                *columns,
                c_size_t(len(lengths_bytes)),
                attributes,
                byref(c_size_t(0)),  # The first copy that the attributes apply to,
                c_size_t(1),  # and how many sets of them there are.
                byref(c_size_t()),  # Takes the index of a copy that fails.
                stream,
            )

    def record(self, event: Event, stream: Stream) -> None:
        """Record `event` after everything that is queued on `stream`."""
        with self._current():
            self._call("cuEventRecord", event, stream)

    def wait(self, event: Event) -> None:
        """Sleep until `event` completes. An event that was never recorded is complete."""
        with self._current():
            self._call("cuEventSynchronize", event)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Enter the device's context in relaxed capture mode. In the other modes, calls such as
        pinning would invalidate a CUDA graph that another thread is capturing."""
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self._call("cuCtxPushCurrent", self._context)
        self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
            self._call("cuCtxPopCurrent", byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        if code := self._functions[name](*arguments):
            raise OSError(f"{name} failed with CUDA error {code}")


def _find(driver: ctypes.CDLL, name: str) -> "ctypes._CFunctionType":
    """Ask for a function by version: CUDA 13 changed the arguments of `cuMemcpyBatchAsync`."""
    address = c_void_p()
    if find := getattr(driver, "cuGetProcAddress_v2", None):
        find(name.encode(), byref(address), _ABI_VERSION, c_uint64(0), byref(c_int()))
    if not address.value:
        raise OSError(f"the NVIDIA driver lacks {name}; one for CUDA 12.8 or later has it")
    return ctypes.CFUNCTYPE(c_int)(address.value)
