"""Blocking calls with deadlines on one socket: how pools talk to peers and driver processes."""

import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, Self

from vllm_kvplug.rpc.frames import HEADER, Codec, decode

MAX_MESSAGE_BYTES = 4 << 20
# Peers compare versions in their greeting, and a driver process runs its parent's code.
CODEC = Codec(version=0, max_bytes=MAX_MESSAGE_BYTES)
_IOV_MAX = 1024
_TIMEVAL = struct.Struct("ll")


def deadline_in(seconds: float) -> float:
    return time.monotonic() + seconds


def seconds_until(deadline: float) -> float:
    """Always positive: raises `TimeoutError` once the deadline has passed."""
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError("timed out")
    return left_s


class Channel:
    """Owns a connected socket. Every failure is an `OSError`, after which it must be closed.

    The kernel enforces the deadlines. So a transfer of many buffers is one call made without the
    GIL, where Python's own timeouts would take the GIL back for every few packets.
    """

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: object, deadline: float) -> None:
        self.write(CODEC.encode(message), deadline)

    def receive(self, expected: Any, deadline: float) -> Any:
        """The next message, which must be of the type `expected`."""
        body_bytes, _ = CODEC.read_header(self.read(HEADER.size, deadline))
        return decode(self.read(body_bytes, deadline), expected)

    def write(self, data: bytes, deadline: float) -> None:
        self.write_from([memoryview(data)], deadline)

    def write_from(self, views: Iterable[memoryview], deadline: float) -> None:
        self._move(views, socket.SO_SNDTIMEO, deadline, self._socket.sendmsg)

    def read(self, length: int, deadline: float) -> bytes:
        data = bytearray(length)
        self.read_into([memoryview(data)], deadline)
        return bytes(data)

    def read_into(self, views: Iterable[memoryview], deadline: float) -> None:
        def step(left: list[memoryview]) -> int:
            return self._socket.recvmsg_into(left, 0, socket.MSG_WAITALL)[0]

        self._move(views, socket.SO_RCVTIMEO, deadline, step)

    def is_quiet(self) -> bool:
        """False once the other side has hung up or sent something."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def interrupt(self) -> None:
        """Make another thread's call fail now."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _move(
        self,
        views: Iterable[memoryview],
        timer: int,
        deadline: float,
        step: Callable[[list[memoryview]], int],
    ) -> None:
        left = deque(filter(len, views))
        while left:
            left_us = int(seconds_until(deadline) * 1e6) + 1  # 0 would mean no limit.
            self._socket.setsockopt(
                socket.SOL_SOCKET, timer, _TIMEVAL.pack(*divmod(left_us, 10**6))
            )
            with suppress(BlockingIOError):
                if not (moved := step(list(islice(left, _IOV_MAX)))):
                    raise ConnectionError("the connection was closed")
                while left and moved >= len(left[0]):
                    moved -= len(left.popleft())
                if moved:
                    left[0] = left[0][moved:]
