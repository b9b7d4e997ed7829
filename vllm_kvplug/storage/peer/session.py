"""A listener's side of one admitted connection."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.blocking import Channel, deadline_in
from vllm_kvplug.rpc.protocol import Done, EndHandOver, Message, Refused
from vllm_kvplug.storage.driver.process import Driver
from vllm_kvplug.storage.peer.protocol import (
    IDLE_S,
    Connect,
    EndRead,
    Existing,
    Exists,
    Id,
    Located,
    Open,
    Opened,
    PeerRequest,
    Read,
    SwapClears,
    SwapDirectory,
)
from vllm_kvplug.storage.peer.rdma import Endpoint
from vllm_kvplug.storage.tier import Memory, Record, RecordId, in_groups, views_of

_SEND_BYTES = 4 << 20
"""Small records share a system call, since each call gives up the GIL and must win it back."""


class Source(Protocol):
    """What a listener offers. It is called from several threads at once."""

    @property
    def memory(self) -> Memory: ...

    def exists(self, ids: Sequence[RecordId]) -> list[bool]: ...

    def pinned(self, ids: Sequence[RecordId]) -> AbstractContextManager[list[Record | None]]:
        """The records that are there, which stay in place until the context ends."""

    def seal(self, record: Record) -> None:
        """Give a pinned record its header, unless it has one."""

    def swap_clears(self, log: bytes) -> bytes:
        """Apply a reader's log of clears, and return ours."""

    def swap_directory(self, model: Key, encoded: bytes) -> bytes:
        """The same for one model's directory."""

    def end_hand_over(self, key: Key) -> None: ...


class ReaderSession:
    """`rdma` is the driver, or the reason that there is none."""

    def __init__(self, channel: Channel, source: Source, rdma: Driver | str) -> None:
        self._channel, self._source, self._rdma = channel, source, rdma
        self._endpoint: Endpoint | None = None
        self._linked = False

    def serve(self) -> None:
        """Ends only with an `OSError`, and then holds no pin and no endpoint."""
        try:
            while True:
                request = self._channel.receive(PeerRequest, deadline_in(3 * IDLE_S))
                try:
                    reply = self._answer(request)
                except TierError as error:
                    reply = Refused(str(error)[:200])
                self._channel.send(reply, deadline_in(IDLE_S))
        finally:
            self._channel.interrupt()
            if self._endpoint:
                self._endpoint.close()

    def _answer(self, request: PeerRequest) -> Message:
        if self._endpoint and not self._endpoint.alive:
            raise TierError("the RDMA driver has restarted")
        match request:
            case Exists(ids):
                return Existing(self._source.exists(_record_ids(ids)))
            case Read() if request.stream or self._linked:
                self._serve_read(request)
                return Done()
            case SwapClears(log):
                return SwapClears(self._source.swap_clears(log))
            case SwapDirectory(model, encoded):
                return SwapDirectory(model, self._source.swap_directory(model, encoded))
            case EndHandOver(key):
                self._source.end_hand_over(key)
                return Done()
            case Open() if not self._endpoint:
                if isinstance(self._rdma, str):
                    raise TierError(self._rdma)
                self._endpoint = Endpoint(self._rdma.process(deadline_in(IDLE_S)))
                return Opened(self._endpoint.description)
            case Connect(theirs) if self._endpoint and not self._linked:
                self._endpoint.connect(theirs)
                self._linked = True
                return Done()
        raise ConnectionError("a message came out of turn")

    def _serve_read(self, pin: Read) -> None:
        deadline = deadline_in(pin.hold_s)
        with self._source.pinned(_record_ids(pin.ids)) as found:
            records = [
                record if record and record.size_bytes == size else None
                for record, size in zip(found, pin.sizes_bytes, strict=True)
            ]
            reply = Located([list(record.extents) if record else [] for record in records])
            if pin.stream:
                self._channel.send(reply, deadline)
                self._stream(filter(None, records), deadline)
            else:
                for record in filter(None, records):
                    self._source.seal(record)
                self._channel.send(reply, deadline)
            self._channel.receive(EndRead, deadline)

    def _stream(self, records: Iterable[Record], deadline: float) -> None:
        """Send the records in groups. Each group is hashed while the one before is on the wire."""
        for group in in_groups(records, _SEND_BYTES):
            for record in group:
                self._source.seal(record)
            self._channel.write_from(views_of(self._source.memory.view, group), deadline)


def refuse(channel: Channel, reason: str) -> None:
    """Hanging up with a request unread would reset the connection, and lose the reason."""
    channel.receive(PeerRequest, deadline := deadline_in(1.0))
    channel.send(Refused(reason), deadline)


def _record_ids(ids: list[Id]) -> list[RecordId]:
    return [RecordId(Key(key), label) for key, label in ids]
