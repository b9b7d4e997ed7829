"""How much memory this process can still take, by the host's and its cgroups' accounts."""

import re
from collections.abc import Iterator
from pathlib import Path

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.sizes import format_size

SPARE_BYTES = 256 << 20
"""Never taken: the pool's own process needs it."""

# The files of a limit and a usage, and the figures in memory.stat that can be reclaimed.
_CGROUP_V2 = ("memory.max", "memory.current", r"(?:in)?active_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file")


def available_bytes(root: Path = Path("/")) -> int:
    meminfo = (root / "proc/meminfo").read_text()
    host_bytes = 1024 * _sum_of(r"MemAvailable:", meminfo)
    return max(min([host_bytes, *_cgroup_headrooms(root)]), 0)


def default_pool_bytes(free_bytes: int) -> int:
    """A quarter, in steps of 64 MiB, which leaves the engine the rest."""
    return max(free_bytes // 4 >> 26, 1) << 26


def choose_pool_bytes(wanted_bytes: int | None, free_bytes: int) -> int:
    """`wanted_bytes` or the default, if it can be had."""
    most_bytes = max(free_bytes - SPARE_BYTES, 0) * 19 // 20  # The index and page tables grow too.
    size_bytes = wanted_bytes or default_pool_bytes(free_bytes)
    if size_bytes > most_bytes:
        fix = f"set pool_size to {most_bytes >> 20}MiB or less, or " if most_bytes >> 20 else ""
        raise ConfigError(
            f"a pool of {format_size(size_bytes)} does not fit in the {format_size(free_bytes)} "
            f"that this host and cgroup have free: {fix}raise the memory limit"
        )
    return size_bytes


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        # In a container the path may not exist, and the mount itself is our cgroup.
        group = Path(path.lstrip("/"))
        for folder in (mount / level for level in (group, *group.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield room + _sum_of(reclaimable, (folder / "memory.stat").read_text())
            except (OSError, ValueError):  # No such level, or a limit of "max".
                continue


def _sum_of(name: str, table: str) -> int:
    return sum(map(int, re.findall(rf"^{name}\s+(\d+)", table, re.MULTILINE)))
