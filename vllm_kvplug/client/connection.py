"""One connection to a pool. Once lost, it stays lost: `PoolClient` opens another.

Nothing runs in the background. Futures complete while the owner calls `exchange` or `wait`.
"""

import contextlib
import itertools
import math
import os
import select
import socket
import threading
import time
import weakref
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.rpc.endpoint import peer_credentials, receive_with_fds
from vllm_kvplug.rpc.frames import Codec, FrameError, VersionError, decode
from vllm_kvplug.rpc.lifeline import Lifeline
from vllm_kvplug.rpc.protocol import (
    MAX_MESSAGE_BYTES,
    NO_LEASE,
    PROTOCOL_VERSION,
    Commit,
    Granted,
    Hello,
    Refused,
    Release,
    Reply,
    Request,
    Welcome,
)
from vllm_kvplug.shm.memory import SharedMapping, share_memory

_REQUESTS, _REPLIES = Codec(PROTOCOL_VERSION, MAX_MESSAGE_BYTES), Codec(PROTOCOL_VERSION)


class NoPool(PoolError):
    """Nothing listens on the socket."""


class WrongVersion(PoolError):
    """The pool speaks another protocol version."""


class PoolConnection:
    """Connects and greets without blocking. Requests may follow at once."""

    def __init__(self, path: Path, hello: Hello, due_at: float = math.inf) -> None:
        self._socket = _connect(path)
        self.pool_pid = peer_credentials(self._socket).pid
        self.error: PoolError | None = None
        self.welcome: Welcome | None = None
        self.mapping: SharedMapping | None = None
        self._lifeline = _lifeline_for(hello)
        self._leases: set[int] = set()
        self._unsent, self._received = bytearray(), bytearray()
        self._fds: list[int] = []
        self._request_ids = itertools.count(1)
        self._pending: dict[int, tuple[Future[Reply], float]] = {}
        self._poll = select.poll()
        self._pid = os.getpid()
        _connections.add(self)
        self.greeting = self.send(hello, due_at, self._lifeline.fds)

    def __del__(self) -> None:
        if hasattr(self, "greeting"):
            self.close("the client is gone")

    @property
    def overdue_s(self) -> float:
        """How late the oldest request with a deadline is. Negative if it is not late."""
        deadlines = (due_at for _, due_at in self._pending.values() if due_at < math.inf)
        return time.monotonic() - next(deadlines, math.inf)

    @property
    def stalled(self) -> bool:
        """Whether a request is overdue, or unsent ones are piling up."""
        return self.overdue_s >= 0 or len(self._unsent) > MAX_MESSAGE_BYTES

    @property
    def may_be_copying(self) -> bool:
        """Whether the client has both the pool's memory and a lease on slots in it."""
        return self.mapping is not None and bool(self._leases)

    def send(
        self, request: Request, due_at: float = math.inf, fds: Sequence[int] = ()
    ) -> Future[Reply]:
        if self.error is not None:
            return failed(self.error)
        if isinstance(request, Commit | Release):
            self._leases.discard(request.lease)
        try:
            self._unsent += _REQUESTS.encode(request, request_id := next(self._request_ids))
        except FrameError as error:
            return failed(PoolError(str(error)))
        future = Future[Reply]()
        self._pending[request_id] = future, due_at
        self._flush(fds)
        return future

    def wait(self, future: Future[Reply], timeout_s: float) -> Reply | None:
        """The reply, or None if it has not come in time. `PoolError` if it never will."""
        deadline = time.monotonic() + timeout_s
        while not future.done():
            left_s = max(deadline - time.monotonic(), 0)
            self.exchange(left_s)
            if not left_s:
                break
        return reply_of(future)

    def cancel(self, future: Future[Reply]) -> None:
        """Give up on a reply. If it carries a lease, now or later, the lease is released."""
        self.exchange()
        if not future.cancel() and not future.exception():
            self._release(future.result())

    def exchange(self, timeout_s: float = 0.0) -> None:
        """Send what is queued and take the replies that have come, waiting for either."""
        if self.error is not None:
            return
        self._poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        if not (ready := self._poll.poll(min(timeout_s, 3600) * 1000)):
            return
        self._flush()
        try:
            self._receive()
            # A hang-up may lie behind a reply that nobody waited for.
            while self._pending or ready[0][1] & select.POLLHUP:
                self._receive()
        except BlockingIOError:
            pass
        except PoolError as error:
            self._fail(error.with_traceback(None))
        except VersionError as error:
            self._fail(WrongVersion(str(error)))
        except (OSError, ValueError) as error:
            self.close(f"the connection to the pool was lost: {error}")

    def close(self, reason: str) -> None:
        """End the connection, and with it every lease."""
        self._fail(PoolError(reason))

    def _flush(self, fds: Sequence[int] = ()) -> None:
        """Send what the socket will take now, with `fds` attached to the first byte."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        with contextlib.suppress(OSError):  # It is full, or lost: the next read says why.
            while self._unsent:
                sent_bytes = self._socket.sendmsg([self._unsent], rights, socket.MSG_NOSIGNAL)
                del self._unsent[:sent_bytes], rights[:]

    def _receive(self) -> None:
        data, fds = receive_with_fds(self._socket)
        self._fds += fds
        if not data:
            raise ConnectionResetError("closed by the other end")
        self._received += data
        while frame := _REPLIES.take(self._received):
            self._deliver(frame[0], decode(frame[1], Reply))

    def _deliver(self, request_id: int, reply: Reply) -> None:
        if isinstance(reply, Refused) and (request_id == 0 or self.welcome is None):
            raise PoolError(f"the pool refused the connection: {reply.reason}")
        if isinstance(reply, Welcome):
            is_first, self.welcome = self.welcome is None, reply
            if self._fds:
                self.mapping = share_memory(self._fds.pop(0), reply.size_bytes, reply.resizes)
            if not is_first:
                return
            if self.mapping:
                _unmap_at_hang_up(self, self._socket.dup())
        if request_id not in self._pending:
            raise PoolError("the pool answered a request that was never sent")
        future, _ = self._pending.pop(request_id)
        if isinstance(reply, Granted) and reply.lease != NO_LEASE:
            self._leases.add(reply.lease)
        if future.cancelled():
            self._release(reply)
        elif isinstance(reply, Refused):
            future.set_exception(PoolError(f"the pool refused a request: {reply.reason}"))
        else:
            future.set_result(reply)

    def _release(self, reply: Reply) -> None:
        if isinstance(reply, Granted) and reply.lease in self._leases:
            self.send(Release(reply.lease))

    def _fail(self, error: PoolError) -> None:
        if self.error is not None:
            return
        self.error, self.mapping = error, None
        while self._pending:
            future, _ = self._pending.popitem()[1]
            if not future.cancelled():
                future.set_exception(error)
        while self._fds:
            os.close(self._fds.pop())
        if self._pid == os.getpid():
            self._lifeline.signal_done()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._lifeline.close()
        self._socket.close()


def failed(error: PoolError) -> Future[Reply]:
    future = Future[Reply]()
    future.set_exception(error)
    return future


def reply_of(future: Future[Reply]) -> Reply | None:
    if not future.done():
        return None
    if error := "the request was cancelled" if future.cancelled() else future.exception():
        # Raise a copy. A traceback on the stored error would keep its callers' memory mapped.
        raise PoolError(str(error))
    return future.result()


def _connect(path: Path) -> socket.socket:
    connected = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connected.connect(str(path))
        if peer_credentials(connected).uid != os.geteuid():
            raise PermissionError
    except OSError as error:
        connected.close()
        if isinstance(error, PermissionError):
            raise ConfigError(
                f"{str(path)!r} belongs to another user: run as that user, or set another `socket`"
            ) from None
        kind = PoolError if isinstance(error, BlockingIOError) else NoPool
        raise kind(f"no pool answers on {str(path)!r}") from None
    return connected


def _lifeline_for(hello: Hello) -> Lifeline:
    try:
        return Lifeline.of_this_process() if hello.wants_memory else Lifeline([])
    except OSError as error:
        raise PoolError(f"cannot connect to the pool: {error}") from None


def _unmap_at_hang_up(connection: PoolConnection, copy: socket.socket) -> None:
    """Let go of a dead pool's memory even while the client is idle."""
    reference = weakref.ref(connection)

    def wait() -> None:
        with copy:
            poll = select.poll()
            poll.register(copy, select.POLLRDHUP)
            poll.poll()
        if (connection := reference()) is not None:
            connection.mapping = None

    _copies.add(copy)
    threading.Thread(target=wait, name="kvplug-unmap", daemon=True).start()


def _close_in_child() -> None:
    """A forked child must not keep its parent's leases alive."""
    for connection in list(_connections):
        connection._pending.clear()  # Another thread may have held a future's lock at the fork.
        connection.close("the connection belongs to the parent process")
    for copy in list(_copies):
        copy.close()


_connections: weakref.WeakSet[PoolConnection] = weakref.WeakSet()
_copies: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
