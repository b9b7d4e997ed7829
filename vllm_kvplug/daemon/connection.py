"""One client's socket in the pool: its frames, its waiting requests, and the end of its leases."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from vllm_kvplug.daemon import limits
from vllm_kvplug.daemon.clearing import clear
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.daemon.waiting import WaitingQuery, answer, must_wait
from vllm_kvplug.errors import PoolError
from vllm_kvplug.rpc.endpoint import receive_with_fds
from vllm_kvplug.rpc.frames import Codec, FrameError, decode
from vllm_kvplug.rpc.lifeline import Lifeline
from vllm_kvplug.rpc.protocol import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    Clear,
    Done,
    HandOverRequest,
    Hello,
    List,
    Refused,
    Reply,
    Report,
    Request,
    Restart,
    Stats,
    Stop,
)
from vllm_kvplug.storage.tasks import spawn

if TYPE_CHECKING:
    from vllm_kvplug.daemon.server import Server

logger = logging.getLogger(__name__)

_REQUESTS, _REPLIES = Codec(PROTOCOL_VERSION, MAX_MESSAGE_BYTES), Codec(PROTOCOL_VERSION)


class Connection(asyncio.Protocol):
    """One client. The pool never hangs up on it, since it may be writing to its slots."""

    def __init__(self, server: Server, connected: socket.socket) -> None:
        self.handler: RequestHandler | None = None
        self._server, self.socket = server, connected
        self.hello: Hello | None = None
        self.lifeline = Lifeline([])
        self.received = bytearray()
        self._lost = asyncio.Event()
        self._out_of_sync = False
        self._waiting: dict[object, tuple[int, WaitingQuery, float]] = {}
        """The queries that are waiting for a tier, each with its request id and its deadline."""
        self._clears: dict[object, bytes] = {}
        """The frames of the clears that are waiting for a tier. A successor repeats them."""

    @property
    def is_lost(self) -> bool:
        return self._lost.is_set()

    @property
    def has_unsent_replies(self) -> bool:
        return hasattr(self, "_transport") and self._transport.get_write_buffer_size() > 0

    def unanswered(self) -> bytes:
        """The requests that were read and have no reply yet, for a successor to answer."""
        now = time.monotonic()
        frames = (
            _REQUESTS.encode(replace(query, wait_s=max(due_at - now, 0.0)), request_id)
            for request_id, query, due_at in self._waiting.values()
        )
        return b"".join([*frames, *self._clears.values(), self.received])

    def send_new_mapping(self) -> None:
        """Before a successor's first reply. A client that cannot be told has to connect again."""
        if self.hello and self.hello.wants_memory and not self.is_lost and not self._welcome(0):
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self._lost.set()

    def turn_away(self, reason: str) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.send(_REPLIES.encode(Refused(reason)))

    async def serve(self) -> None:
        """Until the client hangs up. Transports drop descriptors, so the first read is our own."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        if self.is_lost:  # A restart has brought only its leases.
            self.socket.close()
            return
        if not (self.hello or self.received):
            loop.add_reader(self.socket, readable.set)
            await readable.wait()
            loop.remove_reader(self.socket)
            with contextlib.suppress(OSError):  # The transport will find the connection lost.
                data, self.lifeline.fds = receive_with_fds(self.socket)
                self.received += data
        transport, _ = await loop.connect_accepted_socket(lambda: self, self.socket)
        try:
            await self._lost.wait()
        finally:
            transport.abort()

    async def end_leases(self) -> None:
        if self.handler:
            self.handler.release_pins()
            if self.handler.leases and self.hello and self.hello.wants_memory:
                await self.lifeline.writes_ended()
            self.handler.close()
        self.lifeline.close()

    # asyncio calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(limits.MAX_UNREAD_BYTES)
        self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        if self._out_of_sync:
            return
        self.received += data
        try:
            while self._transport.is_reading() and (frame := _REQUESTS.take(self.received)):
                with self._refusing_on_failure(frame[0]):
                    self._handle(frame[0], decode(frame[1], Request))
        except FrameError as error:  # After a bad header, the next frame cannot be found.
            self._out_of_sync = True
            self._refuse(0, str(error))

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()
        self.data_received(b"")

    def eof_received(self) -> None:
        self._lost.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lost.set()

    def _handle(self, request_id: int, request: Request) -> None:
        server, started_at = self._server, time.perf_counter()
        if isinstance(request, Hello) == bool(self.hello):
            raise PoolError("a connection starts with one Hello")
        if isinstance(request, Hello):
            self._greet(request_id, request)
        elif isinstance(request, Stats):
            self._send(request_id, Report(server.stats()))
        elif isinstance(request, List):
            self._send(request_id, server.listing())
        elif isinstance(request, Clear):
            task = spawn(self._clear(request_id, request))
            self._clears[task] = _REQUESTS.encode(request, request_id)
        elif isinstance(request, Stop):
            self._send(request_id, Done())
            server.stopping.set()
        elif isinstance(request, Restart):
            server.on_restart(request, partial(self._send, request_id))
        elif self.handler is None:
            raise PoolError("this connection has no scope")
        elif isinstance(request, HandOverRequest):
            self._send(request_id, server.hand_overs.handle(request))
        elif isinstance(request, WaitingQuery) and must_wait(server, request):
            self._answer_later(self.handler, request_id, request)
        else:
            self._send(request_id, self.handler.handle(request))
            server.count_answer(request, started_at)

    def _greet(self, request_id: int, hello: Hello) -> None:
        server = self._server
        if hello.scope is not None:
            self.handler = RequestHandler(server.pool, hello.scope)
            server.restart_idle_timer()
        self.hello = hello
        self._welcome(request_id)

    def _welcome(self, request_id: int) -> bool:
        """Not through the transport, which cannot send descriptors. Whether it was sent."""
        frame = _REPLIES.encode(self._server.welcome, request_id)
        fds = [self._server.memory.fd] if self.hello and self.hello.wants_memory else []
        with contextlib.suppress(OSError):
            return socket.send_fds(self.socket, [frame], fds) == len(frame)
        return False

    async def _clear(self, request_id: int, request: Clear) -> None:
        with self._refusing_on_failure(request_id):
            self._send(request_id, await clear(self._server.pool, self._server.tiers, request))
        del self._clears[asyncio.current_task()]

    def _answer_later(self, handler: RequestHandler, request_id: int, query: WaitingQuery) -> None:
        async def reply() -> None:
            started_at = time.perf_counter()
            with self._refusing_on_failure(request_id):
                self._send(request_id, await answer(self._server, handler, query))
                self._server.count_answer(query, started_at)
            del self._waiting[asyncio.current_task()]

        if len(self._waiting) >= limits.MAX_WAITING_REQUESTS:
            raise PoolError(f"{len(self._waiting):,} lookups are waiting: that is the limit")
        handler.check(query)
        self._waiting[spawn(reply())] = request_id, query, time.monotonic() + query.wait_s

    @contextlib.contextmanager
    def _refusing_on_failure(self, request_id: int) -> Iterator[None]:
        """Every request is handled inside this, so that none goes without a reply."""
        try:
            yield
        except (PoolError, FrameError) as error:
            self._refuse(request_id, str(error))
        except Exception:
            logger.exception("a request failed")
            self._refuse(request_id, "the pool failed on this request; see its log")

    def _refuse(self, request_id: int, reason: str) -> None:
        self._server.pool.counters.refused_requests += 1
        self._send(request_id, Refused(reason))

    def _send(self, request_id: int, reply: Reply) -> None:
        if not self._transport.is_closing():
            self._transport.write(_REPLIES.encode(reply, request_id))
