# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, call-arg"
"""The compiled loop that follows a `Plan` through host memory. It checks nothing.

Importing this module compiles it, or reads it from numba's cache. That cache notices changes
to this file only, so all that is compiled stays in it.
"""

import platform

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

STORE, LOAD, ZERO = range(3)

_LINE_BYTES = 64
_LINE = ir.VectorType(ir.IntType(64), 8)
_BYTE = ir.IntType(8)
_I32 = ir.IntType(32)


def _call(builder, name, *arguments):
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def _stream_line(_, target, source):
    """Write one aligned cache line without reading it first or keeping it cached."""

    def emit(context, builder, signature, arguments):
        target, source = (builder.inttoptr(address, _LINE.as_pointer()) for address in arguments)
        store = builder.store(builder.load(source, align=1), target, align=_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return numba.void(numba.int64, numba.int64), emit


@intrinsic
def _fence(_):
    """Make streamed lines visible before any later write, such as the slot's commit."""

    def emit(context, builder, signature, arguments):
        if platform.machine() == "x86_64":  # LLVM's own fence promises nothing for streamed lines.
            _call(builder, "llvm.x86.sse.sfence")
        builder.fence("seq_cst")

    return numba.void(), emit


@intrinsic
def _memcpy(_, target, source, length):
    def emit(context, builder, signature, arguments):
        target, source = (builder.inttoptr(a, _BYTE.as_pointer()) for a in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@intrinsic
def _zero(_, target, length):
    def emit(context, builder, signature, arguments):
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTE.as_pointer()), arguments[1], 0)

    return numba.void(numba.int64, numba.int64), emit


@numba.njit(inline="always")
def _copy(target, source, length):
    head = min(-target % _LINE_BYTES, length)
    tail = (length - head) % _LINE_BYTES
    if head:
        _memcpy(target, source, head)
    for at in range(head, length - tail, _LINE_BYTES):
        _stream_line(target + at, source + at)
    if tail:
        _memcpy(target + length - tail, source + length - tail, tail)


def _follow(action, planes, slots, spans, extents):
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
                        _copy(target, source, length)
                        paged, position, left = paged + length, position + length, left - length
                lane_position += slot_rows * row_bytes
        first_span = stop_span
    _fence()


_SIGNATURE = numba.void(numba.int64, *[numba.int64[:, ::1]] * 4)
try:
    follow = numba.njit(_SIGNATURE, nogil=True, cache=True)(_follow)
except Exception:  # The cache has nowhere to go, or is damaged.
    follow = numba.njit(_SIGNATURE, nogil=True)(_follow)
