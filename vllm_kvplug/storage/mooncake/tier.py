"""The mooncake:// tier. Membership, placement, replication and eviction are Mooncake's."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from vllm_kvplug.backoff import Backoff
from vllm_kvplug.config.address import Address
from vllm_kvplug.config.urls import PORT_OPTIONS, url_options
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.rpc.blocking import deadline_in
from vllm_kvplug.sizes import format_size, parse_size
from vllm_kvplug.storage.driver.process import START_S, Driver, DriverProcess
from vllm_kvplug.storage.mooncake.client import ENVIRONMENT, StoreMember, TransferClient
from vllm_kvplug.storage.record import record_name, spoil
from vllm_kvplug.storage.tier import Memory, Record, RecordId, Tier
from vllm_kvplug.storage.verbs import matching_ports

logger = logging.getLogger(__name__)

_BATCH_RECORDS = 4096
_MIN_SEGMENT_BYTES = 16 << 20


class MooncakeOptions(NamedTuple):
    master: Address | None
    etcd: list[Address]
    """In place of `master`: the etcd cluster through which several masters elect a leader."""
    host: str | None
    """The address that other hosts dial. By default, the one that routes to the master."""
    rdma: dict[str, str] | None
    """Which ports to use, if the protocol is RDMA."""
    segment_bytes: int
    replicas: int

    @classmethod
    def of(cls, url: str) -> Self:
        options = url_options(
            url, "protocol", "segment_size", "replicas", "host", "etcd", *PORT_OPTIONS
        )
        ports = {name: options[name] for name in PORT_OPTIONS if name in options}
        protocol, replicas = options.get("protocol", "tcp"), options.get("replicas", "1")
        size = options.get("segment_size", "1GiB")
        segment_bytes = 0 if size == "0" else parse_size(size)
        if protocol not in ("tcp", "rdma"):
            raise ConfigError("mooncake:// takes protocol=tcp or protocol=rdma")
        if ports and protocol == "tcp":
            raise ConfigError(f"mooncake:// takes {', '.join(ports)} only with protocol=rdma")
        if replicas not in map(str, range(1, 17)):
            raise ConfigError("mooncake:// takes replicas from 1 to 16")
        if 0 < segment_bytes < _MIN_SEGMENT_BYTES:
            raise ConfigError("mooncake:// takes a segment_size of 0, or of 16MiB or more")
        if protocol == "rdma" and "MC_FORCE_TCP" in os.environ:
            raise ConfigError("MC_FORCE_TCP contradicts protocol=rdma: unset it")
        rdma = ports if protocol == "rdma" else None
        etcd = list(map(Address.parse, options["etcd"].split(","))) if "etcd" in options else []
        if etcd and urlsplit(url).netloc:
            raise ConfigError("write mooncake://HOST:PORT or mooncake://?etcd=HOST:PORT, not both")
        master = None if etcd else Address.of(url)
        return cls(master, etcd, options.get("host"), rdma, segment_bytes, int(replicas))


def open_tier(url: str, memory: Memory) -> Tier:
    return MooncakeTier(MooncakeOptions.of(url), memory)


class MooncakeTier(Tier):
    """Runs two Mooncake clients: one for transfers, and one that lends this host's segment.

    A failed transfer is cancelled by killing its process, and the segment must survive that.
    """

    refusal = "the store has no room, or no host lends it memory"

    def __init__(self, options: MooncakeOptions, memory: Memory) -> None:
        servers = [options.master] if options.master else options.etcd
        self.name = f"mooncake://{options.master or f'?etcd={servers[0]}'}"
        self._memory = memory
        self._interrupted: set[RecordId] = set()
        """The records of the last put that failed. The master may still be waiting for them."""
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if options.segment_bytes > host_bytes - memory.size_bytes:
            raise ConfigError(
                f"the pool ({format_size(memory.size_bytes)}) and mooncake://'s segment_size "
                f"({format_size(options.segment_bytes)}) are together more than this host's "
                f"{format_size(host_bytes)} of memory"
            )
        devices, environment = None, ENVIRONMENT
        if options.rdma is not None:
            ports = matching_ports(options.rdma)
            # Mooncake stripes over several devices, but has one port number and one fabric.
            alike = [port for port in ports if port[1:] == ports[0][1:]]
            devices = ",".join(port.device for port in alike)
            environment = environment | {"MC_IB_PORT": str(ports[0].port)}

        def start(service: type, last_argument: int) -> Driver:
            arguments = (servers, bool(options.etcd), options.host, devices, last_argument)
            return Driver("Mooncake's client", service, memory, arguments, environment)

        self._client = start(TransferClient, options.replicas)
        try:
            self._lender = (
                start(StoreMember, options.segment_bytes) if options.segment_bytes else None
            )
        except ConfigError:
            self._client.close()
            raise
        self._closed = threading.Event()
        if self._lender:
            threading.Thread(target=self._keep_lending, args=(self._lender,), daemon=True).start()

    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        return self._call(DriverProcess.ask, timeout_s, "exists", _names(ids))

    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        sizes_bytes = self._move(timeout_s, "get", records)
        for record, size_bytes in zip(records, sizes_bytes, strict=True):
            if 0 <= size_bytes != record.size_bytes:
                spoil(self._memory.view, record)
        return [size_bytes >= 0 for size_bytes in sizes_bytes]

    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        ids = {record.id for record in records}
        method = "put_again" if ids & self._interrupted else "put"
        self._interrupted -= ids
        try:
            return self._move(timeout_s, method, records)
        except TierError:
            self._interrupted = ids
            raise

    def discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        self._call(DriverProcess.ask, timeout_s, "discard", _names(ids))

    def close(self) -> None:
        self._closed.set()
        self._client.close()
        if self._lender:
            self._lender.close()

    def _keep_lending(self, lender: Driver) -> None:
        """Restart the segment's process if it dies, even on a host that makes no calls."""
        backoff = Backoff(first_s=0.5)
        while not self._closed.wait(backoff.take_delay_s()):
            try:
                lender.process(deadline_in(START_S))
                backoff.reset()
            except TierError as error:
                if backoff.note_fault() and not self._closed.is_set():
                    logger.warning("%s: this host lends no memory for now: %s", self.name, error)

    def _move(self, timeout_s: float, method: str, records: Sequence[Record]) -> list[Any]:
        names, extents = _names([r.id for r in records]), [r.extents for r in records]
        return self._call(DriverProcess.run, timeout_s, method, names, extents)

    def _call(
        self, how: Callable[..., Any], timeout_s: float, method: str, *columns: Sequence[object]
    ) -> list[Any]:
        deadline = deadline_in(timeout_s)
        results: list[Any] = []
        for at in range(0, len(columns[0]), _BATCH_RECORDS):
            batch = (column[at : at + _BATCH_RECORDS] for column in columns)
            results += how(self._client.process(deadline), deadline, method, *batch) or []
        return results


def _names(ids: Sequence[RecordId]) -> list[str]:
    return [f"kvplug/{record_name(id)}" for id in ids]
