"""The host's share of a GPU copy, with no GPU: `python -m benchmarks.copy_host_time`."""

import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import torch

from benchmarks.spread import Spread
from tests.support import vendor_libraries
from tests.support.pools import PoolProcess
from vllm_kvplug.cli.bench.copy_cases import LLAMA_70B, Workload
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.connector.jobs import LoadJob, StoreJob
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.transfer.gpu import GpuCopier

TOKENS, ROUNDS = 32_768, 21
TARGET_MS = 2


def measure():
    workload = Workload(LLAMA_70B, TOKENS * 80 * 512, torch.device("cpu"))
    shard = Shard("llama", 0, LLAMA_70B.group, workload.pages.layout.row_bytes)
    schema = Schema.of(Geometry((LLAMA_70B.group,), LLAMA_70B.slot_tokens), [shard])
    scope, times, submits, requests = schema.scope("llama"), {}, [], []
    with tempfile.TemporaryDirectory() as folder, PoolProcess(size="3GiB") as pool:
        driver, _ = vendor_libraries.cuda_driver(Path(folder), copies=False)
        copier = GpuCopier(driver)
        with driver.current():
            kernel = timed(driver.load_kernel(), submits)
        driver.copy = timed(driver.copy, submits)
        copier.prepare(pool.client(scope).memory)
        time.sleep(3)  # For the thread that maps the pool's pages.

        mover = Mover(pool.settings, schema, scope, [(shard, workload.pages)], copier)
        with (
            closing(mover),
            mock.patch.object(PoolClient, "call", timed(PoolClient.call, requests)),
        ):
            for turn in range(2 * (1 + ROUNDS)):
                method, copier.kernel = ("kernel", kernel) if turn % 2 else ("DMA", None)
                keys = Chain(derive_key(turn), range(TOKENS), LLAMA_70B.slot_tokens).keys(TOKENS)
                tables = [random.Random(turn).sample(workload.table, len(workload.table))]
                for direction, move, job in (
                    ("store", mover.store, StoreJob(keys, 0, tables)),
                    ("load", mover.load, LoadJob(keys, None, range(TOKENS), tables)),
                ):
                    submits.clear()
                    requests.clear()
                    started_ms = cpu_ms()
                    assert move(job).result().size_bytes == workload.size_bytes
                    request_ms = requests[0][1] - requests[0][0]
                    figures = submits[-1][1] - started_ms - request_ms, request_ms, len(submits)
                    times.setdefault((method, direction), []).append(figures)
    return {name: rounds[1:] for name, rounds in sorted(times.items(), reverse=True)}


def cpu_ms():
    return 1e3 * time.process_time()


def timed(function, calls):
    """Appends each call's start and end to `calls`."""

    def call(*arguments):
        started_ms = cpu_ms()
        result = function(*arguments)
        calls.append((started_ms, cpu_ms()))
        return result

    return call


def report():
    lines = [
        "| method | job | plan and submit, ms | request to the pool, ms | launches or calls |",
        "|---|---|---|---|---|",
    ]
    for (method, direction), rounds in measure().items():
        plan, request, calls = map(Spread.of, zip(*rounds, strict=True))
        lines.append(f"| {method} | {direction} | {plan} | {request} | {calls:.0f} |")
    return "\n".join([*lines, "", METHOD])


METHOD = f"""\
One rank of Llama-3.1-70B at TP8 copies {TOKENS:,} tokens in shuffled blocks of 16, which is 1.3 GB
in runs of 8 KiB. kvplug uses the kernel for these, and aims to plan and submit them in under
{TARGET_MS} ms. DMA is forced, for comparison. Times are the worker's CPU time, from handing the job
to the mover until its last launch or call returns. The first column covers projection, bounds
checks, tables, and every call into `cuda-bindings` and Triton's launcher. The request reserves or
pins the slots in a real pool, whose own time is not counted. No GPU takes part: a library that
returns at once stands in for NVIDIA's driver, which adds its own time per launch and descriptor."""

if __name__ == "__main__":
    print(report())
