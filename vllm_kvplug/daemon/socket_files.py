"""Creates the pool's socket, lock and log, so that one pool serves a path and only to its user."""

import contextlib
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.rpc.endpoint import START_TIMEOUT_S, answers

_LOCK_TIMEOUT_S = START_TIMEOUT_S - 20


class AlreadyServing(ConfigError):
    """Another pool answers on the socket."""


class Claim:
    """A socket bound to `path`, and the lock that keeps other pools off it."""

    def __init__(self, path: Path, listener: socket.socket, lock: int) -> None:
        self.path, self.listener, self.lock = path, listener, lock
        self._bound = path.lstat()

    def sign(self) -> None:
        """Put this process's pid in the lock, for the message of whoever cannot take it."""
        with contextlib.suppress(OSError):  # A full disk.
            os.pwrite(self.lock, f"{os.getpid():<16}".encode(), 0)

    def close(self) -> None:
        # The folder may have been wiped since, and a later pool's socket be there.
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path.lstat(), self._bound):
                self.path.unlink()


def open_private(path: Path, flags: int = os.O_WRONLY) -> int:
    """Open or create a file that nobody else can have put there, in a private folder if new."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_owner(path.parent, path.parent.lstat().st_uid or os.geteuid())  # Root may own it.
        fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    except OSError as error:
        raise ConfigError(f"socket: cannot create {str(path)!r}: {error.strerror}") from None
    _check_owner(path, os.fstat(fd).st_uid)
    return fd


@contextlib.contextmanager
def claim(path: Path) -> Iterator[Claim]:
    """Its socket is not yet listening. Of racing claims, exactly one succeeds."""
    with contextlib.ExitStack() as stack:
        lock = open_private(Path(f"{path}.lock"), os.O_RDWR)
        stack.callback(os.close, lock)
        try:
            _take_lock(lock, path)
            if os.path.lexists(path) and not stat.S_ISSOCK(path.lstat().st_mode):
                raise ConfigError(f"{str(path)!r} exists and is not a socket")
            path.unlink(missing_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            claimed = stack.enter_context(contextlib.closing(Claim(path, listener, lock)))
            claimed.sign()
            path.chmod(0o600)
        except OSError as error:
            raise ConfigError(f"cannot serve on {str(path)!r}: {error.strerror}") from None
        yield claimed


def _check_owner(path: Path, uid: int) -> None:
    if uid != os.geteuid():
        raise ConfigError(f"{str(path)!r} belongs to another user: choose another `socket`")


def _take_lock(lock: int, path: Path) -> None:
    """Wait out a holder that is starting or ending."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while not answers(path):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                pid = os.pread(lock, 16, 0).decode(errors="replace").strip()
                raise ConfigError(
                    f"the pool with pid {pid} holds {str(path)!r} but does not answer: end it"
                ) from None
            time.sleep(0.05)
        else:
            return
    raise AlreadyServing(f"a pool already serves {str(path)!r}; `kvplug stop` ends it")
