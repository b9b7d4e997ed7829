"""Loads from a peer over tcp://, beside plain sockets: `python -m benchmarks.tcp_tier`."""

from benchmarks.spread import Spread
from vllm_kvplug.shm.tiering.bench_peer import time_rounds
from vllm_kvplug.sizes import format_size

ROUNDS = 15
TOTAL_BYTES = 256 << 20
RECORD_BYTES = (256 << 10, 4 << 20, 64 << 20)


def _figures(record_bytes):
    timed = time_rounds("tcp://127.0.0.1:0", record_bytes, TOTAL_BYTES // record_bytes, ROUNDS)
    return {
        "get_gb_per_s": Spread.of(TOTAL_BYTES / 1e9 / one.get for one in timed),
        "get_vs_socket": Spread.of(one.socket / one.get for one in timed),
        "first_get_vs_socket": Spread.of(one.socket / one.first_get for one in timed),
        "get_vs_four_sockets": Spread.of(one.four_sockets / one.get for one in timed),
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
            "| record | load, GB/s | of one plain socket (target 0.8) "
            "| the same, on a first load | of four plain sockets |",
            "|---|---|---|---|---|",
            *rows,
            "",
            f"One pool loads {format_size(TOTAL_BYTES)} from another over loopback, on up to four "
            "connections, and verifies every checksum; plain sockets then move the same bytes "
            "between the same memories, with no check. A first load also connects, and makes the "
            f"peer compute the checksums. Each ratio is taken within one of {ROUNDS} rounds, as in "
            "`kvplug bench tier tcp://127.0.0.1:0`. Speed on a real NIC is unmeasured.",
        ]
    )


if __name__ == "__main__":
    print(report())
