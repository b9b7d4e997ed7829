"""Redis or Valkey, through one of two LMCache adapters.

The RESP adapter reads straight into the pool, but has no TLS, databases or clusters. Those take
the Valkey adapter, which copies each record. Both report a dead server as an empty one. The RESP
adapter also needs one value size per batch, hangs on a missing key, and loses sync with the stream
after any unexpected reply. So they only move payloads, and all other commands go through redis-py.
"""

import os
import re
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, islice
from typing import Any, Self
from urllib.parse import urlsplit

import redis
from lmcache.v1.distributed.key_codec import encode_storage_key
from redis.backoff import NoBackoff
from redis.exceptions import MovedError
from redis.retry import Retry

from vllm_kvplug.config.urls import url_options
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage.lmcache.adapter import Adapter
from vllm_kvplug.storage.lmcache.tier import QUERY_TIMEOUT_S, AdapterTier, Transfer
from vllm_kvplug.storage.record import spoil
from vllm_kvplug.storage.tier import PROBE, Memory, Record, RecordId

_SLOT_PROBES = [PROBE._replace(label=str(number)) for number in range(64)]
"""Never stored. They hash to many slots, so a node of a cluster redirects some of them."""
_RECORD_TIMEOUT_S = 30.0
_SCAN_KEYS = 1000


class RedisTier(AdapterTier):
    revocable = stateless = True
    _check_health = False

    @classmethod
    def from_url(cls, url: str, memory: Memory) -> Self:
        url_options(url)
        parts = urlsplit(url)
        path = re.fullmatch("/?([0-9]{0,9})", parts.path)
        if not parts.hostname or ":" in parts.hostname or not path:
            raise ConfigError(
                f"write {parts.scheme}://HOST:PORT, with an IPv4 host, then perhaps a database: /3"
            )
        host, port, database = parts.hostname, parts.port or 6379, int(path[1] or 0)
        name = f"{parts.scheme}://{host}:{port}" + (f"/{database}" if database else "")
        table = {"type": "resp", "host": host, "port": port}
        return cls(name, table, memory, database, tls=parts.scheme == "lmcache+rediss")

    def __init__(
        self,
        name: str,
        table: Mapping[str, Any],
        memory: Memory,
        database: int = 0,
        tls: bool = False,
    ) -> None:
        if not table.get("host") or not isinstance(table.get("port"), int):
            raise ConfigError(f"{name} needs a `host` and a `port`")
        login = {
            field: table.get(field)
            or os.environ.get(f"LMCACHE_RESP_{field.upper()}")
            or os.environ.get(f"REDIS_{field.upper()}", "")
            for field in ("username", "password")
        }
        self._database, self._tls = database, tls
        self._client_options: dict[str, Any] = {
            **{field: table[field] for field in ("host", "port")},
            **{field: value or None for field, value in login.items()},
            "ssl": tls,
            "socket_timeout": QUERY_TIMEOUT_S,
            "socket_connect_timeout": QUERY_TIMEOUT_S,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        self._redis: Any = redis.Redis(db=database, **self._client_options)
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

    def delete_where(self, is_unwanted: Callable[[bytes], bool]) -> int:
        deleted = 0
        with self._connected():
            keys = self._redis.scan_iter(f"{self._name_prefix}*", _SCAN_KEYS)
            while batch := list(islice(keys, _SCAN_KEYS)):
                headers = self._for_each("GETRANGE", batch, 0, HEADER_BYTES - 1)
                deleted += sum(self._for_each("UNLINK", compress(batch, map(is_unwanted, headers))))
        return deleted

    def close(self) -> None:
        super().close()
        self._redis.close()

    def _connect(self) -> Adapter:
        try:
            try:
                self._pipeline("TOUCH", _SLOT_PROBES)
            except MovedError:
                self._redis = redis.RedisCluster(
                    dynamic_startup_nodes=False, **self._client_options
                )
        except redis.AuthenticationError:
            raise ConfigError("login refused: set REDIS_PASSWORD, and REDIS_USERNAME") from None
        except (redis.RedisError, redis.RedisClusterException) as error:
            if isinstance(error.__context__, ssl.SSLCertVerificationError):
                raise ConfigError(f"{error} For a private CA, set SSL_CERT_FILE") from None
            no_such_database = re.search("DB index|SELECT", str(error))
            raise (ConfigError if no_such_database else TierError)(str(error)) from None
        cluster = isinstance(self._redis, redis.RedisCluster)
        if not (cluster or self._tls or self._database):
            return super()._connect()
        table = {
            "type": "valkey",
            "startup_nodes": "{host}:{port}".format_map(self._table),
            "cluster_mode": cluster,
            "tls_enable": self._tls,
            "database_id": self._database or None,
            "request_timeout": _RECORD_TIMEOUT_S,
            "connection_timeout": QUERY_TIMEOUT_S,
            # LMCache 0.5 passes these two to its client library in the wrong order.
            "username": self._table["password"],
            "password": self._table["username"],
        }
        return Adapter(table, self._memory)

    def _why_refused(self, record: Record) -> str:
        try:  # This stores nothing new, but fails as any write would.
            self._redis.setrange(encode_storage_key(*self._keys([record.id])), 0, "")
        except (redis.RedisError, redis.RedisClusterException) as error:
            return self._describe(error)
        return "the server takes small writes: check its `proto-max-bulk-len` and `maxmemory`"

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
        with self._connected():
            return self._pipeline(command, ids)

    def _pipeline(self, command: str, ids: Sequence[RecordId]) -> list[int]:
        return self._for_each(command, map(encode_storage_key, self._keys(ids)))

    def _for_each(self, command: str, keys: Iterable[str | bytes], *arguments: int) -> list[Any]:
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.execute_command(command, key, *arguments)
        return list(pipeline.execute())
