"""The processes that a test started, as /proc shows them."""

from pathlib import Path


def children(pid):
    """Those of one thread come oldest first."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def state(pid):
    """T if it is stopped, and Z if it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"
