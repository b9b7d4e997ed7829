"""The socket between a predecessor and its successor."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from vllm_kvplug.rpc.frames import HEADER, Codec, decode

VERSION = 1
_CODEC = Codec(VERSION)
_MAX_FDS = 8


class Link:
    """Calls block. Every failure is an `OSError`."""

    def __init__(self, connected: socket.socket, incoming: Any) -> None:
        """`incoming` is the type of the other side's messages."""
        self._socket, self._incoming = connected, incoming
        connected.set_inheritable(False)

    def set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        frame = memoryview(_CODEC.encode(message))
        # Even an empty send fails if the other side has already read the frame and left.
        if rest := frame[socket.send_fds(self._socket, [frame], fds) :]:
            self._socket.sendall(rest)

    def receive(self) -> tuple[Any, list[int]]:
        """The next message, and the descriptors that came with it."""
        start, fds, flags, _ = socket.recv_fds(self._socket, HEADER.size, _MAX_FDS)
        for fd in fds:
            os.set_inheritable(fd, False)
        if flags & socket.MSG_CTRUNC:
            raise ConnectionError("the process has too many open files")
        body_bytes, _ = _CODEC.read_header(start + self._read(HEADER.size - len(start)))
        return decode(self._read(body_bytes), self._incoming), fds

    def close(self) -> None:
        self._socket.close()

    def _read(self, size_bytes: int) -> bytearray:
        data = bytearray(size_bytes)
        left = memoryview(data)
        while left:
            if not (read_bytes := self._socket.recv_into(left)):
                raise ConnectionError("the other process hung up")
            left = left[read_bytes:]
        return data
