"""The running pool's side of a restart."""

import asyncio
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from vllm_kvplug.daemon.ports import Ports
from vllm_kvplug.daemon.restart import clients, stand_in
from vllm_kvplug.daemon.restart import messages as m
from vllm_kvplug.daemon.restart.export import IndexExport, is_live
from vllm_kvplug.daemon.restart.invocation import Invocation
from vllm_kvplug.daemon.restart.process import SuccessorProcess
from vllm_kvplug.daemon.restart.shrink import PATIENCE_S, vacate
from vllm_kvplug.daemon.server import Server
from vllm_kvplug.errors import ConfigError, KVPlugError, PoolError
from vllm_kvplug.rpc.protocol import NotRestarted, Reply, Restart, Restarted
from vllm_kvplug.shm.memory import PAGE_BYTES
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.storage.driver.process import EXIT_S
from vllm_kvplug.storage.tasks import in_thread, spawn

logger = logging.getLogger(__name__)

MAX_PAUSE_S = 5.0
"""A successor that is silent for this long during the pause has failed."""
_FEW_CHANGES = 2000
"""The pause follows the first round that had fewer."""
_MAX_ROUNDS = 8
_FLUSH_S = 1.0


class Predecessor:
    def __init__(
        self,
        invocation: Invocation,
        server: Server,
        ports: Ports,
        close_tiers: Callable[[], None],
        inheriting: asyncio.Task[None] | None,
    ) -> None:
        """`inheriting` ends once this process's own predecessor is gone."""
        self._invocation, self._server, self._ports = invocation, server, ports
        self._close_tiers, self._inheriting = close_tiers, inheriting
        self._task: asyncio.Task[None] | None = None

    def start(self, request: Restart, reply: Callable[[Reply], None]) -> None:
        """If the restart succeeds, this process stops being a pool."""
        if self._task and not self._task.done():
            reply(NotRestarted("another restart is under way"))
        else:
            self._task = spawn(self._restart(request, reply))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _restart(self, request: Restart, reply: Callable[[Reply], None]) -> None:
        logger.info("restarting")
        try:
            if self._inheriting:
                await asyncio.wait([self._inheriting], timeout=PATIENCE_S)
                if not self._inheriting.done():
                    raise PoolError("the process from before the last restart has still not ended")
            async with SuccessorProcess(request) as successor:
                prepared = await self._prepare(successor, request)
                with contextlib.closing(IndexExport(self._server.pool)) as index:
                    await self._catch_up(successor, index)
                    restarted = self._pause(successor, index, prepared.usable_bytes)
                    self._retire(successor, prepared.stand_in, reply, restarted)
        except Exception as error:
            is_bug = not isinstance(error, KVPlugError)
            reason = repr(error) if is_bug else str(error)
            logger.warning("the restart failed, so this pool goes on: %s", reason, exc_info=is_bug)
            try:
                await self._ports.open()
            except ConfigError as lost:
                reason += f". The old pool has lost a port too: {lost}"
            reply(NotRestarted(reason, isinstance(error, ConfigError)))

    async def _prepare(self, successor: SuccessorProcess, request: Restart) -> m.Prepared:
        invocation, server, claim = self._invocation, self._server, self._invocation.claim
        settings = invocation.given | request.settings | {"socket": str(claim.path)}
        offer = m.Offer(
            settings, server.memory.size_bytes, server.welcome.resizes, invocation.idle_exit_s
        )
        fds = [server.memory.fd, claim.listener.fileno(), claim.lock]
        fds += [] if invocation.pid_fd is None else [invocation.pid_fd]
        prepared = await in_thread(partial(successor.ask, offer, m.Prepared, fds))
        await self._ports.close()
        await vacate(server.pool, server.memory.view, prepared.usable_bytes)
        successor.send(m.Vacated())
        return prepared

    async def _catch_up(self, successor: SuccessorProcess, index: IndexExport) -> None:
        for _ in range(_MAX_ROUNDS):
            for message in index.next_round():
                await in_thread(partial(successor.send, message))
            await in_thread(lambda: successor.ask(m.EndOfRound(), m.CaughtUp))
            if index.changes < _FEW_CHANGES:
                break
        deadline, connections = time.monotonic() + _FLUSH_S, self._server.connections
        while any(each.has_unsent_replies for each in connections) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _pause(self, successor: SuccessorProcess, index: IndexExport, usable: int) -> Restarted:
        """Blocks the event loop. If it returns, the loop must never run again."""
        server, paused_at = self._server, time.monotonic()
        successor.link.set_timeout(MAX_PAUSE_S)
        for message in index.next_round():
            successor.send(message)
        successor.ask(m.EndOfRound(), m.CaughtUp)
        own_leases = set(server.pool.quarantine.leases)
        for connection in server.connections:
            successor.send(*clients.describe(connection, index))
            own_leases -= set(connection.handler.leases.values() if connection.handler else ())
        size_bytes = server.memory.size_bytes
        scratch = range(
            server.tiers.usable_bytes if server.tiers else size_bytes, min(size_bytes, usable)
        )
        unwritten = server.tiers.unwritten() if server.tiers else ()
        last = m.Last(
            index.state(),
            [index.lease(lease) for lease in own_leases],
            [(Extent(page, PAGE_BYTES),) for page in scratch[::PAGE_BYTES]],
            [index.name(entry) for entry in unwritten if is_live(entry)],
            server.hand_overs.describe(),
        )
        ready = successor.ask(last, m.Ready)
        pause_s = time.monotonic() - paused_at
        restarted = Restarted(
            successor.pid, ready.version, ready.size_bytes, ready.entries, pause_s
        )
        successor.send(m.Go())
        return restarted

    def _retire(
        self,
        successor: SuccessorProcess,
        stand_in_command: list[str],
        reply: Callable[[Reply], None],
        restarted: Restarted,
    ) -> NoReturn:
        """With no other clean-up, since the socket, the clients and the memory are not ours now."""
        pid_fd = self._invocation.pid_fd

        def close_tiers() -> None:
            self._close_tiers()
            with contextlib.suppress(OSError):  # If it has ended, that is for the stand-in to see.
                successor.link.send(m.Closed())

        try:
            if pid_fd is not None:
                stand_in.name_pool(pid_fd, successor.pid)
                stand_in.pass_signals_on(pid_fd)
            logger.info("pid %d took over in %.3f s", restarted.pid, restarted.pause_seconds)
            reply(restarted)
            closing = threading.Thread(target=close_tiers, daemon=True)
            closing.start()
            closing.join(2 * EXIT_S)
            if pid_fd is not None and self._invocation.is_watched:
                stand_in.become(stand_in_command, pid_fd)
        except Exception:
            logger.exception("the old process could not end as it should")
        finally:
            os._exit(0)
