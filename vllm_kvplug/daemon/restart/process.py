"""A successor as its predecessor sees it: a child process at the other end of a link."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

from vllm_kvplug.daemon.restart import messages as m
from vllm_kvplug.daemon.restart.link import Link
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.rpc.frames import VersionError
from vllm_kvplug.rpc.protocol import Restart
from vllm_kvplug.storage.driver.process import START_S
from vllm_kvplug.storage.tasks import in_thread

T = TypeVar("T")

_END_S = 30.0


class SuccessorProcess:
    """Calls block, and their errors are for the user. Leaving `async with` kills it."""

    def __init__(self, request: Restart) -> None:
        ours, theirs = socket.socketpair()
        self.link = Link(ours, m.ToPredecessor)
        self.link.set_timeout(START_S)
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [*request.command, "serve", "--successor", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=request.environment | dict(os.environ),
                )
        except (OSError, ValueError) as error:
            self.link.close()
            raise ConfigError(f"the pool cannot run {request.command[0]!r}: {error}") from None
        self.pid = self._process.pid

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._process.kill()
        # Until it has ended, it may hold the ports that the pool is about to open again.
        await asyncio.wait([in_thread(self._process.wait)], timeout=_END_S)
        self.link.close()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        with self._explaining_failure():
            try:
                self.link.send(message, fds)
            except ConnectionError:
                self._receive()  # It may have said why.
                raise

    def ask(self, message: object, expected: type[T], fds: Sequence[int] = ()) -> T:
        self.send(message, fds)
        with self._explaining_failure():
            if not isinstance(answer := self._receive(), expected):
                raise PoolError(f"the new process sent {type(answer).__name__} out of turn")
        return answer

    def _receive(self) -> object:
        message, _ = self.link.receive()
        if isinstance(message, m.Failed):
            raise (ConfigError if message.is_config_error else PoolError)(message.reason)
        return message

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise PoolError("the new process does not answer") from None
        except VersionError:
            raise PoolError("that release cannot take over from this pool's") from None
        except OSError as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            status = self._process.returncode
            cause = error if status is None else f"it ended with status {status}"
            raise PoolError(f"the new process failed: {cause}. See the pool's log") from None
