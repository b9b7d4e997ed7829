"""Frames on a non-blocking Unix socket: a version, a length, a request id, then MessagePack.

The header is the same in every protocol version, so that any two can tell that they differ.
"""

import os
import socket
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Message
from vllm_kvplug.rpc.protocol import PROTOCOL_VERSION

HEADER = struct.Struct("<IIQ")
_READ_BYTES = 1 << 16
_MAX_FDS = 2


class VersionError(PoolError):
    """The other end speaks another protocol version."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"the pool speaks protocol {version} and this vllm-kvplug speaks {PROTOCOL_VERSION}: "
            "end it with `kvplug stop`, or give this engine another `socket`"
        )


class Peer(NamedTuple):
    pid: int
    """0 for a process in another PID namespace."""
    uid: int


def peer_of(connected: socket.socket) -> Peer:
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return Peer(*struct.unpack("iI4x", credentials))


class Wire:
    """Buffers both directions. Its methods raise `OSError` once the other end is gone."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.unsent = bytearray()
        self._received = bytearray()

    def put(self, request_id: int, message: Message) -> int:
        """Queue a frame for `flush`, and return the size of its body."""
        body = msgspec.msgpack.encode(message)
        self.unsent += HEADER.pack(PROTOCOL_VERSION, len(body), request_id)
        self.unsent += body
        return len(body)

    def flush(self, fds: Sequence[int] = ()) -> None:
        """Send what the socket will take now, with `fds` attached to its first byte."""
        try:
            if fds:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))]
                del self.unsent[: self.socket.sendmsg([self.unsent], rights, socket.MSG_NOSIGNAL)]
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass

    def receive(self, fds: list[int] | None = None) -> bool:
        """Read once, and say whether anything came. Descriptors are taken only into `fds`."""
        try:
            if fds is None:
                data = self.socket.recv(_READ_BYTES)
            else:
                data, received, _, _ = socket.recv_fds(self.socket, _READ_BYTES, _MAX_FDS)
                for fd in received:
                    os.set_inheritable(fd, False)
                    fds.append(fd)
        except BlockingIOError:
            return False
        if not data:
            raise ConnectionResetError("closed by the other end")
        self._received += data
        return True

    def take(self, max_bytes: int | None = None) -> tuple[int, bytearray] | None:
        """The id and body of the next whole frame. After an error, no frame can be found again."""
        if len(self._received) < HEADER.size:
            return None
        version, body_bytes, request_id = HEADER.unpack_from(self._received)
        if version != PROTOCOL_VERSION:
            raise VersionError(version)
        if max_bytes is not None and body_bytes > max_bytes:
            raise PoolError(f"{body_bytes:,} bytes in a message: the limit is {max_bytes:,}")
        stop = HEADER.size + body_bytes
        if len(self._received) < stop:
            return None
        body = self._received[HEADER.size : stop]
        del self._received[:stop]
        return request_id, body

    def discard_received(self) -> None:
        self._received.clear()
