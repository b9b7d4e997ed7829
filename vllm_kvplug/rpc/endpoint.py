"""What both ends know about the pool's Unix socket."""

import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

START_TIMEOUT_S = 120
"""A pool with tiers imports large libraries before it answers."""
READY = "kvplug: ready\n"
"""What a pool writes to the engine that started it, once the socket answers."""


class Credentials(NamedTuple):
    pid: int
    """0 for a process in another PID namespace."""
    uid: int


def peer_credentials(connected: socket.socket) -> Credentials:
    packed = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return Credentials(*struct.unpack("iI4x", packed))


def receive_with_fds(connected: socket.socket) -> tuple[bytes, list[int]]:
    """One read of a greeting, with the descriptors that came with it."""
    data, fds, _, _ = socket.recv_fds(connected, 1 << 16, 2)
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, fds


def log_path(path: Path) -> Path:
    return Path(f"{path}.log")


def answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True
