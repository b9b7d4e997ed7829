"""Runs a transport library in a child process, which maps the pool's memory.

DLSlime aborts its process when a peer's address does not resolve, and Mooncake writes into
buffers after it has reported a timeout. Neither can cancel a transfer. In a child, an abort costs
a miss, and killing it cancels a transfer for certain.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from vllm_kvplug.errors import ConfigError, KVPlugError, TierError
from vllm_kvplug.rpc.blocking import Channel, deadline_in, seconds_until
from vllm_kvplug.storage.tier import Memory

EXIT_S = 5
START_S = 600.0
"""Registering a terabyte with a NIC takes minutes."""


class DriverProcess:
    """One child process. Its methods may be called from several threads at once."""

    def __init__(self, name: str, memory: Memory, environment: Mapping[str, str]) -> None:
        self._name = name
        # Each call travels on a socket of its own, which is handed over through this one.
        self._calls, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._calls.setblocking(False)
        fds = (theirs.fileno(), memory.fd)
        arguments = map(str, (*fds, memory.size_bytes))
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env={**environment, **os.environ},
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, deadline: float, method: str, *arguments: object) -> Any:
        """Call a method that is harmless if it runs on after the deadline."""
        try:
            ours, theirs = socket.socketpair()
            with Channel(ours) as channel:
                with theirs:
                    socket.send_fds(self._calls, [b"."], [theirs.fileno()])
                channel.send((method, arguments), deadline)
                outcome, value = channel.receive(tuple[str, Any], deadline)
        except OSError as error:
            raise TierError(f"{self._name} did not answer: {error}") from error
        if outcome != "ok":
            raise (ConfigError if outcome == "misconfigured" else TierError)(value)
        return value

    def run(self, deadline: float, method: str, *arguments: object) -> Any:
        """Call a method that must not outlive the call: if it fails, the process ends first."""
        try:
            return self.ask(deadline, method, *arguments)
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """When this returns, the child's threads, sockets and queue pairs are gone."""
        self._child.kill()
        self._child.wait()

    def close(self) -> None:
        """Let the library shut down cleanly, as it does when the pool dies."""
        self._calls.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(EXIT_S)
        self.kill()


class Driver:
    """Keeps a process that serves the methods of `service(address, size_bytes, *arguments)`.

    `environment` holds defaults, which the user's own variables override.
    """

    def __init__(
        self,
        name: str,
        service: type,
        memory: Memory,
        arguments: tuple[object, ...],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Waits for the first start, and raises if it finds a `ConfigError`."""
        self._name = name
        self._spawn = partial(DriverProcess, name, memory, environment or {})
        self._recipe = (service.__module__, service.__name__, arguments)
        self._lock = threading.Lock()
        self._closed = False
        self._start()
        self.first_error = self._started.exception()
        if isinstance(self.first_error, ConfigError):
            self.close()
            raise self.first_error

    def process(self, deadline: float) -> DriverProcess:
        """A start that outlasts the deadline goes on, for the next caller."""
        try:
            return self._revive().result(seconds_until(deadline))
        except TimeoutError:
            raise TierError(f"{self._name} was not ready in time") from None
        except (ConfigError, OSError) as error:
            raise TierError(str(error)) from error

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._process.close()

    def _revive(self) -> Future[DriverProcess]:
        """Start another process in the background, if the last one has ended."""
        with self._lock:
            if self._closed:
                raise TierError(f"{self._name} is closed")
            if self._started.done() and not self._process.alive:
                self._process.close()
                self._start()
            return self._started

    def _start(self) -> None:
        self._process = process = self._spawn()
        self._started: Future[DriverProcess] = Future()

        def wait(started: Future[DriverProcess]) -> None:
            try:
                process.run(deadline_in(START_S), "start", *self._recipe)
                started.set_result(process)
            except KVPlugError as error:
                started.set_exception(error)

        threading.Thread(target=wait, args=(self._started,), daemon=True).start()
