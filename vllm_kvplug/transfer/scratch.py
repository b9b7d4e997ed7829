"""Memory like the pool's, for use within one process."""

import os

from vllm_kvplug.shm.memory import PoolMemory


def scratch_memory(size_bytes: int) -> PoolMemory:
    """A memfd full of zeros."""
    fd = os.memfd_create("kvplug-scratch")
    os.ftruncate(fd, size_bytes)
    return PoolMemory(fd)
