"""The socket in front of a pool. It runs on one asyncio thread, with the index."""

import asyncio
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable

from vllm_kvplug.daemon import limits
from vllm_kvplug.daemon.connection import Connection
from vllm_kvplug.daemon.hand_overs import HandOverLeases
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.rpc.endpoint import peer_credentials
from vllm_kvplug.rpc.protocol import (
    Listing,
    Reply,
    Request,
    Restart,
    Welcome,
)
from vllm_kvplug.shm.listing import list_namespaces
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.stats import Latency, PoolStats
from vllm_kvplug.storage.arrivals import Arrivals
from vllm_kvplug.storage.loader import Loader
from vllm_kvplug.storage.manager import TierManager
from vllm_kvplug.storage.tasks import spawn

logger = logging.getLogger(__name__)


class Server:
    """Serves from its construction, on the running loop, until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        pool: Pool,
        memory: PoolMemory,
        welcome: Welcome,
        hand_overs: HandOverLeases,
        tiers: TierManager | None = None,
        idle_exit_s: float | None = None,
    ) -> None:
        self.pool, self.memory, self.tiers = pool, memory, tiers
        self.hand_overs = hand_overs
        self.arrivals = tiers.arrivals if tiers else Arrivals(pool, [], Loader(pool, []))
        self.welcome = welcome
        self.on_restart: Callable[[Restart, Callable[[Reply], None]], None]
        self.stopping = asyncio.Event()
        self.connections: dict[Connection, asyncio.Task[None]] = {}
        """A lost one stays until its leases have ended."""
        self._latencies: defaultdict[str, Latency] = defaultdict(Latency)
        self._started_at = time.monotonic()
        self._idle_exit_s = idle_exit_s
        self._idle_timer: asyncio.TimerHandle | None = None
        self._advised = False
        self._accepting = spawn(self._accept(listener))
        self.restart_idle_timer()

    def stats(self) -> PoolStats:
        self.pool.retention.expire()
        stats = self.pool.stats()
        stats.pid = os.getpid()
        stats.uptime_seconds = time.monotonic() - self._started_at
        stats.clients = len(self._handlers())
        stats.private_engines = sum(handler.is_private for handler in self._handlers())
        stats.hand_over_leases = len(self.hand_overs)
        stats.latencies = dict(self._latencies)
        stats.tiers = self.tiers.stats() if self.tiers else {}
        return stats

    def listing(self) -> Listing:
        self.pool.retention.expire()
        namespaces = list_namespaces(self.pool)
        models = {handler.scope.model for handler in self._handlers()}
        models.update(namespace.model for namespace in namespaces)
        shares = self.pool.has_tiers or self.pool.serves_peers
        return Listing(namespaces, sorted(models), self.pool.rules, shares)

    def count_answer(self, request: Request, started_at: float) -> None:
        self._latencies[type(request).__name__.lower()].add(time.perf_counter() - started_at)
        if not self._advised and (advice := self.pool.counters.advice()):
            self._advised = True
            logger.warning("%s", advice)

    def restart_idle_timer(self) -> None:
        """A pool that an engine started exits once it has had no client for a while."""
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_exit_s and not self._handlers():
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._idle_exit_s, self.stopping.set)

    def close(self) -> None:
        """Stop serving. Leases are left as they are, since their clients may still be copying."""
        for task in (self._accepting, *self.connections.values()):
            task.cancel()

    def admit(self, connection: Connection) -> None:
        self.connections[connection] = spawn(self._serve(connection))
        if connection.handler:
            self.restart_idle_timer()

    def _handlers(self) -> list[RequestHandler]:
        return [each.handler for each in self.connections if each.handler and not each.is_lost]

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connected, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # Such as running out of descriptors.
                logger.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(1)
                continue
            connection = Connection(self, connected)
            if peer_credentials(connected).uid != os.geteuid():
                connection.turn_away("the pool belongs to another user")
            elif len(self.connections) >= limits.MAX_CONNECTIONS:
                connection.turn_away(f"it has its limit of {limits.MAX_CONNECTIONS:,} connections")
            else:
                self.admit(connection)

    async def _serve(self, connection: Connection) -> None:
        await connection.serve()
        if connection.handler:
            self.restart_idle_timer()
        await connection.end_leases()
        del self.connections[connection]
