"""NVIDIA's driver, through the `cuda-bindings` package that torch's CUDA builds install."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import torch
from cuda.bindings import driver as cu

from vllm_kvplug.transfer.driver import Driver, Event, PinnedBuffer, Stream
from vllm_kvplug.transfer.plan import Table

_BATCH_VERSION = 12080
"""CUDA 13 dropped an argument of `cuMemcpyBatchAsync`, but its drivers still offer this form."""
_BatchCopy = ctypes.CFUNCTYPE(
    c_int, *[c_void_p] * 3, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p
)


class CudaDriver(Driver):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        _call(cu.cuInit, 0)
        self._context = _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, device.index))
        # The binding wants a Python object per address, which doubles the cost of a descriptor
        # and holds the GIL meanwhile. So this one function is called on our arrays directly.
        _, address, _ = cu.cuGetProcAddress(b"cuMemcpyBatchAsync", _BATCH_VERSION, 0)
        self._copy_batch = _BatchCopy(int(address)) if address else None
        order = cu.CUmemcpySrcAccessOrder
        self._store_attributes = _attributes(order.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
        # No stream writes a leased slot, so the driver may read it early.
        self._load_attributes = _attributes(order.CU_MEMCPY_SRC_ACCESS_ORDER_ANY)

    @contextmanager
    def current(self) -> Iterator[None]:
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            mode = _call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
            try:
                yield
            finally:
                _call(cu.cuThreadExchangeStreamCaptureMode, mode)
        finally:
            _call(cu.cuCtxPopCurrent)

    def stream(self) -> Stream:
        return Stream(int(_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))

    def event(self) -> Event:
        flags = cu.CUevent_flags
        blocking = flags.CU_EVENT_BLOCKING_SYNC.value | flags.CU_EVENT_DISABLE_TIMING.value
        return Event(int(_call(cu.cuEventCreate, blocking)))

    def record(self, event: Event, stream: Stream) -> None:
        _call(cu.cuEventRecord, event, stream)

    def wait(self, event: Event) -> None:
        _call(cu.cuEventSynchronize, event)

    def wait_on_stream(self, stream: Stream, event: Event) -> None:
        _call(cu.cuStreamWaitEvent, stream, event, 0)

    def pin(self, address: int, size_bytes: int) -> int:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        _call(cu.cuMemHostRegister, address, size_bytes, flags)
        return int(_call(cu.cuMemHostGetDevicePointer, address, 0))

    def unpin(self, address: int) -> None:
        _call(cu.cuMemHostUnregister, address)

    def allocate(self, size_bytes: int) -> int:
        return int(_call(cu.cuMemAlloc, size_bytes))

    def allocate_pinned(self, size_bytes: int) -> PinnedBuffer:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(_call(cu.cuMemHostAlloc, size_bytes, flags))
        device_address = int(_call(cu.cuMemHostGetDevicePointer, address, 0))
        return PinnedBuffer(address, device_address, size_bytes)

    def upload(self, stream: Stream, target: int, host_address: int, size_bytes: int) -> None:
        _call(cu.cuMemcpyHtoDAsync, target, host_address, size_bytes, stream)

    def copy(
        self, stream: Stream, targets: Table, sources: Table, lengths_bytes: Table, is_store: bool
    ) -> None:
        if self._copy_batch is None:
            raise OSError("batched DMA needs an NVIDIA driver for CUDA 12.8 or later")
        code = self._copy_batch(
            *(column.ctypes.data for column in (targets, sources, lengths_bytes)),
            len(lengths_bytes),
            (self._store_attributes if is_store else self._load_attributes).getPtr(),
            byref(c_size_t(0)),  # attrsIdxs: the attributes apply from the first copy on.
            1,  # numAttrs
            byref(c_size_t()),  # failIdx
            stream,
        )
        if code:
            raise OSError(f"cuMemcpyBatchAsync failed with CUDA error {code}")


def _attributes(source_order: Any) -> Any:
    attributes = cu.CUmemcpyAttributes()
    attributes.srcAccessOrder = source_order
    attributes.flags = cu.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE.value
    return attributes


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The function's result, if it has one."""
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise OSError(f"{function.__name__} failed with CUDA error {status.value} ({status.name})")
    return results[0] if results else None
