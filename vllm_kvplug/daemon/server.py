"""The socket in front of a pool. All of it, and the index, runs on one asyncio thread."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Protocol

import msgspec

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Fetch, Find, Match, Message, Query
from vllm_kvplug.rpc.frames import Wire, peer_of
from vllm_kvplug.rpc.lifeline import Lifeline
from vllm_kvplug.rpc.protocol import Done, Hello, Refused, Report, Request, Stats, Stop, Welcome
from vllm_kvplug.shm import limits
from vllm_kvplug.shm.checks import check_request
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.pool import Pool, Session
from vllm_kvplug.shm.stats import Latency, PoolStats

logger = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(Request).decode


class Tiers(Protocol):
    """What stands between the server and a session when the pool has storage."""

    async def ask(self, session: Session, query: Query) -> Message:
        """Answer a well-formed query within its `wait_s`. The session may close meanwhile."""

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
        self._tasks: set[asyncio.Task[None]] = set()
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

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` to its end, even if the connection that began it is gone."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def clients_changed(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_exit_s and not any(connection.session for connection in self.connections):
            self._idle_timer = self._loop.call_later(self._idle_exit_s, self.stopping.set)

    def close(self) -> None:
        """Stop serving. Leases are left as they are, since their clients may still be copying."""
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
        self._lifeline = Lifeline([])
        self._greeted = self._has_memory = self._garbled = self._blocked = False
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
        if self.session:
            self._server.clients_changed()
            self.session.release_pins()
            if self.session.leases and self._has_memory:
                self._server.spawn(self._close_when_writes_end(self.session))
                return
            self.session.close()
        self._lifeline.close()

    async def _close_when_writes_end(self, session: Session) -> None:
        await self._lifeline.writes_ended()
        self._lifeline.close()
        session.close()

    def _read(self) -> None:
        fds = self._lifeline.fds
        try:
            self._wire.receive(None if self._greeted or fds else fds)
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
        with self._refusing_on_failure(request_id, request):
            self._handle(request_id, request, reply)

    @contextlib.contextmanager
    def _refusing_on_failure(self, request_id: int, request: Request) -> Iterator[None]:
        """Every request is handled inside this, so that none goes without a reply."""
        try:
            yield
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
            self._greeted, self._has_memory = True, request.wants_memory
            self._send(request_id, server.welcome, [server.memory.fd] if self._has_memory else [])
        elif isinstance(request, Stats):
            self._send(request_id, Report(server.stats()))
        elif isinstance(request, Stop):
            self._send(request_id, Done())
            server.stopping.set()
        elif self.session is None:
            raise PoolError("this connection has no scope")
        elif server.tiers and isinstance(request, Match | Find | Fetch) and request.wait_s > 0:
            if self._waiting_requests >= limits.MAX_WAITING_REQUESTS:
                raise PoolError(
                    f"{self._waiting_requests:,} lookups are waiting: that is the limit"
                )
            check_request(self.session.scope, request)
            self._waiting_requests += 1
            server.spawn(self._ask_tiers(server.tiers, self.session, request_id, request, reply))
        else:
            reply(self.session.handle(request))

    async def _ask_tiers(
        self,
        tiers: Tiers,
        session: Session,
        request_id: int,
        query: Query,
        reply: Callable[[Message], None],
    ) -> None:
        with self._refusing_on_failure(request_id, query):
            reply(await tiers.ask(session, query))
        self._waiting_requests -= 1

    def _reply(self, request_id: int, kind: str, started_at: float, reply: Message) -> None:
        self._server.answered(kind.lower(), time.perf_counter() - started_at)
        self._send(request_id, reply)

    def _refuse(self, request_id: int, reason: str) -> None:
        self._server.pool.store.counters.refused_requests += 1
        self._send(request_id, Refused(reason))

    def _send(self, request_id: int, reply: Message, fds: Sequence[int] = ()) -> None:
        if self in self._server.connections:
            self._wire.put(request_id, reply)
            self._flush(fds)
            if self._wire.unsent and not self._blocked:
                self._blocked = True
                self._loop.add_writer(self._fd, self._drain)

    def _flush(self, fds: Sequence[int] = ()) -> None:
        try:
            self._wire.flush(fds)
        except OSError:  # The client is gone. Its last requests, then its end, are still to read.
            self._wire.unsent.clear()

    def _drain(self) -> None:
        self._flush()
        if not self._wire.unsent:
            self._blocked = False
            self._loop.remove_writer(self._fd)
            self._loop.add_reader(self._fd, self._read)
            self._serve()
