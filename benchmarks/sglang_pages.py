"""Stores and loads through SGLang's radix cache and our linker, at page sizes 1, 16 and 64.

Run `python -m benchmarks.sglang_pages`. It measures in the environment that `make bench`
builds, with no model running.
"""

import json
import os
import subprocess
from typing import NamedTuple

from benchmarks.spread import Spread
from tests.support.sglang_server import BIN, ENVIRONMENT


class Row(NamedTuple):
    case: str
    pages: str
    store_vs_memcpy: Spread
    load_vs_memcpy: Spread
    load_vs_largest_page: Spread
    object_bytes: int


def measure() -> list[Row]:
    command = [BIN / "python", "-m", "benchmarks.sglang_rounds"]
    ended = subprocess.run(
        command, cwd=BIN.parents[1], env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(ended.stderr[-4000:])
    rows = []
    for case, pages in json.loads(ended.stdout.splitlines()[-1]).items():
        largest = pages["64"]
        for page, rounds in pages.items():
            rows.append(
                Row(
                    case,
                    page,
                    Spread.of([each["memcpy_s"] / each["store_s"] for each in rounds]),
                    Spread.of([each["memcpy_s"] / each["load_s"] for each in rounds]),
                    Spread.of(
                        [b["load_s"] / a["load_s"] for a, b in zip(rounds, largest, strict=True)]
                    ),
                    rounds[0]["object_bytes"],
                )
            )
    return rows


def report() -> str:
    lines = [
        "| cache | page size | store speed / memcpy | load speed / memcpy "
        "| load / load at page size 64 | object size |",
        "|---|---|---|---|---|---|",
    ]
    for case, page, *ratios, object_bytes in measure():
        cells = " | ".join(map(str, ratios))
        lines.append(f"| {case} | {page} | {cells} | {object_bytes / 2**20:.0f} MiB |")
    method = (
        "Each figure is a ratio of speeds within one round. A prompt of "
        "about 256 MiB of KV, in host memory, goes through SGLang's radix cache to a pool and "
        "back, its pages shuffled except in the rows marked in order. The times include SGLang's "
        "page hashes and tree, and the lookup. An object is what the pool and its tiers store."
    )
    return "\n".join([*lines, "", method])


if __name__ == "__main__":
    print(report())
