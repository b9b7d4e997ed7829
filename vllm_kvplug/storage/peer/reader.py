"""One connection to a peer, as its reader uses it."""

import socket
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import Any, TypeVar

from vllm_kvplug.config.address import Address
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.blocking import Channel, seconds_until
from vllm_kvplug.rpc.protocol import Done, EndHandOver, Message, Refused
from vllm_kvplug.storage.driver.process import Driver
from vllm_kvplug.storage.peer import handshake
from vllm_kvplug.storage.peer.protocol import (
    MAX_HOLD_S,
    Connect,
    EndRead,
    Existing,
    Exists,
    Located,
    Open,
    Opened,
    Read,
    SwapClears,
    SwapDirectory,
)
from vllm_kvplug.storage.peer.rdma import Endpoint
from vllm_kvplug.storage.tier import Record, RecordId, in_groups, views_of

Expected = TypeVar("Expected", bound=Message)

_RECEIVE_BYTES = 4 << 20
"""Small records share a system call, and are still in the L3 cache when the caller hashes them."""


class Reader:
    """For one thread at a time. After an `OSError` or a `TierError` it must be closed.

    Bytes arrive in `view`: by RDMA if there is a `driver`, and else on the connection.
    """

    def __init__(
        self,
        address: Address,
        secret: bytes,
        view: memoryview,
        driver: Driver | None,
        deadline: float,
    ) -> None:
        self._view, self._driver = view, driver
        self._endpoint: Endpoint | None = None
        self._channel = Channel(socket.create_connection(address, seconds_until(deadline)))
        try:
            handshake.enter(self._channel, secret, deadline)
        except OSError:
            self._channel.close()
            raise

    @property
    def usable(self) -> bool:
        return self._channel.is_quiet() and (self._endpoint is None or self._endpoint.alive)

    def exists(self, ids: Sequence[RecordId], deadline: float) -> list[bool]:
        found = self._ask(Exists(list(ids)), Existing, deadline).found
        if len(found) != len(ids):
            raise ConnectionError("its reply does not match the request")
        return found

    def get(self, records: Sequence[Record], deadline: float) -> Iterator[bool]:
        """Whether the peer had each record, as it arrives. Must be iterated to its end."""
        if self._driver and not self._endpoint:
            self._link(self._driver, deadline)
        sizes = [record.size_bytes for record in records]
        hold_s = min(seconds_until(deadline), MAX_HOLD_S)
        pin = Read([record.id for record in records], sizes, hold_s, stream=not self._driver)
        remote = self._ask(pin, Located, deadline).extents
        if len(remote) != len(records) or any(
            extents and sum(length for _, length in extents) != size
            for extents, size in zip(remote, sizes, strict=True)
        ):
            raise ConnectionError("its reply does not match the request")
        held = [bool(extents) for extents in remote]
        if self._endpoint:
            local = chain.from_iterable(record.extents for record in compress(records, held))
            self._endpoint.read(chain.from_iterable(remote), local, deadline)
            yield from held
        else:
            arrivals = self._receive(compress(records, held), deadline)
            yield from (is_held and next(arrivals) for is_held in held)
        self._ask(EndRead(), Done, deadline)

    def swap_clears(self, logs: Sequence[bytes], deadline: float) -> list[bytes]:
        return [self._ask(SwapClears(log), SwapClears, deadline).log for log in logs]

    def swap_directories(self, ours: Sequence[SwapDirectory], deadline: float) -> list[bytes]:
        return [self._ask(each, SwapDirectory, deadline).encoded for each in ours]

    def end_hand_overs(self, keys: Sequence[Key], deadline: float) -> list[bool]:
        return [self._ask(EndHandOver(key), Done, deadline) == Done() for key in keys]

    def close(self) -> None:
        self._channel.close()
        if self._endpoint:
            self._endpoint.close()

    def _receive(self, records: Iterator[Record], deadline: float) -> Iterator[bool]:
        for group in in_groups(records, _RECEIVE_BYTES):
            self._channel.read_into(views_of(self._view, group), deadline)
            yield from [True] * len(group)

    def _link(self, driver: Driver, deadline: float) -> None:
        process = driver.process(deadline)
        theirs = self._ask(Open(), Opened, deadline).endpoint
        self._endpoint = Endpoint(process)
        # We connect first. If the fabric is broken, it is then our driver that aborts, and not
        # the one that serves all of the peer's readers.
        self._endpoint.connect(theirs)
        self._ask(Connect(self._endpoint.description), Done, deadline)

    def _ask(self, request: Message, expected: type[Expected], deadline: float) -> Expected:
        self._channel.send(request, deadline)
        either: Any = expected | Refused
        reply: Expected | Refused = self._channel.receive(either, deadline)
        if isinstance(reply, Refused):
            raise TierError(f"it refused: {reply.reason!r}")
        return reply
