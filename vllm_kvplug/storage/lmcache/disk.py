"""The lmcache+fs:// tier: LMCache's native file adapter, plus a size limit."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vllm_kvplug.config.urls import url_options
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.sizes import parse_size
from vllm_kvplug.storage.lmcache.folder import TMP_PREFIX, Folder, mark_used
from vllm_kvplug.storage.lmcache.tier import AdapterTier
from vllm_kvplug.storage.record import record_name
from vllm_kvplug.storage.tier import Memory, Record, RecordId

_MIN_LIMIT_BYTES = 1 << 16


class DiskTier(AdapterTier):
    stateless = True

    def __init__(self, url: str, memory: Memory) -> None:
        options, parts = url_options(url, "size"), urlsplit(url)
        if parts.netloc or not parts.path.startswith("/"):
            raise ConfigError("write lmcache+fs:///PATH: three slashes, then an absolute path")
        name = f"lmcache+fs://{parts.path}"
        limit_bytes = parse_size(options["size"]) if "size" in options else None
        if limit_bytes is not None and limit_bytes < _MIN_LIMIT_BYTES:
            raise ConfigError(f"{name}: {limit_bytes} bytes is too small; write ?size=500GiB")
        try:
            # Eviction may delete any file in the folder, so use a subfolder of the user's path.
            self._folder = Folder(Path(unquote(parts.path)) / "kvplug", limit_bytes)
        except (OSError, ValueError) as error:
            raise ConfigError(f"{name}: {error}") from None
        # LMCache names a temporary file after its record, so two pools would write into one.
        self._tmp = self._folder.path / f"{TMP_PREFIX}{secrets.token_hex(8)}"
        table = {
            "type": "fs_native",
            "base_path": str(self._folder.path),
            "relative_tmp_dir": self._tmp.name,
            "num_read_workers": 32,
        }
        super().__init__(name, table, memory)

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        with _as_tier_error():
            return [mark_used(path) for path in self._paths(ids)]

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        # `exists` refreshes the files' LRU times, and keeps LMCache from logging each miss.
        present = list(compress(records, self.exists([r.id for r in records], timeout_s)))
        read = set(compress(present, super().get(present, timeout_s)))
        return [record in read for record in records]

    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        sizes_bytes = [record.size_bytes for record in records]
        try:
            with self._folder.room_for(sizes_bytes, timeout_s / 2) as granted:
                if granted:
                    return self._write(records, timeout_s)
                self.refusal = self._folder.why_no_room(sizes_bytes)
        except OSError as error:  # Not a `TierError`: a disk that cannot be written may be read.
            self.refusal = error.strerror or str(error)
        return [False] * len(records)

    def close(self) -> None:
        super().close()
        self._folder.close()
        with suppress(OSError):
            self._tmp.rmdir()

    def _write(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        self._tmp.mkdir(0o700, exist_ok=True)
        written = super().put(records, timeout_s)
        for path in self._paths([record.id for record in records]):
            with suppress(FileNotFoundError):
                os.chmod(path, 0o600)
        return written

    def _wrong_size(self, failed: Sequence[Record], timeout_s: float) -> set[Record]:
        short = set()
        for record, path in zip(failed, self._paths([r.id for r in failed]), strict=True):
            with _as_tier_error(), suppress(FileNotFoundError):
                if os.stat(path).st_size < record.size_bytes:
                    short.add(record)
        return short

    def _paths(self, ids: Sequence[RecordId]) -> list[str]:
        """The files' paths as LMCache names them. Its own function costs more than a `stat`."""
        stem = f"{self._folder.path}/kvplug@0x00000000@0@"
        return [f"{stem}{record_name(id)}.data" for id in ids]


@contextmanager
def _as_tier_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TierError(error.strerror or str(error)) from None
