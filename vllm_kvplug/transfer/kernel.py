# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, call-arg"
"""The compiled loop that executes a `CopyPlan` in host memory. It checks no bounds.

Importing this module compiles it, or reads it from numba's cache. That cache notices changes
to this file only, so every compiled function must be defined here.
"""

import platform

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

STORE, LOAD, ZERO = range(3)

_LINE_BYTES = 64
_BURST_BYTES = 256
"""A burst is read whole before it is written, to avoid stalls from 4K aliasing."""
_PAGE_BYTES, _WAYS = 4096, 4
"""An interleaved copy reads this many 4 KiB pages of a long run at once."""
_NEAR_BYTES, _FAR_BYTES = 512, 2048
"""Prefetch distances. The far one is for the tail of an interleaved copy."""

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()


def _call(builder, name, *arguments):
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _streamer(size_bytes):
    """An intrinsic that copies whole, aligned cache lines with non-temporal stores."""

    def emit(context, builder, signature, addresses):
        vector = ir.VectorType(_I64, size_bytes // 8).as_pointer()
        target, source = (builder.inttoptr(address, vector) for address in addresses)
        store = builder.store(builder.load(source, align=1), target, align=_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return intrinsic(lambda _, target, source: (numba.void(numba.int64, numba.int64), emit))


_stream_line, _stream_burst = _streamer(_LINE_BYTES), _streamer(_BURST_BYTES)


@intrinsic
def fence(_):
    """Make non-temporal stores visible before any later write, such as the slot's commit."""

    def emit(context, builder, signature, arguments):
        if platform.machine() == "x86_64":  # LLVM's own fence does not order these stores.
            _call(builder, "llvm.x86.sse.sfence")
        builder.fence("seq_cst")

    return numba.void(), emit


@intrinsic
def _prefetch_burst(_, address):
    """Prefetch one burst. An invalid address is harmless."""

    def emit(context, builder, signature, arguments):
        for at in range(0, _BURST_BYTES, _LINE_BYTES):
            line = builder.inttoptr(builder.add(arguments[0], _I64(at)), _BYTES)
            _call(builder, "llvm.prefetch.p0", line, _I32(0), _I32(3), _I32(1))  # Read, keep, data.

    return numba.void(numba.int64), emit


@intrinsic
def _memcpy(_, target, source, length):
    def emit(context, builder, signature, arguments):
        target, source = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def _zero(_, target, length):
    def emit(context, builder, signature, arguments):
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTES), arguments[1], 0)

    return numba.void(numba.int64, numba.int64), emit


@numba.njit
def copy_run(target, source, length, upcoming, interleaved):
    """Copy one run at any alignment. `upcoming` is a guess at what will be read after it."""
    done = min(-target % _LINE_BYTES, length)
    if done:
        _memcpy(target, source, done)
    while interleaved and length - done >= _WAYS * _PAGE_BYTES:
        for step in range(0, _PAGE_BYTES, _BURST_BYTES):
            ahead = _NEAR_BYTES
            if step + ahead >= _PAGE_BYTES:
                ahead += (_WAYS - 1) * _PAGE_BYTES
            for way in range(_WAYS):
                at = done + way * _PAGE_BYTES + step
                _prefetch_burst(source + at + ahead)
                _stream_burst(target + at, source + at)
        done += _WAYS * _PAGE_BYTES
    ahead = _FAR_BYTES if interleaved else _NEAR_BYTES
    near_end = max(length - ahead, 0)
    while length - done >= _BURST_BYTES:
        hint = source + ahead if done < near_end else upcoming - near_end
        _prefetch_burst(hint + done)
        _stream_burst(target + done, source + done)
        done += _BURST_BYTES
    while length - done >= _LINE_BYTES:
        _stream_line(target + done, source + done)
        done += _LINE_BYTES
    if done < length:
        _memcpy(target + done, source + done, length - done)


def _execute(action, planes, slots, spans, extents, interleaved):
    """Walk each slot from its first byte to its last: by plane, then lane, then span."""
    extent = first_span = 0
    for slot in range(len(slots)):
        lane_position, slot_rows, stop_span = slots[slot, 0], slots[slot, 1], slots[slot, 2]
        for plane in range(len(planes)):
            page_stride, row_bytes = planes[plane, 1], planes[plane, 2]
            for lane in range(planes[plane, 3]):
                lane_address = planes[plane, 0] + lane * planes[plane, 4]
                for span in range(first_span, stop_span):
                    paged = lane_address + spans[span, 0] * page_stride + spans[span, 1] * row_bytes
                    position = lane_position + spans[span, 2] * row_bytes
                    left = spans[span, 3] * row_bytes
                    if action == ZERO:
                        _zero(paged, left)
                        continue
                    while left:
                        while position < extents[extent, 0]:
                            extent -= 1
                        while position >= extents[extent, 1]:
                            extent += 1
                        pooled = extents[extent, 2] + position - extents[extent, 0]
                        length = min(left, extents[extent, 1] - position)
                        target, source = (pooled, paged) if action == STORE else (paged, pooled)
                        upcoming = source + max(length, _FAR_BYTES if interleaved else _NEAR_BYTES)
                        if action == STORE and length > _BURST_BYTES and span + 1 < stop_span:
                            upcoming = lane_address + spans[span + 1, 0] * page_stride
                        copy_run(target, source, length, upcoming, interleaved)
                        paged, position, left = paged + length, position + length, left - length
                lane_position += slot_rows * row_bytes
        first_span = stop_span
    fence()


def compiled(function, signature):
    try:
        return numba.njit(signature, nogil=True, cache=True)(function)
    except Exception:  # The cache has nowhere to go, or is damaged.
        return numba.njit(signature, nogil=True)(function)


execute = compiled(_execute, numba.void(numba.int64, *[numba.int64[:, ::1]] * 4, numba.boolean))
