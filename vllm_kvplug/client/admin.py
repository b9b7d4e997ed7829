"""What the command line asks of a running pool. These calls never start one."""

import contextlib
import math
import os
import select
import signal
import time
from pathlib import Path
from typing import TypeVar

from vllm_kvplug.client.connection import NoPool, PoolConnection, WrongVersion
from vllm_kvplug.client.launch import TIER_VARIABLES, pool_command
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.rpc.protocol import (
    Clear,
    Cleared,
    Hello,
    List,
    Listing,
    NotRestarted,
    Report,
    Request,
    Restart,
    Restarted,
    Stats,
    Stop,
)
from vllm_kvplug.shm.clears import Target
from vllm_kvplug.shm.linux import pidfd_open
from vllm_kvplug.shm.stats import PoolStats

_TIMEOUT_S = 10.0
_RESTART_TIMEOUT_S = 3600.0
"""The pool limits each step itself. Some take minutes on a large pool."""

Expected = TypeVar("Expected")


def read_stats(path: Path, timeout_s: float = _TIMEOUT_S) -> PoolStats:
    return _ask(path, Stats(), Report, timeout_s).stats


def list_pool(path: Path, timeout_s: float = _TIMEOUT_S) -> Listing:
    return _ask(path, List(), Listing, timeout_s)


def clear_pool(path: Path, target: Target) -> Cleared:
    """Waits until the tiers have been scanned, however large they are."""
    return _ask(path, Clear(*target), Cleared, math.inf)


def _ask(path: Path, command: Request, expected: type[Expected], timeout_s: float) -> Expected:
    connection = PoolConnection(path, Hello(None))
    try:
        reply = connection.wait(connection.send(command), timeout_s)
    finally:
        connection.close("done")
    if not isinstance(reply, expected):
        raise PoolError(
            f"the pool (pid {connection.pool_pid}) does not answer; `kvplug stop` ends it"
        )
    return reply


def restart_pool(settings: Settings, overrides: dict[str, object]) -> Restarted:
    """Have the pool on `settings.socket` hand itself to this release, or to `pool_command`."""
    environment = {name: v for name, v in os.environ.items() if name.startswith(TIER_VARIABLES)}
    connection = PoolConnection(settings.socket, Hello(None))
    try:
        reply = None
        if connection.wait(connection.greeting, _TIMEOUT_S):
            request = Restart(pool_command(settings), overrides, environment)
            reply = connection.wait(connection.send(request), _RESTART_TIMEOUT_S)
    except PoolError:
        if isinstance(connection.error, WrongVersion):
            raise PoolError(
                "the pool is from a release that cannot hand its memory to this one. "
                "End it with `kvplug stop`, and start it again"
            ) from None
        raise
    finally:
        connection.close("done")
    if isinstance(reply, NotRestarted):
        kind = ConfigError if reply.is_config_error else PoolError
        raise kind(f"not restarted, and the old pool goes on: {reply.reason}")
    if not isinstance(reply, Restarted):
        raise PoolError(
            f"the pool (pid {connection.pool_pid}) does not answer; `kvplug stop` ends it"
        )
    return reply


def stop_pool(path: Path, timeout_s: float = _TIMEOUT_S) -> bool:
    """End the pool, even a frozen one or one of another version. False if none was running."""
    try:
        connection = PoolConnection(path, Hello(None))
    except NoPool:
        return False
    with contextlib.ExitStack() as stack:
        stack.callback(connection.close, "done")
        try:
            process = pidfd_open(connection.pool_pid)
            stack.callback(os.close, process)
        except OSError:  # It runs in another container.
            process = None
        try:
            asked = connection.wait(connection.send(Stop()), timeout_s) is not None
        except PoolError:
            asked = False
        if process is None:
            if not asked:
                raise PoolError("the pool cannot be stopped from here: end its process")
            deadline = time.monotonic() + timeout_s
            while path.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            return True
        # Signal only what has not ended, since its pid may then be another's.
        for patience_s, ending in (
            (timeout_s if asked else 0, signal.SIGTERM),
            (timeout_s, signal.SIGKILL),
        ):
            if not select.select([process], [], [], patience_s)[0]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(connection.pool_pid, ending)
        select.select([process], [], [], timeout_s)
    return True
