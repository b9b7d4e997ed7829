"""A client of Mooncake Store. This runs in a driver process."""

import socket

from vllm_kvplug.config.address import Address
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.storage.verbs import require_access

Extents = list[tuple[int, int]]

ENVIRONMENT = {
    # Without these, an abandoned call would hold its thread for half a minute.
    "MC_RPC_TIMEOUT_MS": "5000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "5000",
    "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
}
_CONNECT_TIMEOUT_S = 5.0
_NO_SPACE = -200
_OBJECT_STATES = range(-799, -699)
"""Mooncake's codes for absent, not ready, lease expired and so on. No transfer runs on."""


class StoreMember:
    """Joins the store, and mounts a segment of `segment_bytes`, separate from the pool.

    `servers` is the one master or, with `etcd`, the members of the etcd cluster that names it.
    """

    def __init__(
        self,
        _address: int,
        _size_bytes: int,
        servers: list[tuple[str, int]],
        etcd: bool,
        host: str | None,
        devices: str | None,
        segment_bytes: int,
    ) -> None:
        try:
            from mooncake import store
        except ImportError as error:
            raise ConfigError(
                "mooncake:// needs vllm-kvplug's extra [mooncake], and the system's libibverbs1, "
                f"libnuma1 and libcurl4: {error}"
            ) from error
        if devices:  # Mooncake's own error would look like that of a master that is down.
            require_access(devices.split(","))
        routed = _local_address(servers, "etcd" if etcd else "the master")
        self._store, self._config = store.MooncakeDistributedStore(), store.ReplicateConfig()
        self._lends, protocol = segment_bytes > 0, "rdma" if devices else "tcp"
        master = ("etcd://" if etcd else "") + ";".join(str(Address(*s)) for s in servers)
        code = self._store.setup(
            host or routed, "P2PHANDSHAKE", segment_bytes, 0, protocol, devices or "", master
        )
        if code:
            raise TierError(f"Mooncake could not join the store: error {code}")

    def leave(self) -> None:
        """Unmount the segment, which the master would otherwise advertise for ten more seconds."""
        if self._lends:
            self._store.close()


class TransferClient(StoreMember):
    """Moves bytes to and from the pool. It mounts no segment, so killing it loses no data."""

    def __init__(
        self,
        address: int,
        size_bytes: int,
        servers: list[tuple[str, int]],
        etcd: bool,
        host: str | None,
        devices: str | None,
        replicas: int,
    ) -> None:
        super().__init__(address, size_bytes, servers, etcd, host, devices, 0)
        self._address, self._config.replica_num = address, replicas
        if code := self._store.register_buffer(address, size_bytes):
            raise ConfigError(f"Mooncake could not register the pool (see ulimit -l): error {code}")

    def exists(self, names: list[str]) -> list[bool]:
        return [code == 1 for code in _checked(self._store.batch_is_exist(names))]

    def get(self, names: list[str], extents: list[Extents]) -> list[int]:
        """Each record's stored size, or a negative code. Only one of the right size is read."""
        addresses, lengths = self._buffers(extents)
        codes = self._store.batch_get_into_multi_buffers(names, addresses, lengths)
        for index, code in enumerate(codes):
            # A record of another size is refused with the same code as a broken transfer.
            if _is_fault(code):
                stored_bytes = self._store.get_size(names[index])
                if stored_bytes < 0 or stored_bytes == sum(lengths[index]):
                    break
                codes[index] = stored_bytes
        return _checked(codes)

    def put(self, names: list[str], extents: list[Extents]) -> list[bool]:
        buffers = self._buffers(extents)
        codes = self._store.batch_put_from_multi_buffers(names, *buffers, self._config)
        return [code == 0 for code in _checked(codes)]

    def put_again(self, names: list[str], extents: list[Extents]) -> list[bool]:
        """While a killed client's put is unfinished, `put` reports success and stores nothing.

        Only an upsert cancels that put. It takes one buffer per record, so it writes a stand-in.
        """
        addresses = [self._address + record[0][0] for record in extents]
        _checked(self._store.batch_upsert_from(names, addresses, [1] * len(names), self._config))
        self.discard(names)
        return self.put(names, extents)

    def discard(self, names: list[str]) -> None:
        # A read takes a lease on the record, and removing a leased record needs `force`.
        _checked(self._store.batch_remove(names, force=True))

    def _buffers(self, extents: list[Extents]) -> tuple[list[list[int]], list[list[int]]]:
        addresses = [[self._address + offset for offset, _ in record] for record in extents]
        return addresses, [[length for _, length in record] for record in extents]


def _local_address(servers: list[tuple[str, int]], role: str) -> str:
    """This host's address on the route to the first of `servers` that answers."""
    for server in servers:
        try:
            with socket.create_connection(server, _CONNECT_TIMEOUT_S) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            fault = error
    raise TierError(f"{role} does not answer: {fault}")


def _is_fault(code: int) -> bool:
    return code < 0 and code != _NO_SPACE and code not in _OBJECT_STATES


def _checked(codes: list[int]) -> list[int]:
    for code in filter(_is_fault, codes):
        raise TierError(f"Mooncake failed with error {code}")
    return codes
