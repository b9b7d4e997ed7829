"""The lmcache+fs:// tier: LMCache's native file connector, plus a size limit.

It calls the connector without LMCache's adapter around it. That adapter drops the reason for a
failed write, and its Python costs a small record a third as much as the read.
"""

import os
import secrets
import select
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from lmcache.lmcache_fs import LMCacheFSClient

from vllm_kvplug.config.urls import url_options
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.sizes import parse_size
from vllm_kvplug.storage.lmcache.folder import TMP_PREFIX, Folder, mark_used
from vllm_kvplug.storage.lmcache.mapping import contiguous
from vllm_kvplug.storage.record import record_name, spoil
from vllm_kvplug.storage.tier import Memory, Record, RecordId, Tier

_MIN_LIMIT_BYTES = 1 << 16
_WRITE_THREADS, _READ_THREADS = 4, 16
"""Per call in flight."""


class DiskTier(Tier):
    def __init__(self, url: str, memory: Memory) -> None:
        options, parts = url_options(url, "size"), urlsplit(url)
        if parts.netloc or not parts.path.startswith("/"):
            raise ConfigError("write lmcache+fs:///PATH: three slashes, then an absolute path")
        self.name = name = f"lmcache+fs://{parts.path}"
        limit_bytes = parse_size(options["size"]) if "size" in options else None
        if limit_bytes is not None and limit_bytes < _MIN_LIMIT_BYTES:
            raise ConfigError(f"{name}: {limit_bytes} bytes is too small; write ?size=500GiB")
        try:
            # Eviction may delete any file in the folder, so use a subfolder of the user's path.
            self._folder = Folder(Path(unquote(parts.path)) / "kvplug", limit_bytes)
            # LMCache names a temporary file after its record, so two pools would write into one.
            self._tmp = self._folder.path / f"{TMP_PREFIX}{secrets.token_hex(8)}"
            self._idle_connectors = [self._new_connector()]
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(f"{name}: {error}") from None
        self._memory = memory
        self._stem = f"{self._folder.path}/kvplug@0x00000000@0@"

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        with _as_tier_error():
            return [mark_used(self._path(record_name(id))) for id in ids]

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        names = [record_name(record.id) for record in records]
        with _as_tier_error():
            # This refreshes the files' LRU times, and keeps LMCache from logging each miss.
            found = [mark_used(self._path(name)) for name in names]
            if present := list(compress(range(len(records)), found)):
                _, read = self._transfer("get", [(names[i], records[i]) for i in present])
                for i, ok in zip(present, read, strict=True):
                    found[i] = ok or self._spoil_if_short(names[i], records[i])
        return found

    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        sizes_bytes = [record.size_bytes for record in records]
        try:
            with self._folder.room_for(sizes_bytes, timeout_s / 2) as granted:
                error = self._write(records) if granted else self._folder.why_no_room(sizes_bytes)
        except OSError as fault:  # Not a `TierError`: a disk that cannot be written may be read.
            error = fault.strerror or str(fault)
        self.refusal = error or self.refusal
        return [not error] * len(records)

    def discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        for id in ids:
            with _as_tier_error(), suppress(FileNotFoundError):
                os.unlink(self._path(record_name(id)))

    def delete_where(self, is_unwanted: Callable[[bytes], bool]) -> int:
        deleted = 0
        with _as_tier_error():
            for path in self._folder.files():
                with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                    if is_unwanted(file.read(HEADER_BYTES)):
                        os.unlink(path)
                        deleted += 1
        return deleted

    def close(self) -> None:
        self._idle_connectors.clear()  # Each one ends its threads as it is freed.
        self._folder.close()
        with suppress(OSError):
            self._tmp.rmdir()

    def _write(self, records: Sequence[Record]) -> str:
        """Returns the error, if any."""
        named = [(record_name(record.id), record) for record in records]
        self._tmp.mkdir(0o700, exist_ok=True)
        error = self._transfer("set", named)[0] if named else ""
        for name, _ in named:
            with suppress(FileNotFoundError):
                os.chmod(self._path(name), 0o600)
        return error

    def _transfer(self, verb: str, named: list[tuple[str, Record]]) -> tuple[str, list[bool]]:
        """The error, if any, and which records were read. It cannot be cancelled."""
        keys = [f"kvplug@00000000@0@{name}" for name, _ in named]
        buffers = [contiguous(self._memory, record) for _, record in named]
        try:
            connector = self._idle_connectors.pop()
        except IndexError:
            connector = self._new_connector()
        poller = select.poll()
        poller.register(connector.event_fd(), select.POLLIN)
        getattr(connector, f"submit_batch_{verb}")(keys, buffers)
        while not (completions := connector.drain_completions()):
            poller.poll()
        self._idle_connectors.append(connector)
        ((_, ok, error, read),) = completions
        return "" if ok else error, read or [ok] * len(named)

    def _new_connector(self) -> Any:
        return LMCacheFSClient(
            str(self._folder.path), _WRITE_THREADS, self._tmp.name, num_read_workers=_READ_THREADS
        )

    def _spoil_if_short(self, name: str, record: Record) -> bool:
        with suppress(FileNotFoundError):
            if os.stat(self._path(name)).st_size < record.size_bytes:
                spoil(self._memory.view, record)
                return True
        return False

    def _path(self, name: str) -> str:
        """The file that LMCache keeps this record in."""
        return f"{self._stem}{name}.data"


@contextmanager
def _as_tier_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TierError(error.strerror or str(error)) from None
