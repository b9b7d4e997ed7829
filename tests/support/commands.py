"""The `kvplug` command as a user runs it, and the pool's metrics as Prometheus reads them."""

import json
import os
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from tests.support.pools import KVPLUG, free_port
from vllm_kvplug.cli.main import app


def kvplug(*arguments, env=None):
    return subprocess.run(
        [*KVPLUG, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | {"COLUMNS": "400"} | (env or {}),
        timeout=300,
    )


def manage(pool, *arguments, status=0):
    """What a command says as JSON about `pool`. It runs in this process, to save time."""
    ended = CliRunner().invoke(app, [*arguments, "--socket", str(pool.socket), "--json"])
    assert ended.exit_code == status, (ended.output, ended.exception)
    return json.loads(ended.stdout)


def options_of(words):
    """A command line's options, parsed and not run."""
    program, name, *arguments = words
    assert Path(program).name == "kvplug"
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def free_address():
    return f"127.0.0.1:{free_port()}"


def scrape(address):
    """Each sample's value, by its name and then its labels' values."""
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
