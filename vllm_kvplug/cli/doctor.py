"""`kvplug doctor`: can this host run the pool with these settings?"""

import json
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_kvplug.cli.gpu_check.run import run_gpu_checks
from vllm_kvplug.cli.options import Config, Json, Listen, PoolSize, Socket, Storage
from vllm_kvplug.cli.terminal import printable
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.detach import read_given
from vllm_kvplug.doctor import run_checks
from vllm_kvplug.doctor.finding import CheckStatus, Finding
from vllm_kvplug.doctor.tiers import report_round_trip
from vllm_kvplug.errors import ConfigError

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def doctor(
    pool_size: PoolSize = None,
    storage: Storage = None,
    listen: Listen = None,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Check and measure the GPU's copies instead: 5 minutes.")
    ] = False,
    report: Annotated[
        Path, typer.Option(metavar="FILE", help="Where --gpu writes its JSON report.")
    ] = Path("kvplug-gpu.json"),
    round_trip: Annotated[bool, typer.Option("--round-trip", hidden=True)] = False,
) -> None:
    """Check versions, the socket, memory, RDMA and each tier, and say how to fix what fails.

    Run it as the pool's user, with the pool's settings. It exits with 1 if a check fails.

    Example: kvplug doctor --config /etc/kvplug.toml
    """
    if round_trip:
        report_round_trip(*Settings.parse(read_given()).storage)
    flags = {"pool_size": pool_size, "storage": storage or None, "listen": listen}
    settings = Settings.parse(flags | {"socket": socket, "config": config})
    if gpu:
        _write_report(report, "")  # Find out now, and not after five minutes, if that fails.
    findings = []
    for finding in run_gpu_checks() if gpu else run_checks(settings):
        findings.append(finding)
        if not as_json:
            _show(finding)
    healthy = all(finding.status is not CheckStatus.FAILED for finding in findings)
    text = json.dumps({"ok": healthy, "checks": msgspec.to_builtins(findings)}, indent=2)
    if gpu:
        _write_report(report, text + "\n")
        print(printable(f"The report is in {report}"), file=sys.stderr)
    if as_json:
        print(text)
    raise typer.Exit(0 if healthy else 1)


def _write_report(path: Path, text: str) -> None:
    try:
        path.write_text(text)
    except OSError as error:
        raise ConfigError(f"--report: cannot write {str(path)!r}: {error.strerror}") from None


def _show(finding: Finding) -> None:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=8, style=_COLOURS[finding.status])
    table.add_column(width=13, style="bold")
    table.add_column(overflow="fold")
    table.add_row(finding.status, finding.check, Text(printable(finding.detail)))
    if finding.fix:
        table.add_row("", "", Text(printable(finding.fix), style="italic"))
    Console().print(table)
