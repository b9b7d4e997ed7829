"""The pool's place in the file system: its socket, and the lock and log beside it."""

import contextlib
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from vllm_kvplug.errors import ConfigError

START_TIMEOUT_S = 120
"""A pool with tiers imports large libraries before it answers."""


class AlreadyServing(ConfigError):
    """Another pool answers on the socket."""


def log_path(path: Path) -> Path:
    return Path(f"{path}.log")


def open_private(path: Path, flags: int = 0) -> int:
    """Open or create a file that nobody else can have put there."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600)
    if os.fstat(fd).st_uid != os.geteuid():
        os.close(fd)
        raise ConfigError(f"{str(path)!r} belongs to another user: choose another `socket`")
    return fd


@contextlib.contextmanager
def claim(path: Path) -> Iterator[socket.socket]:
    """A socket bound to `path`, not yet listening. Of racing claims, exactly one succeeds."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.parent.lstat().st_uid not in (0, os.geteuid()):
                raise ConfigError(
                    f"{str(path.parent)!r} belongs to another user: choose another `socket`"
                )
            lock = open_private(Path(f"{path}.lock"))
            stack.callback(os.close, lock)
            _take_lock(lock, path)
            if os.path.lexists(path) and not stat.S_ISSOCK(path.lstat().st_mode):
                raise ConfigError(f"{str(path)!r} exists and is not a socket")
            path.unlink(missing_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o600)
        except OSError as error:
            raise ConfigError(f"cannot serve on {str(path)!r}: {error.strerror}") from None
        yield listener


def _take_lock(lock: int, path: Path) -> None:
    """Wait out a holder that is starting or ending."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while not _answers(path):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise ConfigError(f"another pool is stuck starting on {str(path)!r}") from None
            time.sleep(0.05)
    raise AlreadyServing(f"a pool already serves {str(path)!r}; `kvplug stop` ends it")


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True
