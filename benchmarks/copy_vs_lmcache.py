"""Our store and load compared with LMCache's: `python -m benchmarks.copy_vs_lmcache`."""

import os
import statistics
from typing import NamedTuple

import torch

from benchmarks.spread import Spread
from vllm_kvplug.cli.bench.copy_cases import CASES, CopyCase, Workload
from vllm_kvplug.cli.bench.copy_speed import MIN_BYTES, alternate, speedups, verify
from vllm_kvplug.shm.memory import PAGE_BYTES, create_memory
from vllm_kvplug.transfer.select import copier_for

CPU = torch.device("cpu")
PAGES = {
    "Kimi-K3 at DCP8": (torch.uint8, (1_536, 576), "NHD"),
    "Qwen3.5-27B state": (torch.bfloat16, (784, 2_048), "NHD"),
    "Llama-3.1-8B, blocks of 16": (torch.bfloat16, (16, 8, 256), "NHD"),
    "Llama-3.1-8B, CPU backend's layout": (torch.bfloat16, (8, 128, 256), "HND"),
}
"""The dtype, shape and axis order of a page, as LMCache is told them."""


class Row(NamedTuple):
    case: str
    direction: str
    kvplug_gb_per_s: Spread
    lmcache_gb_per_s: Spread
    speedup: Spread


class Figures(NamedTuple):
    rows: list[Row]
    geometric_mean_speedup: float
    least_speedup: float


def measure(min_bytes: int = MIN_BYTES) -> Figures:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        rows = [row for case in CASES for row in _compare(case, min_bytes)]
    finally:
        torch.set_num_threads(threads)
    medians = [row.speedup.median for row in rows]
    return Figures(rows, statistics.geometric_mean(medians), min(medians))


def _compare(case: CopyCase, min_bytes: int) -> list[Row]:
    block_bytes = case.layers * case.layer[0].page_stride_bytes
    if case.slot_tokens < case.group.tokens_per_block:
        min_bytes += -min_bytes % block_bytes
    workload, copier = Workload(case, min_bytes, CPU), copier_for(CPU)
    memory = create_memory(workload.pool_bytes)
    gather, scatter = _lmcache_copies(case, workload)
    verify(copier, workload, memory)
    seconds = alternate(
        {
            "kvplug store": lambda: copier.store(memory, workload.copies()),
            "lmcache store": gather,
            "kvplug load": lambda: copier.load(memory, workload.copies()),
            "lmcache load": scatter,
        }
    )
    rows = []
    for direction in ("store", "load"):
        ours, theirs = seconds[f"kvplug {direction}"], seconds[f"lmcache {direction}"]
        rates = (Spread.of([workload.size_bytes / s / 1e9 for s in t]) for t in (ours, theirs))
        rows.append(Row(case.name, direction, *rates, Spread.of(speedups(ours, theirs))))
    return rows


def _lmcache_copies(case: CopyCase, workload: Workload):
    """Its gather and its scatter of the workload's blocks, checked by a round trip."""
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "WARNING")  # It logs two lines for each copy.
    from lmcache.v1.multiprocess.transfer_context.base import (
        gather_paged_kv_to_cpu,
        scatter_cpu_to_paged_kv,
    )

    dtype, shape, order = PAGES[case.name]
    buffers, table = workload.pages.buffers, workload.table
    layers = {str(n): buffer.view(dtype).view(-1, *shape) for n, buffer in enumerate(buffers)}
    options = {
        "blocks_per_chunk": max(case.slot_tokens // case.group.tokens_per_block, 1),
        "layout_hints": {"kv_layout": order},
    }
    samples = gather_paged_kv_to_cpu(layers, table, **options)
    memory = create_memory(len(samples) * samples[0].nbytes + PAGE_BYTES)
    shared = torch.frombuffer(memory.view, dtype=dtype, count=len(samples) * samples[0].numel())
    chunks = list(shared.view(-1, *samples[0].shape))

    def gather():
        gather_paged_kv_to_cpu(layers, table, out=chunks, **options)

    def scatter():
        scatter_cpu_to_paged_kv(layers, table, chunks, **options)

    blocks = [buffer[case.layer[0].page_stride_bytes :] for buffer in buffers]
    before = torch.cat(blocks)
    gather()
    for layer in blocks:
        layer.zero_()
    scatter()
    if not torch.cat(blocks).equal(before):
        raise RuntimeError(f"LMCache did not return the bytes of {case.name}")
    return gather, scatter


# Targets: a geometric mean of 3x, and slower in no case.
def report() -> str:
    figures = measure()
    lines = ["| case | copy | kvplug, GB/s | LMCache, GB/s | speed-up |", "|---|---|---|---|---|"]
    lines += ["| {} | {} | {:.1f} | {:.1f} | {:.1f} |".format(*row) for row in figures.rows]
    summary = (
        f"The speed-up has a geometric mean of {figures.geometric_mean_speedup:.1f}x, "
        f"and the lowest is {figures.least_speedup:.1f}x."
    )
    return "\n".join([*lines, "", summary, "", METHOD])


METHOD = """\
Both sides copy the same tensors on one thread, into a pre-faulted memfd. LMCache's CPU gather
and scatter are its fallback, so this says nothing about its CUDA kernels. kvplug's times include
projecting the block table. LMCache cannot split a block, so it copies whole K3 blocks."""

if __name__ == "__main__":
    print(report())
