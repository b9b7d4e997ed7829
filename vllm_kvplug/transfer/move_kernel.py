# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, call-arg"
"""The compiled loop that executes `moves` in host memory. It checks no bounds.

Importing this module compiles it, or reads it from numba's cache. That cache does not notice a
change to `kernel`, so touch this file too.
"""

import numba
from llvmlite import ir
from numba.extending import intrinsic

from vllm_kvplug.transfer.kernel import compiled, copy_run, fence
from vllm_kvplug.transfer.moves import COPY, NARROW, WIDEN

_PREFETCH_BYTES = 2048
"""Of the runs that follow a short one. The hardware does not prefetch across their gaps."""


def _accessors(bits):
    """Intrinsics that read and write an unsigned integer at any address."""
    word = ir.IntType(bits)

    def read(context, builder, signature, arguments):
        value = builder.load(builder.inttoptr(arguments[0], word.as_pointer()), align=1)
        return builder.zext(value, ir.IntType(64))

    def write(context, builder, signature, arguments):
        address = builder.inttoptr(arguments[0], word.as_pointer())
        builder.store(builder.trunc(arguments[1], word), address, align=1)

    return (
        intrinsic(lambda _, address: (numba.int64(numba.int64), read)),
        intrinsic(lambda _, address, value: (numba.void(numba.int64, numba.int64), write)),
    )


(_read16, _write16), (_read32, _write32) = _accessors(16), _accessors(32)


@numba.njit(inline="always")
def _to_bfloat16(bits):
    """Rounds to the nearest, and a tie to the even one, as torch does."""
    if bits & 0x7FFFFFFF > 0x7F800000:
        return 0x7FC0
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@numba.njit(inline="always")
def _copy_runs(target, source, count, target_step, source_step, run_bytes, cast):
    if cast == NARROW:
        for at in range(count):
            _write16(target + at * target_step, _to_bfloat16(_read32(source + at * source_step)))
    elif cast == WIDEN:
        for at in range(count):
            _write32(target + at * target_step, _read16(source + at * source_step) << 16)
    elif run_bytes == 2:
        for at in range(count):
            _write16(target + at * target_step, _read16(source + at * source_step))
    elif run_bytes == 4:
        for at in range(count):
            _write32(target + at * target_step, _read32(source + at * source_step))
    else:
        runs_ahead = -(-_PREFETCH_BYTES // run_bytes)
        for at in range(count):
            start = source + at * source_step
            upcoming = start + runs_ahead * max(source_step, run_bytes)
            copy_run(target + at * target_step, start, run_bytes, upcoming, False)


@numba.njit(inline="always")
def _move_rows(move, target, source, record_rows, rows, target_step, source_step):
    run_bytes, cast = move[6], move[7]
    if cast == COPY and target_step == source_step == run_bytes:
        run_bytes, rows = run_bytes * rows, 1
    outer, middle, inner = (
        move[9] + move[10] * record_rows,
        move[13] + move[14] * record_rows,
        move[17] + move[18] * record_rows,
    )
    if move[16] == 1:  # It has no axes, so its rows are the inner loop.
        move_count, inner, inner_target, rows = rows, source_step, target_step, 1
    else:
        move_count, inner_target = move[16], move[19]
    for row in range(rows):
        for i in range(move[8]):
            for j in range(move[12]):
                _copy_runs(
                    target + row * target_step + i * move[11] + j * move[15],
                    source + row * source_step + i * outer + j * middle,
                    move_count,
                    inner_target,
                    inner,
                    run_bytes,
                    cast,
                )


def _execute(moves, records, segments, source_step_rows, target_step_rows):
    """Entry by entry, then layer by layer, so that the parts which fill a page do so together."""
    first = 0
    while first < len(segments):
        entry, stop = segments[first, 0], first + 1
        while stop < len(segments) and segments[stop, 0] == entry:
            stop += 1
        record_rows = records[entry, 0]
        for move in moves:
            start = records[entry, 1 + move[20]] + move[0] + move[1] * record_rows
            for at in range(first, stop):
                _move_rows(
                    move,
                    move[3] + segments[at, 2] * move[5] + segments[at, 3] * move[4],
                    start + segments[at, 1] * move[2],
                    record_rows,
                    segments[at, 4],
                    target_step_rows * move[4],
                    source_step_rows * move[2],
                )
        first = stop
    fence()


execute = compiled(_execute, numba.void(*[numba.int64[:, ::1]] * 3, numba.int64, numba.int64))
