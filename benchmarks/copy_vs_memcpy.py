"""`kvplug bench copy`, with its spread over runs: `python -m benchmarks.copy_vs_memcpy`."""

import json
import subprocess
import sys

from benchmarks.spread import Spread

RUNS = 3


def measure():
    command = [sys.executable, "-m", "vllm_kvplug", "bench", "copy", "--json"]
    return [json.loads(subprocess.check_output(command)) for _ in range(RUNS)]


# Targets, relative to memcpy: 0.8; 0.4 for the CPU backend's layout; 0.9 on a GPU.
def report():
    lines = [
        "| case | store, GB/s | store speed / memcpy | load speed / memcpy |",
        "|---|---|---|---|",
    ]
    for runs in zip(*measure(), strict=True):
        rate, store, load = (
            Spread.of(run[name] for run in runs)
            for name in ("store_gb_per_s", "store_vs_memcpy", "load_vs_memcpy")
        )
        lines.append(f"| {runs[0]['case']} | {rate:.1f} | {store} | {load} |")
    return "\n".join([*lines, "", METHOD])


METHOD = f"""\
The figures are from {RUNS} runs of `kvplug bench copy`, which moves at least 256 MiB per case on
one thread and checks the bytes. The memcpy is one call between page-aligned buffers.
`--device cuda` compares with one copy to or from pinned memory."""

if __name__ == "__main__":
    print(report())
