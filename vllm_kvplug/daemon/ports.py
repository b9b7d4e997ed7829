"""The pool's TCP servers: for peers, and for metrics."""

import contextlib
from collections.abc import Callable, Iterable

Opener = Callable[[], contextlib.AbstractAsyncContextManager[object]]


class Ports:
    """A restart closes them so that the successor can bind, and opens them again if it fails."""

    def __init__(self, servers: Iterable[Opener]) -> None:
        self._servers = list(servers)
        self._open: contextlib.AsyncExitStack | None = None

    async def open(self) -> None:
        if self._open is None:
            self._open = contextlib.AsyncExitStack()
            for server in self._servers:
                await self._open.enter_async_context(server())

    async def close(self) -> None:
        stack, self._open = self._open, None
        if stack:
            await stack.aclose()
