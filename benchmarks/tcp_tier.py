"""Loads from a tcp:// peer, compared with plain sockets: `python -m benchmarks.tcp_tier`."""

from functools import partial

from benchmarks.tier_table import ROUNDS, TOTAL_BYTES, table
from vllm_kvplug.cli.bench.peer_speed import time_rounds
from vllm_kvplug.sizes import format_size

URL = "tcp://127.0.0.1:0"
COLUMNS = {
    "load, GB/s": lambda s: TOTAL_BYTES / 1e9 / s["get"],
    "speed / one plain socket": lambda s: s["socket"] / s["get"],
    "the same, on a first load": lambda s: s["socket"] / s["first_get"],
    "speed / four plain sockets": lambda s: s["four_sockets"] / s["get"],
}
METHOD = f"""\
One pool loads {format_size(TOTAL_BYTES)} from another over loopback, on up to four connections, and
verifies every checksum; plain sockets then move the same bytes between the same buffers, with no
check. A first load also connects, and makes the peer compute the checksums. Each ratio is taken
within one of {ROUNDS} rounds, as in `kvplug bench tier {URL}`."""


# Target: 0.8 of one plain socket.
def report():
    return (
        f"{table(partial(time_rounds, URL), (256 << 10, 4 << 20, 64 << 20), COLUMNS)}\n\n{METHOD}"
    )


if __name__ == "__main__":
    print(report())
