"""The frame format of every socket: a version, a length and a request id, then MessagePack.

The header is the same in every protocol version, so that any two can tell that they differ.
"""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import DecodeError, msgpack

HEADER = struct.Struct("<IIQ")

_decoder: Callable[[Any], msgpack.Decoder[Any]] = cache(msgpack.Decoder)


class FrameError(ConnectionError):
    """The other end sent something that cannot be read."""


class VersionError(FrameError):
    def __init__(self, theirs: int, ours: int) -> None:
        super().__init__(
            f"the pool speaks protocol {theirs} and this vllm-kvplug speaks {ours}: "
            "end it with `kvplug stop`, or give this engine another `socket`"
        )


class Codec:
    """Frames of one protocol version, with bodies of up to `max_bytes`."""

    def __init__(self, version: int, max_bytes: int = 1 << 32) -> None:
        self._version, self._max_bytes = version, max_bytes

    def encode(self, message: object, request_id: int = 0) -> bytes:
        body = msgpack.encode(message)
        return HEADER.pack(self._version, self._checked(len(body)), request_id) + body

    def read_header(self, data: bytes | bytearray) -> tuple[int, int]:
        """The length of the body, and the request id."""
        version, body_bytes, request_id = HEADER.unpack_from(data)
        if version != self._version:
            raise VersionError(version, self._version)
        return self._checked(body_bytes), request_id

    def take(self, received: bytearray) -> tuple[int, bytearray] | None:
        """Remove the first frame, if it is whole, and return its request id and body."""
        if len(received) < HEADER.size:
            return None
        body_bytes, request_id = self.read_header(received)
        stop = HEADER.size + body_bytes
        if len(received) < stop:
            return None
        body = received[HEADER.size : stop]
        del received[:stop]
        return request_id, body

    def _checked(self, size_bytes: int) -> int:
        if size_bytes > self._max_bytes:
            raise FrameError(f"{size_bytes:,} bytes in a message: the limit is {self._max_bytes:,}")
        return size_bytes


def decode(body: bytes | bytearray, expected: Any) -> Any:
    """A message of the type `expected`, within the limits that the type declares."""
    try:
        return _decoder(expected).decode(body)
    except (DecodeError, ValueError, RecursionError) as error:
        raise FrameError(f"malformed message: {str(error)[:200]!a:.300}") from None
