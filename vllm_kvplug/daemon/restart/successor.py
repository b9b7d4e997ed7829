"""The new process's side of a restart."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from vllm_kvplug.daemon.headroom import available_bytes, choose_pool_bytes
from vllm_kvplug.daemon.restart import clients, stand_in
from vllm_kvplug.daemon.restart import messages as m
from vllm_kvplug.daemon.restart.adopt import IndexAdoption
from vllm_kvplug.daemon.restart.invocation import Invocation
from vllm_kvplug.daemon.restart.link import Link
from vllm_kvplug.daemon.server import Server
from vllm_kvplug.daemon.socket_files import Claim
from vllm_kvplug.errors import ConfigError, KVPlugError, PoolError
from vllm_kvplug.shm.clears import ClearLog
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.linux import free_pages_from
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.storage.driver.process import EXIT_S
from vllm_kvplug.storage.tasks import in_thread, spawn

logger = logging.getLogger(__name__)


class Successor:
    """Its calls block, on purpose: the event loop must not turn while the index is half built."""

    def __init__(self, link_fd: int) -> None:
        self._link = Link(socket.socket(fileno=link_fd), m.ToSuccessor)
        with self.exiting_on_failure():
            offer, (self._memory_fd, listener, lock, *more) = self._link.receive()
            claim = Claim(Path(offer.settings["socket"]), socket.socket(fileno=listener), lock)
        pid_fd = more[0] if more else None
        self.invocation = Invocation(
            offer.settings, claim, offer.idle_exit_s, pid_fd, is_watched=False
        )
        self._offer: m.Offer = offer
        self.resizes = self._offer.resizes

    @contextlib.contextmanager
    def exiting_on_failure(self) -> Iterator[None]:
        """For all before `Go`. A clean-up would turn the loop, and so touch slots and clients."""
        try:
            yield
        except BaseException as error:
            reason = str(error) if isinstance(error, KVPlugError) else f"it failed with {error!r}"
            is_bug = not isinstance(error, KVPlugError | ConnectionError)
            logger.error("the new process cannot take over: %s", reason, exc_info=is_bug)
            with contextlib.suppress(OSError):
                self._link.send(m.Failed(reason, isinstance(error, ConfigError)))
            os._exit(1)

    def map_memory(self, wanted_bytes: int | None) -> PoolMemory:
        """By default, at the size that it has."""
        size_bytes = old_bytes = self._offer.size_bytes
        if wanted_bytes:
            size_bytes = wanted_bytes - wanted_bytes % PAGE_BYTES
        status = os.fstat(self._memory_fd)
        if size_bytes > old_bytes:
            choose_pool_bytes(size_bytes, available_bytes() + status.st_blocks * 512)
            os.ftruncate(self._memory_fd, max(size_bytes, status.st_size))
        self.resizes += size_bytes != old_bytes
        return PoolMemory(self._memory_fd, size_bytes)

    def wait_until_vacated(self, usable_bytes: int) -> None:
        self._link.send(m.Prepared(usable_bytes, stand_in.COMMAND))
        self._expect(m.Vacated)

    def take_over(self, server: Server) -> asyncio.Task[None]:
        """Returns once the pool is ours, with a task that ends when the predecessor is gone."""
        # A tier or a peer may have told us of a clear that the predecessor's entries are under.
        namespaces = server.pool.namespaces
        early_clears, namespaces.clears = namespaces.clears, ClearLog()
        index = IndexAdoption(server.pool)
        while True:
            match self._link.receive():
                case m.NewTree() | m.Removed() | m.Added() as change, _:
                    index.apply(change)
                case m.EndOfRound(), _:
                    index.end_round()
                    self._link.send(m.CaughtUp())
                case m.Client() as client, fds:
                    clients.restore(server, client, fds, index)
                case m.Last() as last, _:
                    break
        # The first lease holds nothing. It keeps the predecessor's scratch pages in quarantine.
        leases = [index.lease(each) for each in (m.OpenLease([], [], 0, False), *last.own_leases)]
        unwritten = list(map(index.entry, last.unwritten))
        index.finish(last.index, last.own_pages)
        if server.tiers:
            server.tiers.write(unwritten)
        for key, readers, seconds in last.hand_overs:
            for _ in range(readers):
                server.hand_overs.open(key, seconds)

        self._link.send(
            m.Ready(version("vllm-kvplug"), server.memory.size_bytes, last.index.entries)
        )
        self._expect(m.Go)
        self.invocation.claim.sign()
        server.pool.learn_clears(early_clears)
        if self.resizes != self._offer.resizes:
            for connection in server.connections:
                connection.send_new_mapping()
        return spawn(self._outlive(leases, server.memory))

    async def _outlive(self, leases: list[Lease], memory: PoolMemory) -> None:
        if not await in_thread(self._wait_for_hang_up):
            await asyncio.sleep(EXIT_S + 1)  # Its driver processes end by themselves in this time.
        for lease in leases:
            lease.release()
        await in_thread(lambda: free_pages_from(memory.fd, memory.size_bytes))

    def _wait_for_hang_up(self) -> bool:
        """Whether the predecessor closed its tiers first."""
        has_closed = False
        with contextlib.closing(self._link), contextlib.suppress(OSError):
            while True:
                has_closed |= isinstance(self._link.receive()[0], m.Closed)
        return has_closed

    def _expect(self, expected: type) -> None:
        if not isinstance(message := self._link.receive()[0], expected):
            raise PoolError(f"the old process sent {type(message).__name__} out of turn")
