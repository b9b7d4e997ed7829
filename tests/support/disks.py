"""Disks that fill up."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def small_disk(folder, options):
    """A file system at `folder`, as small as tmpfs `options` such as "size=1m" make it."""
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def size_of(folder):
    """The bytes in a folder's files, some of which may be going."""
    size_bytes = 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            size_bytes += entry.stat().st_size
    return size_bytes
