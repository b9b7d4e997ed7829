"""Redis or Valkey, through LMCache's RESP adapter.

That adapter needs one value size per batch, hangs on a missing key, loses sync with the stream
after any unexpected reply, and reports a dead server as an empty one. So it only moves payloads,
and all other commands go through redis-py.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import redis
from lmcache.v1.distributed.key_codec import encode_storage_key
from redis.backoff import NoBackoff
from redis.retry import Retry

from vllm_kvplug.config.urls import url_options
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.storage.lmcache.adapter import Adapter
from vllm_kvplug.storage.lmcache.tier import QUERY_TIMEOUT_S, AdapterTier, Transfer
from vllm_kvplug.storage.record import spoil
from vllm_kvplug.storage.tier import Memory, Record, RecordId


class RedisTier(AdapterTier):
    revocable = stateless = True

    @classmethod
    def from_url(cls, url: str, memory: Memory) -> Self:
        url_options(url)
        parts = urlsplit(url)
        if not parts.hostname or ":" in parts.hostname or parts.path not in ("", "/", "/0"):
            raise ConfigError("write lmcache+redis://HOST:PORT, with an IPv4 host and no database")
        host, port = parts.hostname, parts.port or 6379
        table = {"type": "resp", "host": host, "port": port}
        return cls(f"lmcache+redis://{host}:{port}", table, memory)

    def __init__(self, name: str, table: Mapping[str, Any], memory: Memory) -> None:
        if not table.get("host") or not isinstance(table.get("port"), int):
            raise ConfigError(f"{name} needs a `host` and a `port`")
        login = {
            field: table.get(field)
            or os.environ.get(f"LMCACHE_RESP_{field.upper()}")
            or os.environ.get(f"REDIS_{field.upper()}", "")
            for field in ("username", "password")
        }
        self._redis = redis.Redis(
            table["host"],
            table["port"],
            username=login["username"] or None,
            password=login["password"] or None,
            socket_timeout=QUERY_TIMEOUT_S,
            socket_connect_timeout=QUERY_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
        super().__init__(name, {**table, **login}, memory)

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        # Markers are never read, and Redis would evict them first if they were not touched.
        return [bool(found) for found in self._ask("TOUCH", ids)]

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        sizes = dict(zip(records, self._ask("STRLEN", [r.id for r in records]), strict=True))
        fitting = [record for record in records if sizes[record] == record.size_bytes]
        read = dict(zip(fitting, self._transfer(Adapter.load, fitting, timeout_s), strict=True))
        for record in sizes.keys() - read.keys():
            spoil(self._memory.view, record)
        return [read.get(record, sizes[record] > 0) for record in records]

    def discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        self._ask("UNLINK", ids)

    def close(self) -> None:
        super().close()
        self._redis.close()

    def _connect(self) -> Adapter:
        try:
            self._redis.ping()
        except redis.AuthenticationError:
            raise ConfigError("login refused: set REDIS_PASSWORD, and REDIS_USERNAME") from None
        except redis.RedisError as error:
            raise TierError(str(error)) from None
        return super()._connect()

    def _transfer(self, move: Transfer, records: Sequence[Record], timeout_s: float) -> list[bool]:
        by_size = defaultdict(list)
        for record in records:
            by_size[record.size_bytes].append(record)
        moved: dict[Record, bool] = {}
        for batch in by_size.values():
            # Retry once on new connections, in case the server has restarted.
            for _ in range(2):
                results = super()._transfer(move, batch, timeout_s)
                if all(results):
                    break
                self._disconnect()
            moved.update(zip(batch, results, strict=True))
        return [moved[record] for record in records]

    def _ask(self, command: str, ids: Sequence[RecordId]) -> list[int]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in self._keys(ids):
            pipeline.execute_command(command, encode_storage_key(key))  # type: ignore[no-untyped-call]
        try:
            return pipeline.execute()
        except redis.RedisError as error:
            self._disconnect()
            raise TierError(self._describe(error)) from None
