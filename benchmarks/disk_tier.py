"""The disk tier compared with plain files: `python -m benchmarks.disk_tier`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tier_table import ROUNDS, TOTAL_BYTES, table
from vllm_kvplug.cli.bench.tier_speed import time_rounds
from vllm_kvplug.sizes import format_size

COLUMNS = {
    "get, GB/s": lambda s: TOTAL_BYTES / 1e9 / s["get"],
    "get speed / plain file read": lambda s: s["file_read"] / s["get"],
    "put speed / plain file write": lambda s: s["file_write"] / s["put"],
    "load time with writes queued / when idle": lambda s: s["busy_load"] / s["idle_load"],
}
METHOD = f"""\
A private pool writes {format_size(TOTAL_BYTES)} through LMCache and loads it again on several
threads, checksums included; one thread writes and reads the same bytes as plain files, with no
check. Both work in the page cache, so this is the software's cost and not a device's speed. The
last column loads a quarter of the records while a second full set is queued for writing. Each
ratio is taken within one of {ROUNDS} rounds, as in `kvplug bench tier lmcache+fs:///PATH`."""


def _in_a_new_folder(*workload):
    with TemporaryDirectory() as folder:
        _, timed = time_rounds(f"lmcache+fs://{folder}", Path(folder), *workload)
    return timed


# Targets: a get at 0.7 of a plain read, and a load with writes queued within 2 times an idle one.
def report():
    return f"{table(_in_a_new_folder, (256 << 10, 4 << 20, 32 << 20), COLUMNS)}\n\n{METHOD}"


if __name__ == "__main__":
    print(report())
