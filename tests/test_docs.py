"""The commands, links and source names in the README and the manual work."""

import ast
import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from tests.support.commands import kvplug, options_of
from tests.support.vllm_server import CONNECTOR

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "vllm_kvplug"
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


def test_source_paths_exist():
    """A path starts at the repository's root or at the package."""
    path = r"`([a-z][\w-]*(?:/[\w.-]+)*/(?:[\w.-]+\.(?:py|toml|sh))?)`"
    named = {each for page in PAGES for each in re.findall(path, page.read_text())}
    assert {"connector/request.py", "storage/"} <= named
    assert not {p for p in named if not ((ROOT / p).exists() or (PACKAGE / p).exists())}


def test_the_requests_page_names_classes_and_members_that_its_files_define():
    page = (ROOT / "docs/request.md").read_text()
    sources = [PACKAGE / path for path in re.findall(r"`(?!tests/)([\w/]+\.py)`", page)]
    defined = {"None"}
    for source in set(sources):
        for node in ast.parse(source.read_text()).body:
            if isinstance(node, ast.ClassDef):
                members = [m.name for m in node.body if hasattr(m, "name")]
                members += [m.target.id for m in node.body if isinstance(m, ast.AnnAssign)]
                defined |= {node.name, *(f"{node.name}.{member}" for member in members)}
    named = set(re.findall(r"`([A-Z]\w+(?:\.\w+)?)`", page))
    assert "Mover.load" in named
    assert sorted(named - defined) == []


def test_the_layout_lists_the_layers_in_order():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (layers,) = [c["layers"] for c in config["tool"]["importlinter"]["contracts"] if "layers" in c]
    listed = re.findall(r"^  (\w+)/ ", (ROOT / "docs/contributing.md").read_text(), re.M)
    assert listed == re.findall(r"\w+", " ".join(layers))
