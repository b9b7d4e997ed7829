"""The socket in front of a pool. All of it, and the index, runs on one asyncio thread."""

import asyncio
import functools
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import msgspec

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Fetch, Find, Match, Message, Query
from vllm_kvplug.shm import limits
from vllm_kvplug.shm.checks import check_request
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.pool import Pool, Session
from vllm_kvplug.shm.protocol import Done, Hello, Refused, Report, Request, Stats, Stop, Welcome
from vllm_kvplug.shm.stats import Latency, PoolStats
from vllm_kvplug.shm.wire import Wire, peer_of

logger = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(Request).decode


class Tiers(Protocol):
    """What stands between the server and a session when the pool has storage."""

    def answer(self, session: Session, query: Query, reply: Callable[[Message], None]) -> None:
        """Call `reply` once on the server's thread, now or later. The query is well-formed.

        By then the session may be closed, and the reply is dropped.
        """

    def stats(self) -> dict[str, dict[str, int | float]]:
        """Each tier's figures, by its name."""


class Server:
    """Serves from its construction, on the running loop, until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        pool: Pool,
        memory: PoolMemory,
        storage_digest: bytes,
        tiers: Tiers | None = None,
        idle_exit_s: float | None = None,
    ) -> None:
        self.pool = pool
        self.memory = memory
        self.tiers = tiers
        self.welcome = Welcome(memory.size_bytes, storage_digest)
        self.stopping = asyncio.Event()
        self.connections: set[Connection] = set()
        self._latencies: defaultdict[str, Latency] = defaultdict(Latency)
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._started_at = time.monotonic()
        self._idle_exit_s = idle_exit_s
        self._idle_timer: asyncio.TimerHandle | None = None
        self._advised = False
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)
        self.clients_changed()

    def stats(self) -> PoolStats:
        stats = self.pool.stats()
        stats.pid = os.getpid()
        stats.uptime_seconds = time.monotonic() - self._started_at
        stats.clients = sum(connection.session is not None for connection in self.connections)
        stats.latencies = dict(self._latencies)
        stats.tiers = self.tiers.stats() if self.tiers else {}
        return stats

    def answered(self, kind: str, seconds: float) -> None:
        self._latencies[kind].add(seconds)
        if not self._advised and (advice := self.pool.store.counters.advice()):
            self._advised = True
            logger.warning("%s", advice)

    def clients_changed(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_exit_s and not any(connection.session for connection in self.connections):
            self._idle_timer = self._loop.call_later(self._idle_exit_s, self.stopping.set)

    def close(self) -> None:
        """Stop serving. Tickets are left as they are, since their clients may still be copying."""
        self._loop.remove_reader(self._listener)
        for connection in list(self.connections):
            connection.hang_up()

    def _accept(self) -> None:
        try:
            connected, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors: the listener stays readable, so rest.
            logger.warning("cannot accept a connection: %s", error)
            self._loop.remove_reader(self._listener)
            self._loop.call_later(1, self._loop.add_reader, self._listener, self._accept)
            return
        connection = Connection(self, Wire(connected))
        if peer_of(connected).uid != os.geteuid():
            connection.turn_away("the pool belongs to another user")
        elif len(self.connections) > limits.MAX_CONNECTIONS:
            connection.turn_away(
                f"the pool has its limit of {limits.MAX_CONNECTIONS:,} connections"
            )


class Connection:
    """One client. Only the client ends its session: until then, it may be writing to its slots."""

    def __init__(self, server: Server, wire: Wire) -> None:
        self.session: Session | None = None
        self._server = server
        self._wire = wire
        self._fd = wire.socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._greeted = self._garbled = self._blocked = False
        self._waiting_requests = 0
        server.connections.add(self)
        self._loop.add_reader(self._fd, self._read)

    def turn_away(self, reason: str) -> None:
        self._send(0, Refused(reason))
        self._close()

    def hang_up(self) -> None:
        if self in self._server.connections:
            self._server.connections.remove(self)
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._wire.socket.close()

    def _close(self) -> None:
        self.hang_up()
        if self.session and not self.session.closed:
            self.session.close()
            self._server.clients_changed()

    def _read(self) -> None:
        try:
            self._wire.receive()
        except OSError:
            self._close()
        else:
            self._serve()

    def _serve(self) -> None:
        while not self._garbled and self in self._server.connections:
            if len(self._wire.unsent) > limits.MAX_UNREAD_BYTES:
                self._loop.remove_reader(self._fd)
                return
            try:
                frame = self._wire.take(limits.MAX_MESSAGE_BYTES)
            except PoolError as error:
                self._garbled = True
                self._refuse(0, str(error))
                break
            if frame is None:
                return
            self._dispatch(*frame)
        self._wire.discard_received()

    def _dispatch(self, request_id: int, body: bytearray) -> None:
        started_at = time.perf_counter()
        try:
            request = _decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self._refuse(request_id, f"malformed request: {str(error)[:200]!a}")
            return
        reply = functools.partial(self._reply, request_id, type(request).__name__, started_at)
        try:
            self._handle(request_id, request, reply)
        except PoolError as error:
            self._refuse(request_id, str(error))
        except Exception:
            logger.exception("a %s request failed", type(request).__name__)
            self._refuse(request_id, "the pool failed on this request; see its log")

    def _handle(self, request_id: int, request: Request, reply: Callable[[Message], None]) -> None:
        server = self._server
        if isinstance(request, Hello) == self._greeted:
            raise PoolError("a connection starts with one Hello")
        if isinstance(request, Hello):
            if request.scope is not None:
                self.session = server.pool.connect(request.scope)
                server.clients_changed()
            self._greeted = True
            self._send(
                request_id, server.welcome, server.memory.fd if request.wants_memory else None
            )
        elif isinstance(request, Stats):
            self._send(request_id, Report(server.stats()))
        elif isinstance(request, Stop):
            self._send(request_id, Done())
            server.stopping.set()
        elif self.session is None:
            raise PoolError("this connection has no scope")
        elif server.tiers and isinstance(request, Match | Find | Fetch):
            if self._waiting_requests >= limits.MAX_WAITING_REQUESTS:
                raise PoolError(
                    f"{self._waiting_requests:,} lookups are waiting: that is the limit"
                )
            check_request(self.session.scope, request)
            server.tiers.answer(self.session, request, functools.partial(self._answer, reply))
            self._waiting_requests += 1
        else:
            reply(self.session.handle(request))

    def _answer(self, reply: Callable[[Message], None], answer: Message) -> None:
        self._waiting_requests -= 1
        reply(answer)

    def _reply(self, request_id: int, kind: str, started_at: float, reply: Message) -> None:
        self._server.answered(kind.lower(), time.perf_counter() - started_at)
        self._send(request_id, reply)

    def _refuse(self, request_id: int, reason: str) -> None:
        self._server.pool.store.counters.refused_requests += 1
        self._send(request_id, Refused(reason))

    def _send(self, request_id: int, reply: Message, fd: int | None = None) -> None:
        if self in self._server.connections:
            self._wire.put(request_id, reply)
            self._flush(fd)
            if self._wire.unsent and not self._blocked:
                self._blocked = True
                self._loop.add_writer(self._fd, self._drain)

    def _flush(self, fd: int | None = None) -> None:
        try:
            self._wire.flush(fd)
        except OSError:  # The client is gone. Its last requests, then its end, are still to read.
            self._wire.unsent.clear()

    def _drain(self) -> None:
        self._flush()
        if not self._wire.unsent:
            self._blocked = False
            self._loop.remove_writer(self._fd)
            self._loop.add_reader(self._fd, self._read)
            self._serve()
