"""The socket, and the pool that answers on it."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from vllm_kvplug.client.admin import read_stats
from vllm_kvplug.client.connection import NoPool
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.doctor.finding import Finding, failed, ok, warning
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.rpc.endpoint import log_path
from vllm_kvplug.shm.memory import PAGE_BYTES
from vllm_kvplug.shm.stats import PoolStats
from vllm_kvplug.sizes import format_size

_SOCKET_FIX = "Set `socket` or KVPLUG_SOCKET to a path in a folder of your own."


def check_socket(settings: Settings) -> tuple[Finding, PoolStats | None]:
    path = settings.socket
    try:
        stats = read_stats(path, settings.pool_timeout)
    except NoPool:
        return _check_unused_socket(settings), None
    except ConfigError as error:
        return failed("socket", str(error), _SOCKET_FIX), None
    except PoolError as error:
        step = "Then" if "kvplug stop" in str(error) else "Run `kvplug stop`, and"
        return failed("socket", str(error), f"{step} start the pool again."), None
    detail = f"a pool (pid {stats.pid}, {stats.clients:,} clients) answers on {path}"
    return ok("socket", detail), stats


def check_running_pool(settings: Settings, stats: PoolStats) -> Iterator[Finding]:
    # A pool with tiers keeps one page for itself.
    if settings.pool_size and abs(settings.pool_size - stats.size_bytes) >= 2 * PAGE_BYTES:
        sizes = f"{format_size(stats.size_bytes)}, not {format_size(settings.pool_size)}"
        fix = "Run `kvplug restart --pool-size`. If the size stays, memory ran short: see its log."
        yield warning("pool", f"the running pool has {sizes}", fix)
    if settings.storage and len(settings.storage) != len(stats.tiers):
        counts = f"{len(stats.tiers)} tiers, not {len(settings.storage)}"
        yield warning("pool", f"the running pool has {counts}", "Restart it with these settings.")
    for tier, figures in stats.tiers.items():
        if not figures["up"]:
            fix = f"The cause is in its log: its standard error, or {log_path(settings.socket)}."
            yield failed("pool", f"the running pool cannot reach {tier}", fix)
    if advice := stats.counters.advice():
        detail, _, cause = advice.partition(": ")
        yield warning("hits", detail.lower(), f"Most likely, {cause}")


def _check_unused_socket(settings: Settings) -> Finding:
    path = settings.socket
    if obstacle := _obstacle(path):
        return failed("socket", f"no pool can serve on {path}: {obstacle}", _SOCKET_FIX)
    if settings.autostart:
        return ok("socket", f"no pool runs on {path}; an engine will start one")
    detail = f"no pool runs on {path}, and autostart is off"
    return warning("socket", detail, "Run `kvplug serve` with the same settings.")


def _obstacle(path: Path) -> str | None:
    """Why no socket can be bound at `path`, if none can.

    It creates no folder to find out: one made by root would lock out the service's user.
    """
    if os.path.lexists(path) and not stat.S_ISSOCK(path.lstat().st_mode):
        return "it exists and is not a socket"
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if not folder.is_dir():
        return f"{folder} is not a folder"
    if folder == path.parent and folder.lstat().st_uid not in (0, os.geteuid()):
        return f"{folder} belongs to another user"
    return None if os.access(folder, os.W_OK | os.X_OK) else f"{folder} is not writable"
