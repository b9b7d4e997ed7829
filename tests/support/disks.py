"""A file system that really fills up."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def small_disk(folder, size_bytes, inodes=100_000):
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes},nr_inodes={inodes}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def size_of(folder):
    """The bytes in a folder's files, some of which may be going."""
    size_bytes = 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            size_bytes += entry.stat().st_size
    return size_bytes
