"""Starting a pool for an engine: the engine's side, then the new process's."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable

from blake3 import blake3

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.config.toml_file import MAX_CONFIG_BYTES
from vllm_kvplug.errors import ConfigError, KVPlugError
from vllm_kvplug.rpc.endpoint import (
    START_TIMEOUT_S,
    AlreadyServing,
    answers,
    log_path,
    open_private,
)

IDLE_EXIT_S = 15 * 60
_MAX_LOG_BYTES = 8 << 20
_POOL_SETTINGS = ("socket", "pool_size", "storage", "listen", "metrics")
_READY = "kvplug: ready\n"
_launching = threading.Lock()

# An engine's environment preloads allocators, binds threads and holds tokens. The pool gets only
# what it and its tiers read.
_INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_", "TZ", "TMPDIR", "XDG_", "LD_LIBRARY_PATH"),
    *("KVPLUG_", "AWS_", "REDIS", "LMCACHE_", "MOONCAKE_", "MC_", "SLIME_", "DO_NOT_TRACK"),
    *("AZURE_", "GOOGLE_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)


def storage_digest(settings: Settings) -> bytes:
    return blake3(json.dumps(settings.storage, default=str).encode()).digest()


def launch(settings: Settings) -> None:
    """Start a pool that outlives this process, and wait until it, or a rival, answers."""
    wanted = {name: getattr(settings, name) for name in _POOL_SETTINGS}
    with _launching:
        if answers(settings.socket):
            return
        try:
            said = run_as_pool(settings, ["serve", "--for-engine"], wanted, START_TIMEOUT_S).stderr
        except subprocess.TimeoutExpired:
            said = f"it took over {START_TIMEOUT_S} s"
    if not said.endswith(_READY):
        log = str(log_path(settings.socket))
        raise ConfigError(f"the pool did not start: {last_error(said) or f'see {log!r}'}")


def run_as_pool(
    settings: Settings, arguments: list[str], given: object, timeout_s: float
) -> subprocess.CompletedProcess[str]:
    """Run the pool's own `kvplug`, in the pool's environment, and pass it `given` as JSON."""
    other = settings.pool_command
    command = [other] if other else [sys.executable, "-m", "vllm_kvplug"]
    inherited = _INHERITED if other else (*_INHERITED, "PYTHONPATH")
    try:
        # Settings go through a pipe, since anyone can read a process's arguments.
        return subprocess.run(
            [*command, *arguments],
            input=json.dumps(given, default=str),
            capture_output=True,
            errors="replace",
            env={name: v for name, v in os.environ.items() if name.upper().startswith(inherited)},
            cwd="/",
            start_new_session=True,
            timeout=timeout_s,
        )
    except OSError as error:
        raise ConfigError(f"pool_command: cannot run {command[0]!r}: {error.strerror}") from None


def last_error(stderr: str) -> str:
    """What a `kvplug` that failed said last."""
    return stderr.rpartition("kvplug: ")[2].strip()[-2000:]


def read_given() -> Settings:
    """The settings that `run_as_pool` passed to this process."""
    try:
        return Settings.parse(json.loads(sys.stdin.buffer.read(2 * MAX_CONFIG_BYTES)))
    except ValueError:
        raise ConfigError("the settings that were passed are not JSON, or are too long") from None


def serve_detached(serve: Callable[[Settings, Callable[[], None]], None]) -> None:
    """Leave the engine's process tree, all of which vLLM kills, and `serve(settings, on_ready)`."""
    settings = read_given()
    log = open_private(log_path(settings.socket), os.O_WRONLY | os.O_APPEND)
    if os.fstat(log).st_size > _MAX_LOG_BYTES:
        os.ftruncate(log, 0)
    if os.fork():
        os._exit(0)
    with contextlib.suppress(OSError):  # A worker may be bound to a few cores.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))

    # The engine reads until the pipe closes, so no child of a tier may inherit it.
    engine = os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)

    def tell(text: str) -> None:
        with contextlib.suppress(OSError, ValueError), engine:  # It died, or was told already.
            engine.write(text)

    try:
        serve(settings, lambda: tell(_READY))
    except AlreadyServing:
        tell(_READY)
    except KVPlugError as error:
        tell(f"kvplug: {error}")
        raise


def _forget_launch_in_child() -> None:
    global _launching
    _launching = threading.Lock()


os.register_at_fork(after_in_child=_forget_launch_in_child)
