"""A conversation with a tiny hybrid model outlives its engine: `make demo`."""

import json
import re
import signal
import sys
import tempfile
import time
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table

from tests.support.pools import PoolProcess
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import CONNECTOR, RIGHT_GAP, VllmServer, tokens

console = Console(highlight=False)


@contextmanager
def step(what):
    started = time.monotonic()
    if not console.is_terminal:
        console.print(f"{what}...")
    with console.status(what):
        yield
    console.print(f"[green]done[/] {what} ({time.monotonic() - started:.1f} s)")


def serve(model, pool):
    """With no settings. The socket is private only so that a pool of yours is left alone."""
    flags = ["--kv-transfer-config", json.dumps(CONNECTOR)]
    return VllmServer(model, *flags, env={"KVPLUG_SOCKET": str(pool.socket)})


def converse(model, pool):
    with step("Start vLLM, whose connector starts the pool"):
        engine = serve(model, pool)
    with engine:
        for line in re.findall(r"kvplug geometry: (.*)", engine.log):
            console.print(f"     geometry: {line}", markup=False)
        with step("Send a turn of 3,000 tokens, and get 20"):
            first = engine.complete(tokens(3000, "first turn"), 20)
            engine.forget()
        with step("Kill vLLM with SIGKILL"):
            engine.kill()

    with step("Start vLLM again"):
        engine = serve(model, pool)
    with engine:
        engine.complete(tokens(8, "warm up"), 1)
        with step("Send the next turn"):
            warm = engine.complete(first.transcript + tokens(5, "next turn"), 1)
        with step("Send it again, with no cache"):
            return warm, engine.cold(warm.prompt, 1)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as folder, PoolProcess(start=False) as pool:
        with step("Build a tiny GDN hybrid"):
            model = build_tiny_model("gdn", folder)
        warm, cold = converse(model, pool)

    table = Table.grid(padding=(0, 3))
    table.add_row("tokens reused", f"{warm.reused:,} of {len(warm.prompt):,}")
    table.add_row("time to first token, cold", f"{cold.seconds * 1000:,.0f} ms")
    table.add_row("time to first token, warm", f"{warm.seconds * 1000:,.0f} ms")
    table.add_row("log-probability gap", f"{warm.gap(cold):.3f} (rounding stays under {RIGHT_GAP})")
    console.print()
    console.print(table)
    if warm.reused != 3019 or warm.gap(cold) >= RIGHT_GAP:
        sys.exit("The next turn did not resume as it should.")


if __name__ == "__main__":
    main()
