"""A directory, through LMCache's native file adapter, with the size limit that it lacks.

The directory is its own ledger: a file's modification time is its last use. So the limit holds
across restarts, and several pools can share it.
"""

import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lmcache.v1.distributed.key_codec import encode_fs_filename

from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.sizes import parse_size
from vllm_kvplug.storage.lmcache.tier import AdapterTier
from vllm_kvplug.storage.tier import Memory, Record, RecordId
from vllm_kvplug.storage.urls import url_options

_BLOCK_BYTES = 4096
_LEAST_BYTES = 1 << 16
_SWEPT_SHARE = 0.1
"""A sweep frees this share of the limit, so that its cost is spread over many writes."""


class DiskTier(AdapterTier):
    stateless = True

    def __init__(self, url: str, memory: Memory) -> None:
        options, parts = url_options(url, "size"), urlsplit(url)
        if parts.netloc or not parts.path.startswith("/"):
            raise ConfigError("write lmcache+fs:///PATH: three slashes, then an absolute path")
        name = f"lmcache+fs://{parts.path}"
        limit_bytes = parse_size(options["size"]) if "size" in options else None
        if limit_bytes is not None and limit_bytes < _LEAST_BYTES:
            raise ConfigError(f"{name}: {limit_bytes} bytes is too small; write ?size=500GiB")
        # All that is in this folder is ours to remove, which is not so of the one that was named.
        self._folder = Path(unquote(parts.path)) / "kvplug"
        self._room_lock = threading.Lock()
        self._room_bytes = 0
        try:
            self._make_folder()
            if limit_bytes is None:
                used_bytes = sum(size_bytes for _, size_bytes, _ in self._files())
                limit_bytes = (used_bytes + shutil.disk_usage(self._folder).free) // 2
            self._limit_bytes = limit_bytes
            self._make_room(1)
        except (OSError, ValueError) as error:
            raise ConfigError(f"{name}: {error}") from None
        table = {"type": "fs_native", "base_path": str(self._folder), "num_read_workers": 32}
        super().__init__(name, table, memory)

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        with _as_tier_error():
            return [_touch(path) for path in self._paths(ids)]

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        # Asking first marks the files as used, and spares the log LMCache's line for each miss.
        present = list(compress(records, self.exists([r.id for r in records], timeout_s)))
        read = set(compress(present, super().get(present, timeout_s)))
        return [record in read for record in records]

    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        with _as_tier_error():
            self._make_folder()
            if not self._make_room(sum(_on_disk(record.size_bytes) for record in records)):
                return [False] * len(records)
            written = super().put(records, timeout_s)
            for path in self._paths([record.id for record in records]):
                with suppress(FileNotFoundError):
                    os.chmod(path, 0o600)
        return written

    def _misfits(self, failed: Sequence[Record], timeout_s: float) -> set[Record]:
        short = set()
        for record, path in zip(failed, self._paths([r.id for r in failed]), strict=True):
            with _as_tier_error(), suppress(FileNotFoundError):
                if os.stat(path).st_size < record.size_bytes:
                    short.add(record)
        return short

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._folder.lstat().st_uid != os.geteuid() or self._folder.is_symlink():
            raise PermissionError(f"{self._folder} is a link, or belongs to another user")
        self._folder.chmod(0o700)

    def _make_room(self, needed_bytes: int) -> bool:
        """Claim room for a write, removing the least recently used files if there is none."""
        with self._room_lock:
            free_bytes = shutil.disk_usage(self._folder).free
            if needed_bytes > min(self._room_bytes, free_bytes):
                files = sorted(self._files(), reverse=True)
                used_bytes = sum(size_bytes for _, size_bytes, _ in files)
                capacity_bytes = min(self._limit_bytes, used_bytes + free_bytes)
                if needed_bytes > capacity_bytes:
                    return False
                # No more than this is written before the next look: others may be writing too.
                self._room_bytes = max(needed_bytes, int(capacity_bytes * _SWEPT_SHARE))
                while used_bytes + self._room_bytes > capacity_bytes:
                    _, size_bytes, name = files.pop()
                    (self._folder / name).unlink(missing_ok=True)
                    used_bytes -= size_bytes
            self._room_bytes -= needed_bytes
            return True

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """Each file's last use, size on disk and name."""
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file(follow_symlinks=False):
                        status = entry.stat()
                        yield status.st_mtime_ns, _on_disk(status.st_size), entry.name

    def _paths(self, ids: Sequence[RecordId]) -> list[str]:
        return [f"{self._folder}/{encode_fs_filename(key)}" for key in self._keys(ids)]


def _touch(path: str) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


def _on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


@contextmanager
def _as_tier_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TierError(error.strerror or str(error)) from None
