# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The Triton kernel that gathers pages into pinned host memory, or scatters it into pages.

It checks no bounds. `tiles.py` makes its tables, and `runs._expand` is its arithmetic in numpy.
"""

from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

from vllm_kvplug.transfer.tiles import CELL_BYTES, TILE_CELLS, Launch

PROGRAMS = 12
"""So at most 12 SMs are busy. vLLM found that many enough to fill PCIe 5 on an H100."""
_WARPS = 8


@triton.jit
def copy_tiles(
    lanes_address,
    spans_address,
    piece_address,
    cells_per_run,
    first_tile,
    stop_tile,
    is_store,
    ALIGNMENT: tl.constexpr,
    CELL_BYTES: tl.constexpr,
    TILE_CELLS: tl.constexpr,
):
    lanes = lanes_address.to(tl.pointer_type(tl.int64))
    spans = spans_address.to(tl.pointer_type(tl.int64))
    piece = piece_address.to(tl.pointer_type(tl.int64))
    tile = first_tile + tl.program_id(0)
    while tile < stop_tile:
        while tile >= tl.load(piece):
            piece += 10
        piece_first_tile, cells = tl.load(piece + 1), tl.load(piece + 2).to(tl.int32)
        first_lane, first_span = tl.load(piece + 3), tl.load(piece + 4)
        span_count, slot_rows = tl.load(piece + 5).to(tl.int32), tl.load(piece + 6)
        piece_start, piece_stop, host = tl.load(piece + 7), tl.load(piece + 8), tl.load(piece + 9)

        cell = (tile - piece_first_tile).to(tl.int32) * TILE_CELLS + tl.arange(0, TILE_CELLS)
        run = tl.minimum(cell, cells - 1) // cells_per_run.to(tl.int32)
        lane = lanes + 4 * (first_lane + run // span_count)
        span = spans + 4 * (first_span + run % span_count)
        row_bytes = tl.load(lane + 2)
        paged = tl.load(lane) + tl.load(span) * tl.load(lane + 1) + tl.load(span + 1) * row_bytes
        run_start = tl.load(lane + 3) * slot_rows + tl.load(span + 2) * row_bytes
        run_stop = run_start + tl.load(span + 3) * row_bytes

        # A cell past the piece's last lands past its last run, so its length is 0 too.
        cell_start = run_start + (cell - run * cells_per_run).to(tl.int64) * CELL_BYTES
        start = tl.maximum(cell_start, piece_start)
        stop = tl.minimum(tl.minimum(cell_start + CELL_BYTES, run_stop), piece_stop)
        length = tl.maximum(stop - start, 0).to(tl.int32)
        paged += start - run_start
        pooled = host + start - piece_start
        source = tl.where(is_store != 0, paged, pooled)
        target = tl.where(is_store != 0, pooled, paged)

        if ALIGNMENT == 16:
            # Rounding changes no value. It shows the compiler that 16-byte accesses are safe.
            targets = tl.multiple_of((target // 16 * 16).to(tl.pointer_type(tl.int32)), 16)
            sources = tl.multiple_of((source // 16 * 16).to(tl.pointer_type(tl.int32)), 16)
            words, word = length // 16 * 4, tl.arange(0, CELL_BYTES // 4)
        else:
            targets = target.to(tl.pointer_type(tl.int8))
            sources = source.to(tl.pointer_type(tl.int8))
            words, word = length, tl.arange(0, CELL_BYTES)
        inside = word[None, :] < words[:, None]
        # These bytes are not read again soon, so they should not evict the model's from L2.
        data = tl.load(sources[:, None] + word[None, :], inside, eviction_policy="evict_first")
        tl.store(targets[:, None] + word[None, :], data, inside, eviction_policy="evict_first")
        tile += tl.num_programs(0)


def constants(alignment: int) -> dict[str, int]:
    return {"ALIGNMENT": alignment, "CELL_BYTES": CELL_BYTES[alignment], "TILE_CELLS": TILE_CELLS}


def compile_kernel(alignment: int, target: Any = None) -> Any:
    """By default for the current device. No argument is specialized on, so this is done once."""
    fixed = constants(alignment)
    signature = {name: "constexpr" if name in fixed else "i64" for name in copy_tiles.arg_names}
    options = {"num_warps": _WARPS, "enable_fp_fusion": False}  # Triton 3.9 warns if it is unset.
    return triton.compile(ASTSource(copy_tiles, signature, fixed), target, options)


class GpuKernel:
    """Compiled for the current device, and loaded on it. Launching allocates nothing."""

    def __init__(self) -> None:
        self._launchers = {each: compile_kernel(each)[PROGRAMS, 1, 1] for each in CELL_BYTES}

    def __call__(self, stream: int, launch: Launch) -> None:
        *arguments, alignment = launch
        self._launchers[alignment](*arguments, *constants(alignment).values(), stream=stream)
