"""Runs a pool that an engine started (`serve --for-engine`), outside that engine's process tree."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any, cast

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.config.toml_file import MAX_CONFIG_BYTES
from vllm_kvplug.daemon.socket_files import AlreadyServing, open_private
from vllm_kvplug.errors import ConfigError, KVPlugError
from vllm_kvplug.rpc.endpoint import READY, log_path
from vllm_kvplug.shm.linux import reset_memory_policy

IDLE_EXIT_S = 15 * 60
_MAX_LOG_BYTES = 8 << 20


def read_given() -> dict[str, Any]:
    """The settings that `run_as_pool` passed to this process."""
    try:
        return cast(dict[str, Any], json.loads(sys.stdin.buffer.read(2 * MAX_CONFIG_BYTES)))
    except ValueError:
        raise ConfigError("the settings that were passed are not JSON, or are too long") from None


def serve_detached(serve: Callable[[dict[str, Any], Callable[[], None]], None]) -> None:
    """Leave the engine's process tree, all of which vLLM kills, and `serve(given, on_ready)`."""
    settings = Settings.parse(given := read_given())
    log = open_private(log_path(settings.socket), os.O_WRONLY | os.O_APPEND)
    if os.fstat(log).st_size > _MAX_LOG_BYTES:
        os.ftruncate(log, 0)
    if os.fork():
        os._exit(0)
    with contextlib.suppress(OSError):  # A worker may be bound to a few cores.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with contextlib.suppress(OSError):  # And to one NUMA node.
        reset_memory_policy()

    # The engine reads until the pipe closes, so no child of a tier may inherit it.
    engine = os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)

    def tell(text: str) -> None:
        with contextlib.suppress(OSError, ValueError), engine:  # It died, or was told already.
            engine.write(text)

    try:
        serve(given, lambda: tell(READY))
    except AlreadyServing:
        tell(READY)
    except KVPlugError as error:
        tell(f"kvplug: {error}")
        raise
