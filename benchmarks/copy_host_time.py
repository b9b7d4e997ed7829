"""The host's share of a GPU copy, with no GPU: `python -m benchmarks.copy_host_time`."""

import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.spread import Spread
from tests.support import vendor_libraries
from tests.support.pools import PoolProcess
from vllm_kvplug.cli.bench.copy_cases import LLAMA_70B, Workload
from vllm_kvplug.connector.jobs import LoadJob, StoreJob
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.transfer.gpu import GpuCopier

TOKENS, ROUNDS = 32_768, 21


def measure():
    workload = Workload(LLAMA_70B, TOKENS * 80 * 512, torch.device("cpu"))
    shard = Shard("llama", 0, LLAMA_70B.group, workload.pages.layout.row_bytes)
    schema = Schema.of(Geometry((LLAMA_70B.group,), LLAMA_70B.slot_tokens), [shard])
    scope, times = schema.scope("llama"), {}
    with tempfile.TemporaryDirectory() as folder, PoolProcess(size="3GiB") as pool:
        driver, _ = vendor_libraries.cuda_driver(Path(folder), copies=False)
        copier, submitted = GpuCopier(driver), []
        with driver.current():
            kernel = noting(submitted, driver.load_kernel())
        driver.copy = noting(submitted, driver.copy)
        copier.prepare(pool.client(scope).memory)
        time.sleep(3)  # For the thread that maps the pool's pages.

        with closing(
            Mover(pool.settings, schema, scope, [(shard, workload.pages)], copier)
        ) as mover:
            for turn in range(2 * (1 + ROUNDS)):
                method, copier.kernel = ("kernel", kernel) if turn % 2 else ("DMA", None)
                keys = Chain(derive_key(turn), range(TOKENS), LLAMA_70B.slot_tokens).keys(TOKENS)
                tables = [random.Random(turn).sample(workload.table, len(workload.table))]
                for direction, move, job in (
                    ("store", mover.store, StoreJob(keys, 0, tables)),
                    ("load", mover.load, LoadJob(keys, None, range(TOKENS), tables)),
                ):
                    submitted.clear()
                    started, started_cpu = time.perf_counter(), time.process_time()
                    result = move(job).result()
                    assert result.size_bytes == workload.size_bytes
                    (first, _), (_, last_cpu) = submitted[0], submitted[-1]
                    figures = (
                        1e3 * (last_cpu - started_cpu),
                        1e3 * (first - started),
                        len(submitted),
                    )
                    times.setdefault((method, direction), []).append(figures)
    return {name: rounds[1:] for name, rounds in sorted(times.items(), reverse=True)}


def noting(times, function):
    def call(*arguments):
        function(*arguments)
        times.append((time.perf_counter(), time.process_time()))

    return call


def report():
    lines = [
        "| method | job | CPU time, ms | first launch or call, ms | launches or calls |",
        "|---|---|---|---|---|",
    ]
    for (method, direction), rounds in measure().items():
        cpu, first, calls = map(Spread.of, zip(*rounds, strict=True))
        lines.append(f"| {method} | {direction} | {cpu} | {first} | {calls:.0f} |")
    return "\n".join([*lines, "", METHOD])


METHOD = f"""\
One rank of Llama-3.1-70B at TP8 copies {TOKENS:,} tokens in shuffled blocks of 16, which is 1.3 GB
in runs of 8 KiB. kvplug takes the kernel for these; DMA is forced, for comparison. CPU time is the
worker's whole process, from handing the job to the mover until its last launch or call returns: the
request to a real pool and its reply, projection, bounds checks, tables, and every call into
`cuda-bindings` and Triton's launcher. It leaves out the commit or release that follows, the pool's
own process, and NVIDIA's driver, in whose place is a library that returns at once. The time to the
first launch is wall-clock, so it includes the pool's time to find slots, which for a store means
evicting as many."""

if __name__ == "__main__":
    print(report())
