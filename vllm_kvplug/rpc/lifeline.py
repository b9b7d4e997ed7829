"""Tells the pool when a client that it has lost can no longer write to its reserved slots.

A closed socket does not prove that. A killed worker's socket closes before the driver tears down
its GPU context, and a late DMA would overwrite whichever entry got the slots next.

So a client that maps the memory sends a lifeline with its `Hello`: an eventfd that it signals when
it is done with the connection, and a pidfd of its own process. Unlike a message, the signal cannot
get stuck in a full socket. Unlike a pid, the pidfd means the same in every PID namespace, is never
reused, and does not wait for a zombie to be reaped or for forked children.
"""

import asyncio
import contextlib
import os
import sys
from typing import Self

from vllm_kvplug.shm.linux import eventfd, pidfd_open

GRACE_S = 1.0
"""After the process is gone. A forked child, or MPS, can keep its GPU context alive, and then the
copies in flight still land. The GPU copier queues far less than this time's worth."""
UNWATCHED_S = 60.0
"""How long slots are held back if there is no pidfd: before Linux 5.3, or in some sandboxes."""


class Lifeline:
    """Owns `fds`: the eventfd, then the pidfd. On the pool's side, either may be missing."""

    def __init__(self, fds: list[int]) -> None:
        self.fds = fds

    @classmethod
    def of_this_process(cls) -> Self:
        fds = [eventfd()]
        with contextlib.suppress(OSError):
            fds.append(pidfd_open(os.getpid()))
        return cls(fds)

    def signal_done(self) -> None:
        """In the client: promise that nothing writes to this connection's slots any more."""
        if self.fds:
            os.write(self.fds[0], (1).to_bytes(8, sys.byteorder))

    async def writes_ended(self) -> None:
        """In the pool: return once the client has signalled, or its process is gone."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def end_after(delay_s: float, fd: int) -> None:
            loop.remove_reader(fd)
            loop.call_later(delay_s, ended.set)

        watched = []
        with contextlib.suppress(OSError):  # A client sent descriptors that cannot be polled.
            for fd, delay_s in zip(self.fds, (0.0, GRACE_S), strict=False):
                loop.add_reader(fd, end_after, delay_s, fd)
                watched.append(fd)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), None if len(watched) == 2 else UNWATCHED_S)
        finally:
            for fd in watched:
                loop.remove_reader(fd)

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())
