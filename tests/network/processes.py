"""The processes that a test started, as /proc shows them."""

import os
import time
from pathlib import Path

from tests.support.pools import wait_until


def children(pid):
    """Those of one thread come oldest first."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def state(pid):
    """T if it is stopped, and Z if it has ended."""
    try:
        return _status(pid)[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def cores_used(*pools):
    """By the pools and their drivers, over the next two seconds. Load can only lower it."""
    pids = [pid for pool in pools for pid in (pool.pid, *children(pool.pid))]

    def cpu_seconds():
        ticks = (int(field) for pid in pids for field in _status(pid)[11:13])
        return sum(ticks) / os.sysconf("SC_CLK_TCK")

    before = cpu_seconds()
    time.sleep(2)
    return (cpu_seconds() - before) / 2


def wait_until_no_thread_spins(*pools):
    """Until each thread of the pools and their drivers has been seen asleep, or has ended."""
    pids = [pid for pool in pools for pid in (pool.pid, *children(pool.pid))]
    awake = [f"{pid}/task/{tid}" for pid in pids for tid in os.listdir(f"/proc/{pid}/task")]

    def all_slept():
        awake[:] = [thread for thread in awake if state(thread) not in "SZ"]
        return not awake

    wait_until(all_slept, timeout_s=20)  # Sooner than idle endpoints are closed.


def _status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
