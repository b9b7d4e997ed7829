"""One connection to a pool, from the client's side. Once lost, it stays lost."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import msgspec

from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.prefix.queries import Message
from vllm_kvplug.rpc.frames import Wire, peer_of
from vllm_kvplug.rpc.lifeline import Lifeline
from vllm_kvplug.rpc.protocol import (
    NO_LEASE,
    Commit,
    Granted,
    Hello,
    Refused,
    Release,
    Reply,
    Welcome,
)
from vllm_kvplug.shm.limits import MAX_MESSAGE_BYTES
from vllm_kvplug.shm.memory import PoolMemory, share_memory

_decode = msgspec.msgpack.Decoder(Reply).decode


class NoPool(PoolError):
    """Nothing listens on the socket."""


class Pending:
    """A request on its way."""

    def __init__(self, channel: Channel | None, due_at: float, error: PoolError | None = None):
        self.due_at = due_at
        self.reply: Reply | None = None
        self.error = error
        self.cancelled = False
        self._channel = channel

    def result(self, timeout_s: float = 0.0) -> Reply | None:
        """The reply, or None if it has not come in time. `PoolError` if it never will."""
        if self._channel and self.reply is None and self.error is None:
            self._channel.wait(self, timeout_s)
        if self.error is not None:
            # A fresh one: a kept error's traceback would keep its callers' memory mapped.
            raise PoolError(str(self.error))
        return self.reply

    def cancel(self) -> None:
        """Give up on the reply. A lease that it carries is released."""
        if self._channel and not self.cancelled and isinstance(self.reply, Granted):
            self._channel.send(Release(self.reply.lease))
        self.cancelled, self.error = True, PoolError("the request was cancelled")


class Channel:
    """Connects and greets without blocking. Requests may follow at once."""

    def __init__(self, path: Path, hello: Hello, due_at: float = math.inf) -> None:
        self._wire = Wire(_connect(path))
        self.peer = peer_of(self._wire.socket)
        self.error: PoolError | None = None
        self.welcome: Welcome | None = None
        self.memory: PoolMemory | None = None
        self._lifeline = _lifeline_for(hello)
        self._leases: set[int] = set()
        self._fds: list[int] = []
        self._request_ids = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._poll = select.poll()
        self._pid = os.getpid()
        _channels.add(self)
        self.greeting = self.send(hello, due_at, self._lifeline.fds)

    def __del__(self) -> None:
        if hasattr(self, "greeting"):
            self.close("the client is gone")

    @property
    def overdue_s(self) -> float:
        """How late the oldest request with a deadline is. Negative if it is not late."""
        deadlines = (p.due_at for p in self._pending.values() if p.due_at < math.inf)
        return time.monotonic() - next(deadlines, math.inf)

    @property
    def stalled(self) -> bool:
        """Whether a request is overdue, or unsent ones are piling up."""
        return self.overdue_s >= 0 or len(self._wire.unsent) > MAX_MESSAGE_BYTES

    @property
    def may_be_copying(self) -> bool:
        """Whether the client has both the pool's memory and a lease for slots in it."""
        return self.memory is not None and bool(self._leases)

    def send(self, request: Message, due_at: float = math.inf, fds: Sequence[int] = ()) -> Pending:
        if self.error is not None:
            return Pending(None, due_at, self.error)
        if isinstance(request, Commit | Release):
            self._leases.discard(request.lease)
        request_id, queued_bytes = next(self._request_ids), len(self._wire.unsent)
        if (body_bytes := self._wire.put(request_id, request)) > MAX_MESSAGE_BYTES:
            del self._wire.unsent[queued_bytes:]
            reason = f"{body_bytes:,} bytes in a message: the limit is {MAX_MESSAGE_BYTES:,}"
            return Pending(None, due_at, PoolError(reason))
        pending = self._pending[request_id] = Pending(self, due_at)
        self._flush(fds)
        return pending

    def wait(self, pending: Pending, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while pending.reply is None and pending.error is None:
            left_s = max(deadline - time.monotonic(), 0)
            self.exchange(left_s)
            if not left_s:
                return

    def exchange(self, timeout_s: float = 0.0) -> None:
        """Send what is queued and take the replies that have come, waiting for either."""
        if self.error is not None:
            return
        events = select.POLLIN | (select.POLLOUT if self._wire.unsent else 0)
        self._poll.register(self._wire.socket, events)
        if not self._poll.poll(min(timeout_s, 3600) * 1000):
            return
        self._flush()
        try:
            while self._wire.receive(None if self.welcome else self._fds):
                while frame := self._wire.take():
                    self._deliver(frame[0], _decode(frame[1]))
                if not self._pending:
                    break
        except PoolError as error:
            self._fail(error.with_traceback(None))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self.close(f"the connection to the pool was lost: {error}")

    def close(self, reason: str) -> None:
        """End the connection, and with it every lease."""
        self._fail(PoolError(reason))

    def _flush(self, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # Reading tells why, perhaps in the pool's own words.
            self._wire.flush(fds)

    def _deliver(self, request_id: int, reply: Reply) -> None:
        if isinstance(reply, Refused) and (request_id == 0 or self.welcome is None):
            raise PoolError(f"the pool refused the connection: {reply.reason}")
        if isinstance(reply, Welcome):
            self.welcome = reply
            if self._fds:
                self.memory = share_memory(self._fds.pop())
                _unmap_at_hang_up(self, self._wire.socket.dup())
        pending = self._pending.pop(request_id, None)
        if pending is None:
            raise PoolError("the pool answered a request that was never sent")
        if isinstance(reply, Granted) and reply.lease != NO_LEASE:
            self._leases.add(reply.lease)
        if isinstance(reply, Refused):
            pending.error = PoolError(f"the pool refused a request: {reply.reason}")
        elif not pending.cancelled:
            pending.reply = reply
        elif isinstance(reply, Granted):
            self.send(Release(reply.lease))

    def _fail(self, error: PoolError) -> None:
        if self.error is not None:
            return
        self.error, self.memory = error, None
        for pending in self._pending.values():
            pending.error = error
        self._pending.clear()
        while self._fds:
            os.close(self._fds.pop())
        if self._pid == os.getpid():
            self._lifeline.signal_done()
            with contextlib.suppress(OSError):
                self._wire.socket.shutdown(socket.SHUT_RDWR)
        self._lifeline.close()
        self._wire.socket.close()


def _connect(path: Path) -> socket.socket:
    connected = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connected.connect(str(path))
        if peer_of(connected).uid != os.geteuid():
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


def _unmap_at_hang_up(channel: Channel, copy: socket.socket) -> None:
    """Let go of a dead pool's memory even while the client is idle."""
    reference = weakref.ref(channel)

    def wait() -> None:
        with copy:
            poll = select.poll()
            poll.register(copy, select.POLLRDHUP)
            poll.poll()
        if (channel := reference()) is not None:
            channel.memory = None

    _copies.add(copy)
    threading.Thread(target=wait, name="kvplug-unmap", daemon=True).start()


def _close_in_child() -> None:
    """A forked child must not keep its parent's leases alive."""
    for channel in list(_channels):
        channel.close("the connection belongs to the parent process")
    for copy in list(_copies):
        copy.close()


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
_copies: weakref.WeakSet[socket.socket] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)
