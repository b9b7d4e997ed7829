"""A private folder with a size limit and LRU eviction.

There is no index: a file's modification time is its last use. So the limit holds across
restarts, and several pools can share the folder. A sweep scans it and frees a tenth of the limit.
That takes seconds on a large disk, so it runs in the background, before the space is needed.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

MAX_FILES = 4_000_000
"""An ext4 directory's index is full at about twice this many record names."""

TMP_PREFIX = "tmp-"
"""Starts the name of a subfolder in which one pool writes files before it renames them."""

_BLOCK_BYTES = 4096
_SWEEPS_TO_EMPTY = 10
_FIRST_SWEEP_WAIT_S = 1.0
_CLOSE_TIMEOUT_S = 2.0

Space = NDArray[np.int64]
"""A pair: bytes on disk, and number of files. Either can run out."""


class Folder:
    """Any file in `path` may be evicted. The default limit is half of the available space."""

    def __init__(self, path: Path, limit_bytes: int | None) -> None:
        self.path = path
        self._limit_bytes = limit_bytes
        self._state = threading.Condition()
        self._sweeping = False
        self._make()
        self._room = self._capacity(_space_of([])) // _SWEEPS_TO_EMPTY
        """The write budget until the next sweep. Only a sweep sees other pools' writes."""
        self._low_watermark = _space_of([])
        self._writing = _space_of([])
        self._uncounted = _space_of([])
        """Writes that overlap the running sweep, whose scan may miss them."""
        with self._state:
            self._start_sweep(_space_of([]))
            # Until a longer scan ends, writes go ahead as if a sweep had just made room.
            self._state.wait_for(lambda: not self._sweeping, _FIRST_SWEEP_WAIT_S)

    @contextmanager
    def room_for(self, sizes_bytes: Sequence[int], timeout_s: float) -> Iterator[bool]:
        """Reserve space for files of these sizes, to be written in the `with` block."""
        self._make()
        needed = _space_of(sizes_bytes)
        with self._state:
            # A sweep that was already running did not know of `needed`, so try twice.
            for _ in range(2):
                if not self._fits(needed):
                    self._start_sweep(needed)
                    self._state.wait_for(lambda: not self._sweeping, timeout_s / 2)
            granted = self._fits(needed)
            claimed = needed * granted
            self._room -= claimed
            self._writing += claimed
            self._uncounted += claimed
        try:
            yield granted
        finally:
            with self._state:
                self._writing -= claimed
                if (self._room < self._low_watermark).any():
                    self._start_sweep(_space_of([]))

    def why_no_room(self, sizes_bytes: Sequence[int]) -> str:
        needed = _space_of(sizes_bytes)
        if (needed > self._free()).any():
            return "the disk is full"
        return "eviction has fallen behind" if self._sweeping else "the tier's size is too small"

    def files(self) -> Iterator[str]:
        return (path for path, _, _ in _files(self.path))

    def close(self) -> None:
        with self._state:
            self._state.wait_for(lambda: not self._sweeping, _CLOSE_TIMEOUT_S)

    def _make(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid() or self.path.is_symlink():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        self.path.chmod(0o700)

    def _fits(self, needed: Space) -> bool:
        return bool((needed <= np.minimum(self._room, self._free())).all())

    def _free(self) -> Space:
        disk = os.statvfs(self.path)
        # File systems that make inodes on demand report none at all.
        files = min(disk.f_favail, MAX_FILES) if disk.f_files else MAX_FILES
        return np.array([min(disk.f_bavail * disk.f_frsize, 1 << 62), files])

    def _capacity(self, used: Space) -> Space:
        disk_bytes, disk_files = (used + self._free()).tolist()
        return np.array(
            [min(self._limit_bytes or disk_bytes // 2, disk_bytes), min(MAX_FILES, disk_files)]
        )

    def _start_sweep(self, needed: Space) -> None:
        def sweep() -> None:
            room = _space_of([])
            try:
                with suppress(OSError):  # The next write hits the same error, and reports it.
                    room = self._sweep(needed)
            finally:
                with self._state:
                    self._room, self._low_watermark = room - self._uncounted, room // 2
                    self._sweeping = False
                    self._state.notify_all()

        if not self._sweeping:
            self._uncounted = self._writing.copy()
            threading.Thread(target=sweep, name="sweep", daemon=True).start()
            self._sweeping = True

    def _sweep(self, needed: Space) -> Space:
        """Free a tenth of the capacity, or `needed` if that is more and fits at all."""
        # Names are not kept, since millions would take gigabytes. A second pass finds them.
        listing = np.fromiter((file[1:] for file in _files(self.path)), np.dtype((np.int64, 2)))
        used_at, sizes_bytes = listing[listing[:, 0].argsort()].T
        used = np.array([sizes_bytes.sum(), len(listing)])
        capacity = self._capacity(used)
        room = np.maximum(capacity // _SWEEPS_TO_EMPTY, needed * (needed <= capacity).all())
        excess_bytes, excess_files = (used + room - capacity).tolist()
        if max(excess_bytes, excess_files) > 0:
            last = max(int(sizes_bytes.cumsum().searchsorted(excess_bytes)), excess_files - 1)
            for path, file_used_at, size_bytes in _files(self.path):
                if file_used_at <= used_at[last]:
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                    used -= (size_bytes, 1)
                    if (used + room <= capacity).all():
                        break
        freed: Space = np.minimum(room, capacity - used)
        return freed


def _files(folder: Path | str) -> Iterator[tuple[str, int, int]]:
    """Each file's path, last use and size on disk, including the pools' unfinished files."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    yield entry.path, status.st_mtime_ns, _on_disk(status.st_size)
                elif entry.name.startswith(TMP_PREFIX) and entry.is_dir(follow_symlinks=False):
                    yield from _files(entry.path)


def mark_used(path: str) -> bool:
    """Make a file the most recently used. False if it does not exist."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except OSError:  # A read-only disk can still be read.
        os.stat(path)
    return True


def _space_of(sizes_bytes: Sequence[int]) -> Space:
    return np.array([sum(map(_on_disk, sizes_bytes)), len(sizes_bytes)])


def _on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
