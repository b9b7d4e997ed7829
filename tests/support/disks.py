"""A file system that really fills up."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(folder, size_bytes):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs root, to mount a small file system")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
