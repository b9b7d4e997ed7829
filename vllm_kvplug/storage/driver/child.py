"""The child's side of `process`. It ends when its parent does."""

import ctypes
import mmap
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.rpc.blocking import Channel, deadline_in
from vllm_kvplug.storage.driver.process import EXIT_S

_MESSAGE_S = 60.0


class _Host:
    def __init__(self, memory_fd: int, size_bytes: int) -> None:
        self._memory = mmap.mmap(memory_fd, size_bytes)
        self.service: Any = None

    def start(self, module: str, name: str, arguments: list[object]) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.service = getattr(import_module(module), name)(address, len(self._memory), *arguments)

    def answer(self, channel: Channel) -> None:
        with channel, suppress(OSError):  # The caller has stopped waiting.
            method, arguments = channel.receive(tuple[str, list[Any]], deadline_in(_MESSAGE_S))
            try:
                reply = "ok", getattr(self.service or self, method)(*arguments)
            except Exception as error:
                reply = "misconfigured" if isinstance(error, ConfigError) else "failed", str(error)
            channel.send(reply, deadline_in(_MESSAGE_S))


def main(calls_fd: int, memory_fd: int, size_bytes: int) -> None:
    host, calls = _Host(memory_fd, size_bytes), socket.socket(fileno=calls_fd)
    while fds := socket.recv_fds(calls, 1, 1)[1]:
        channel = Channel(socket.socket(fileno=fds[0]))
        threading.Thread(target=host.answer, args=(channel,), daemon=True).start()
    signal.alarm(EXIT_S)
    if hasattr(host.service, "leave"):
        host.service.leave()
    os._exit(0)  # The libraries' destructors can hang.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
