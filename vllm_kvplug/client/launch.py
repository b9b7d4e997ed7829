"""Starts a pool process for an engine. `daemon.detach` is the other side."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.rpc.endpoint import READY, START_TIMEOUT_S, answers, log_path

_POOL_SETTINGS = (
    *("socket", "pool_size", "huge_pages", "numa_nodes", "storage", "listen", "metrics"),
    *("model_quota", "tenant_quota", "pin_budget", "ttl"),
)
_launching = threading.Lock()

# An engine's environment preloads allocators, binds threads and holds secrets. The pool gets only
# what it and its tiers read.
TIER_VARIABLES = (
    *("KVPLUG_", "AWS_", "REDIS", "LMCACHE_", "MOONCAKE_", "MC_", "SLIME_", "AZURE_", "GOOGLE_"),
)
_INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_", "TZ", "TMPDIR", "XDG_", "LD_LIBRARY_PATH"),
    *("DO_NOT_TRACK", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", *TIER_VARIABLES),
)


def launch(settings: Settings) -> None:
    """Start a pool that outlives this process, and wait until a pool answers."""
    # Defaults are left out, since `pool_command` may be a release that lacks a setting.
    defaults, names = Settings(socket=Path()), _POOL_SETTINGS
    wanted = {
        n: getattr(settings, n) for n in names if getattr(settings, n) != getattr(defaults, n)
    }
    with _launching:
        if answers(settings.socket):
            return
        try:
            said = run_as_pool(settings, ["serve", "--for-engine"], wanted, START_TIMEOUT_S).stderr
        except subprocess.TimeoutExpired:
            said = f"it took over {START_TIMEOUT_S} s"
    if not said.endswith(READY):
        log = str(log_path(settings.socket))
        raise ConfigError(f"the pool did not start: {last_error(said) or f'see {log!r}'}")


def run_as_pool(
    settings: Settings, arguments: list[str], given: object, timeout_s: float
) -> subprocess.CompletedProcess[str]:
    """Run the pool's own `kvplug`, in the pool's environment, and pass it `given` as JSON."""
    command = pool_command(settings)
    inherited = _INHERITED if settings.pool_command else (*_INHERITED, "PYTHONPATH")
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


def pool_command(settings: Settings) -> list[str]:
    other = settings.pool_command
    return [other] if other else [sys.executable, "-P", "-m", "vllm_kvplug"]


def last_error(stderr: str) -> str:
    """The last message of a `kvplug` command that failed."""
    return stderr.rpartition("kvplug: ")[2].strip()[-2000:]


def _forget_launch_in_child() -> None:
    global _launching
    _launching = threading.Lock()


os.register_at_fork(after_in_child=_forget_launch_in_child)
