"""System calls, through libc: conda's builds of Python leave them out of `os`."""

import ctypes
import fcntl
import os

_MFD_CLOEXEC_AND_ALLOW_SEALING = 0x3
_F_ADD_SEALS = 1033
_F_SEAL_SEAL_SHRINK_AND_GROW = 0x7
_SYS_PIDFD_OPEN = 434  # The same on every architecture.

_libc = ctypes.CDLL(None, use_errno=True)


def sealed_memfd(name: str, size_bytes: int) -> int:
    """A file in memory, whose size nobody can change."""
    fd = _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC_AND_ALLOW_SEALING))
    os.ftruncate(fd, size_bytes)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SEAL_SHRINK_AND_GROW)
    return fd


def eventfd() -> int:
    """A descriptor that is readable once a number has been written to it."""
    return _checked(_libc.eventfd(0, os.O_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """A descriptor that is readable once the process has ended."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
