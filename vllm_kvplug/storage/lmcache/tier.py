"""Any LMCache adapter as a tier. Subclasses work around the limits of particular adapters."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.key_codec import encode_storage_key

from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.storage.lmcache.adapter import Adapter
from vllm_kvplug.storage.lmcache.mapping import RecordMapping, contiguous
from vllm_kvplug.storage.record import record_name, spoil
from vllm_kvplug.storage.tier import PROBE, Memory, Record, RecordId, Tier

Transfer = Callable[[Adapter, list[ObjectKey], Sequence[memoryview], float | None], list[bool]]

QUERY_TIMEOUT_S = 3.0
"""The timeout of a request that bypasses the adapter, through redis-py or boto3."""
_SECRET_FIELD = re.compile("pass|secret|token|key|credential|auth|connection", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)\S*@")


class AdapterTier(Tier):
    """The adapter that `table` configures. `prefix` starts the name of every object."""

    revocable = False
    """Whether the adapter reaches memory only through the page tables, and not by DMA. Only then
    can a timed-out transfer be cut off from the pool. Otherwise calls wait for it to end."""
    stateless = False
    """Whether the adapter keeps no data of its own, so that a new instance can replace it."""
    _check_health = True
    """Whether to read the adapter's status after each call, to tell a failure from a miss."""

    def __init__(
        self, name: str, table: Mapping[str, Any], memory: Memory, prefix: str = "kvplug"
    ) -> None:
        self.name = name
        self._table = table
        self._memory = memory
        self._prefix = prefix
        self._lock = threading.Lock()
        if ignored := table.keys() & {"eviction", "serde"}:
            raise ConfigError(f"{name}: `{min(ignored)}` works only inside an LMCache server")
        try:
            self._adapter: Adapter | None = self._connect()
        except TierError:
            self._adapter = None
        except Exception as error:
            raise ConfigError(f"{name}: {self._describe(error)}") from None

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        if not ids:
            return []
        with self._connected() as adapter:
            return adapter.exists(self._keys(ids), timeout_s)

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        read = self._transfer(Adapter.load, records, timeout_s)
        failed = [record for record, ok in zip(records, read, strict=True) if not ok]
        wrong_size = self._wrong_size(failed, timeout_s) if failed else set()
        for record in wrong_size:
            spoil(self._memory.view, record)
        return [ok or record in wrong_size for record, ok in zip(records, read, strict=True)]

    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        written = self._transfer(Adapter.store, records, timeout_s)
        if not all(written):
            self.refusal = self._why_refused(records[written.index(False)])
        return written

    def discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        with self._connected() as adapter:
            adapter.delete(self._keys(ids))

    def close(self) -> None:
        if adapter := self._adapter:
            adapter.close()

    def _connect(self) -> Adapter:
        return Adapter(self._table, self._memory)

    def _why_refused(self, record: Record) -> str:
        return "LMCache's adapter failed, and may log why with LMCACHE_LOG_LEVEL=WARNING"

    def _wrong_size(self, failed: Sequence[Record], timeout_s: float) -> set[Record]:
        """Which of the records that could not be read are stored with the wrong size.

        Adapters do not say why a read failed. A record that exists and fails twice counts.
        """
        claimed = self.exists([record.id for record in failed], timeout_s)
        present = list(compress(failed, claimed))
        read = self._transfer(Adapter.load, present, timeout_s)
        return {record for record, ok in zip(present, read, strict=True) if not ok}

    def _transfer(self, move: Transfer, records: Sequence[Record], timeout_s: float) -> list[bool]:
        if not records:
            return []
        keys = self._keys([record.id for record in records])
        with self._connected() as adapter:
            if not self.revocable:
                return move(adapter, keys, [contiguous(self._memory, r) for r in records], None)
            mapping = RecordMapping(self._memory, records)
            try:
                return move(adapter, keys, mapping.buffers, timeout_s)
            except BaseException:
                mapping.revoke()
                raise

    def _keys(self, ids: Sequence[RecordId]) -> list[ObjectKey]:
        return [ObjectKey(bytes.fromhex(record_name(id)), self._prefix, 0) for id in ids]

    @property
    def _name_prefix(self) -> str:
        """What the names of all our objects start with, in a store that LMCache names them in."""
        name: str = encode_storage_key(*self._keys([PROBE]))
        return name.removesuffix(record_name(PROBE))

    @contextmanager
    def _connected(self) -> Iterator[Adapter]:
        """The current adapter. Adapters never reconnect, so a failed one is replaced."""
        try:
            with self._lock:
                if self._adapter and self._adapter.due_for_replacement:
                    self._disconnect()
                adapter = self._adapter = self._adapter or self._connect()
            yield adapter
            if self._check_health and not adapter.healthy:
                raise TierError("cannot be reached")
        except Exception as error:
            self._disconnect()
            raise TierError(self._describe(error)) from None

    def _disconnect(self) -> None:
        if self.stateless:
            self._adapter = None

    def _describe(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        for secret in sorted(_secrets(self._table), key=len, reverse=True):
            text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
        return _LOGIN_IN_URL.sub("***@", text)


def _secrets(value: object, field: str = "") -> Iterator[str]:
    """The values, at any depth of a table, whose field name suggests a credential."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, f"{field}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, field)
    elif value and not isinstance(value, bool) and _SECRET_FIELD.search(field):
        yield str(value)
