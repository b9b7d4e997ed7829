"""Whatever the package imports is declared in pyproject.toml, or comes with an engine."""

import ast
import re
import sys
import tomllib
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).parents[1]
WITH_AN_ENGINE = {"cuda", "llvmlite", "numba", "sglang", "torch", "triton", "vllm"}
DISTRIBUTION_OF = {"mooncake": "mooncake-transfer-engine-non-cuda"}


def imported_packages():
    for path in (ROOT / "vllm_kvplug").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {project["name"], *(re.match(r"[\w-]+", line)[0] for line in requirements)}
    packages = set(imported_packages()) - sys.stdlib_module_names - WITH_AN_ENGINE
    needed = {DISTRIBUTION_OF.get(name, name.replace("_", "-")) for name in packages}
    assert needed - declared == set()
