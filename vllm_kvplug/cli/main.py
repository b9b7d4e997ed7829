"""The `kvplug` entry point. Commands import torch, numpy and the daemon only when they run."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from vllm_kvplug.cli.bench.copy import bench_copy
from vllm_kvplug.cli.bench.tier import bench_tier
from vllm_kvplug.cli.clear import clear
from vllm_kvplug.cli.doctor import doctor
from vllm_kvplug.cli.flags import flags
from vllm_kvplug.cli.ls import ls
from vllm_kvplug.cli.models import models
from vllm_kvplug.cli.plan import plan
from vllm_kvplug.cli.replay import replay
from vllm_kvplug.cli.restart import restart
from vllm_kvplug.cli.serve import serve
from vllm_kvplug.cli.stats import stats
from vllm_kvplug.cli.stop import stop
from vllm_kvplug.cli.terminal import printable
from vllm_kvplug.errors import ConfigError, KVPlugError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
bench = typer.Typer(no_args_is_help=True, help="Measure this host.\n\nExample: kvplug bench copy")
app.command()(serve)
app.command()(stats)
app.command()(ls)
app.command()(clear)
app.command()(restart)
app.command()(stop)
app.command()(doctor)
app.command()(flags)
app.command()(plan)
app.command()(models)
app.command()(replay)
app.add_typer(bench, name="bench")
bench.command("copy")(bench_copy)
bench.command("tier")(bench_tier)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvplug {version('vllm-kvplug')}")
        raise typer.Exit


@app.callback()
def kvplug(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A KV cache for hybrid models on vLLM and SGLang.

    Example: kvplug plan kimi-k3 --tp 8 --dcp 8
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's text, in an ASCII locale.
    try:
        app()
    except KVPlugError as error:
        lines = f"kvplug: {error}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
