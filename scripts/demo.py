"""A chat with a tiny hybrid model outlives its engine: `make demo`."""

import json
import re
import signal
import sys
import tempfile
import time
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table

from tests.support.chat_models import GENERATION_PROMPT_TOKENS, add_chat_template
from tests.support.chat_scripts import message
from tests.support.pools import PoolProcess
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import CONNECTOR, RIGHT_GAP, VllmServer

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
    """The template drops reasoning from the history, so the reply does not come back as it was."""
    messages = [message("system", 2800, "demo"), message("user", 200, "first")]
    with step("Start vLLM, whose connector starts the pool"):
        engine = serve(model, pool)
    with engine:
        for line in re.findall(r"kvplug geometry: (.*)", engine.log):
            console.print(f"     geometry: {line}", markup=False)
        with step("Ask a question under a system prompt of 2,800 tokens"):
            first = engine.chat(messages, 20)
            engine.forget()
        with step("Kill vLLM with SIGKILL"):
            engine.kill()

    with step("Start vLLM again"):
        engine = serve(model, pool)
    with engine:
        engine.chat([message("user", 8, "warm up")], 1)
        messages += [{"role": "assistant", "content": first.text}, message("user", 10, "next")]
        with step("Send the chat's next turn"):
            warm = engine.chat(messages, 1)
        with step("Send it again, with no cache"):
            return first, warm, engine.cold(warm.prompt, 1)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as folder, PoolProcess(start=False) as pool:
        with step("Build a tiny GDN hybrid"):
            model = add_chat_template(build_tiny_model("gdn", folder, avoid_amx=True))
        first, warm, cold = converse(model, pool)

    table = Table.grid(padding=(0, 3))
    table.add_row("tokens reused", f"{warm.reused:,} of {len(warm.prompt):,}")
    table.add_row("time to first token, cold", f"{cold.seconds * 1000:,.0f} ms")
    table.add_row("time to first token, warm", f"{warm.seconds * 1000:,.0f} ms")
    table.add_row("log-probability gap", f"{warm.gap(cold):.3f} (rounding stays under {RIGHT_GAP})")
    console.print()
    console.print(table)
    if warm.reused != len(first.prompt) - GENERATION_PROMPT_TOKENS or warm.gap(cold) >= RIGHT_GAP:
        sys.exit("The next turn did not resume as it should.")


if __name__ == "__main__":
    main()
