"""The disk tier beside plain files: `python -m benchmarks.disk_tier`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.spread import Spread
from vllm_kvplug.shm.tiering.bench import time_rounds
from vllm_kvplug.sizes import format_size

ROUNDS = 15
TOTAL_BYTES = 256 << 20
RECORD_BYTES = (256 << 10, 4 << 20, 32 << 20)


def _figures(record_bytes):
    with TemporaryDirectory() as folder:
        url, records = f"lmcache+fs://{folder}", TOTAL_BYTES // record_bytes
        _, timed = time_rounds(url, Path(folder), record_bytes, records, ROUNDS)
    return {
        "get_gb_per_s": Spread.of(TOTAL_BYTES / 1e9 / one.get for one in timed),
        "get_vs_file": Spread.of(one.read / one.get for one in timed),
        "put_vs_file": Spread.of(one.write / one.put for one in timed),
        "busy_vs_idle": Spread.of(one.busy / one.idle for one in timed),
    }


def measure():
    return {record_bytes: _figures(record_bytes) for record_bytes in RECORD_BYTES}


def report():
    rows = (
        f"| {format_size(record_bytes)} | {' | '.join(map(str, figures.values()))} |"
        for record_bytes, figures in measure().items()
    )
    return "\n".join(
        [
            "| record | get, GB/s | get, of a plain read (target 0.7) | put, of a plain write "
            "| time of a load behind writes, over idle (target at most 2) |",
            "|---|---|---|---|---|",
            *rows,
            "",
            f"A private pool writes {format_size(TOTAL_BYTES)} through LMCache and loads it again "
            "on several threads, checksums included; one thread writes and reads the same bytes "
            "as plain files, with no check. Both work in the page cache, so this is the software's "
            "cost and not a device's speed. The last column loads a quarter of the records while "
            f"as much as was written is queued again. Each ratio is taken within one of {ROUNDS} "
            "rounds, as in `kvplug bench tier lmcache+fs:///PATH`.",
        ]
    )


if __name__ == "__main__":
    print(report())
