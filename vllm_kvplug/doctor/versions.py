"""What is installed, read from package metadata."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata

from vllm_kvplug.doctor.finding import Finding, failed, ok, warning

_TESTED_ENGINES = {"vllm": ((0, 32), (0, 35)), "sglang": ((1, 0), (1, 0))}
_LIBRARIES = ("torch", "numba", "lmcache", "dlslime", "mooncake-transfer-engine-non-cuda")


def check_versions() -> Iterator[Finding]:
    installed = [f"{name} {v}" for name in ("vllm-kvplug", *_LIBRARIES) if (v := _version(name))]
    yield ok("versions", ", ".join([f"Python {platform.python_version()}", *installed]))
    engines = {name: version for name in _TESTED_ENGINES if (version := _version(name))}
    if not engines:
        yield ok("engine", "none in this environment, which is enough for a pool")
    for name, version in engines.items():
        yield _check_engine(name, version)


def _check_engine(name: str, version: str) -> Finding:
    if name == "vllm":
        if not metadata.entry_points(group="vllm.general_plugins", name="kvplug"):
            fix = "Install vllm-kvplug with pip: PYTHONPATH alone does not register it."
            return failed(name, f"{version} will not find the connector", fix)
        if "kvplug" not in os.environ.get("VLLM_PLUGINS", "kvplug").split(","):
            fix = "Add kvplug to VLLM_PLUGINS, or unset it."
            return failed(name, f"{version} is told by VLLM_PLUGINS not to load the connector", fix)
    oldest, newest = _TESTED_ENGINES[name]
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return ok(name, version)
    tested = " to ".join(f"{major}.{minor}" for major, minor in sorted({oldest, newest}))
    return warning(name, f"{version} is untested", f"If it fails to start, use {name} {tested}.")


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
