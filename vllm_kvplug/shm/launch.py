"""Starting a pool for an engine: the engine's side, then the new process's."""

import contextlib
import json
import os
import subprocess
import sys

from blake3 import blake3

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.settings import MAX_CONFIG_BYTES, Settings
from vllm_kvplug.shm.endpoint import START_TIMEOUT_S, log_path, open_private

IDLE_EXIT_S = 15 * 60
_MAX_LOG_BYTES = 8 << 20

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
    other = settings.pool_command
    command = [other] if other else [sys.executable, "-m", "vllm_kvplug"]
    inherited = _INHERITED if other else (*_INHERITED, "PYTHONPATH")
    wanted = {name: getattr(settings, name) for name in ("socket", "pool_size", "storage")}
    try:
        # Settings go through a pipe, since anyone can read a process's arguments.
        ended = subprocess.run(
            [*command, "serve", "--for-engine"],
            input=json.dumps(wanted, default=str).encode(),
            capture_output=True,
            env={name: v for name, v in os.environ.items() if name.upper().startswith(inherited)},
            cwd="/",
            start_new_session=True,
            timeout=START_TIMEOUT_S,
        )
    except OSError as error:
        raise ConfigError(f"pool_command: cannot run {command[0]!r}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ConfigError(f"the pool did not start within {START_TIMEOUT_S} s") from None
    if not ended.stdout.endswith(b"ready\n"):
        output = ended.stderr.decode(errors="replace").strip()[-2000:]
        raise ConfigError(f"the pool did not start: {output.rpartition('kvplug: ')[2]}")


def detach() -> Settings:
    """Leave the engine's process tree, all of which vLLM kills, and return what it asked for."""
    try:
        settings = Settings.parse(json.loads(sys.stdin.buffer.read(MAX_CONFIG_BYTES)))
    except ValueError:
        raise ConfigError("the engine's settings are not JSON, or are over 1 MiB") from None
    if os.fork():
        os._exit(0)
    with contextlib.suppress(OSError):  # A worker may be bound to a few cores.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    return settings


def report_ready(settings: Settings) -> None:
    """Let `launch` return, and write to the log from here on."""
    log = open_private(log_path(settings.socket), os.O_APPEND)
    if os.fstat(log).st_size > _MAX_LOG_BYTES:
        os.ftruncate(log, 0)
    with contextlib.suppress(BrokenPipeError):  # The engine died meanwhile.
        os.write(sys.stdout.fileno(), b"ready\n")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
