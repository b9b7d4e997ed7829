"""System calls, through libc: conda's builds of Python leave them out of `os`."""

import ctypes
import fcntl
import mmap
import os
import platform
from collections.abc import Collection

_MFD_CLOEXEC_AND_ALLOW_SEALING = 0x3
_F_ADD_SEALS = 1033
_F_SEAL_SEAL_AND_SHRINK = 0x3
_SYS_PIDFD_OPEN = 434  # The same on every architecture.
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}.get(platform.machine(), -1)
_SYS_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}.get(platform.machine(), -1)
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_MAP_FIXED = 0x10
_FALLOC_FL_KEEP_SIZE_AND_PUNCH_HOLE = 0x3
_PR_SET_CHILD_SUBREAPER = 36
MAX_NUMA_NODES = 1024

MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t


def sealed_memfd(name: str, size_bytes: int) -> int:
    """A file in memory, which nobody can shrink."""
    fd = _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC_AND_ALLOW_SEALING))
    os.ftruncate(fd, size_bytes)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SEAL_AND_SHRINK)
    return fd


def free_pages_from(fd: int, offset_bytes: int) -> None:
    """Give a file's pages back to the host, and keep its size. They then read as zeros."""
    if (length := os.fstat(fd).st_size - offset_bytes) > 0:
        span = ctypes.c_long(offset_bytes), ctypes.c_long(length)
        _checked(_libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE_AND_PUNCH_HOLE, *span))


def become_subreaper() -> None:
    """From now on, this process becomes the parent of its orphaned descendants."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def eventfd() -> int:
    """A descriptor that is readable once a number has been written to it."""
    return _checked(_libc.eventfd(0, os.O_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """A descriptor that is readable once the process has ended."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def map_at(address: int, size_bytes: int, fd: int) -> None:
    """Map a file over part of a mapping that the caller owns."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _checked(_libc.mmap(address, size_bytes, access, flags, fd, 0))


def madvise(address: int, size_bytes: int, advice: int) -> bool:
    """Whether it worked. Unlike `mmap.madvise`, this releases the GIL."""
    return not _libc.madvise(address, size_bytes, advice)


def interleave(address: int, size_bytes: int, nodes: Collection[int]) -> None:
    """Spread a shared mapping's future pages over NUMA nodes, whichever process asks for them."""
    mask = ctypes.create_string_buffer(
        sum(1 << node for node in set(nodes)).to_bytes(MAX_NUMA_NODES // 8, "little")
    )
    policy = _MPOL_INTERLEAVE, ctypes.addressof(mask), MAX_NUMA_NODES + 1
    _syscall(_SYS_MBIND, address, size_bytes, *policy, 0)


def reset_memory_policy() -> None:
    """Drop a `numactl --membind` that this thread inherited."""
    _syscall(_SYS_SET_MEMPOLICY, _MPOL_DEFAULT, 0, 0)


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
