"""The commands and links in the README and the manual work."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.commands import kvplug, options_of
from tests.support.vllm_server import CONNECTOR

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def commands(program, *pages):
    blocks = [
        b for p in pages for b in re.findall(r"```(?:sh|console)\n(.*?)```", p.read_text(), re.S)
    ]
    lines = re.findall(
        rf"(?:^|^\$ |\$\()({program} [^)\n]*)", "".join(blocks).replace("\\\n", ""), re.M
    )
    assert lines
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.slow
def test_the_readmes_commands_run(pool):
    for _, *arguments in commands("kvplug", README):
        ended = kvplug(*arguments, env={"KVPLUG_SOCKET": str(pool.socket)})
        assert (ended.returncode, bool(ended.stdout)) == (0, True), ended.stdout + ended.stderr


def test_the_readmes_connector_is_the_one_that_engine_tests_start():
    ((*_, flag, config),) = commands("vllm serve", README)
    assert (flag, json.loads(config)) == ("--kv-transfer-config", CONNECTOR)


def test_every_pages_commands_parse():
    assert all(map(options_of, commands("kvplug", *PAGES)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_engines_log_has_strayed_into_a_page(page):
    assert not re.findall(r"\b[A-Z]+ \d\d-\d\d \d\d:\d\d:\d\d", page.read_text())


def test_every_make_target_exists():
    named = {
        t for p in PAGES for t in re.findall(r"(?:`|^(?=.*#))make ([\w-]+)", p.read_text(), re.M)
    }
    assert "demo" in named
    assert named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
