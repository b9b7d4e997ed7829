"""What holds for every command."""

import re
import shlex
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from tests.support.commands import kvplug
from vllm_kvplug.cli.main import app


def commands(command, words=()):
    yield pytest.param(words, command, id=" ".join(("kvplug", *words)))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


@pytest.mark.parametrize(("words", "command"), list(commands(typer.main.get_command(app))))
def test_help_has_an_example_that_parses_and_json_is_offered(words, command):
    shown = CliRunner().invoke(app, [*words, "--help"], env={"COLUMNS": "400"}).output
    example = re.search(r"Example: .*?\bkvplug ([^)>|\n]*)", shown)[1]
    assert example.startswith(" ".join(words))
    if not hasattr(command, "commands"):
        assert command.make_context("kvplug", shlex.split(example)[len(words) :]).params
        assert "--json" in shown


def test_the_version_is_the_installed_one():
    assert CliRunner().invoke(app, ["--version"]).output == f"kvplug {version('vllm-kvplug')}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["serve", "--pool-size", "lots"], 2, "pool_size: 'lots' is not a size"),
        (["serve", "--pool-size", "900TiB"], 2, "set pool_size to"),
        (["serve", "--storage", "/mnt/kv"], 2, "lmcache+fs:///mnt/kv"),
        (["serve", "--socket", "/dev/null/pool.sock"], 2, "cannot create"),
        (["doctor", "--config", "\x1b[2J.toml"], 2, "expected a path"),
        (["stop", "--config", "."], 2, "Is a directory"),
        (["stats", "--watch"], 1, "no pool answers"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, arguments, status, cause):
    ended = kvplug(*arguments, env={"KVPLUG_SOCKET": str(tmp_path / "s")})
    assert (ended.returncode, ended.stdout) == (status, "")
    (line,) = ended.stderr.splitlines()
    assert line.startswith("kvplug: ")
    assert line.isprintable()
    assert cause in line
