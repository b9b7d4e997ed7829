"""An engine's client of the pool. It starts the pool, never waits long for it, and reconnects."""

import contextlib
import logging
import math
import threading
import time
from concurrent.futures import Future

from msgspec.structs import asdict

from vllm_kvplug.backoff import Backoff
from vllm_kvplug.client.connection import NoPool, PoolConnection, WrongVersion, failed, reply_of
from vllm_kvplug.client.launch import launch
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError, KVPlugError, PoolError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.rpc.protocol import (
    Commit,
    Hello,
    Release,
    Reply,
    Request,
    Welcome,
    check_scope,
    storage_digest,
)
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.sizes import format_size

logger = logging.getLogger(__name__)

_RETRY_S = 0.25
_GREETING_S = 10.0
_STALL_S = 1.0
"""A reply that is this long overdue counts as lost, and its connection is replaced."""
_warned: set[str] = set()


class PoolClient:
    """Used from one thread.

    Leases end with their connection. So a load is good only once its `Release` is answered,
    and nothing may still be writing to reserved slots when `send`, `call` or `close` is called.
    A connection that has lost a reply is replaced, unless that would end a lease for a copy.
    """

    def __init__(self, settings: Settings, scope: Scope | None, *, map_memory: bool = False):
        self._settings = settings
        self._hello = Hello(scope, map_memory)
        self._connection: PoolConnection | None = None
        self._fault: PoolError | None = None
        self._closed = False
        self._retry_at = self._relaunch_at = 0.0
        self._relaunches = Backoff(1.0, 60.0)
        # Without a back-off, new connections would fill a frozen pool's backlog.
        self._stalls = Backoff(_STALL_S, math.inf)

    @property
    def memory(self) -> PoolMemory:
        """What the last reply's extents refer to. `PoolError` if that connection is lost."""
        mapping = self._connection.mapping if self._connection else None
        if mapping is None:
            raise PoolError("the pool's memory is not mapped")
        return mapping.memory

    def connect(self) -> None:
        """Wait for the pool, starting it if need be.

        Raises `ConfigError` for what cannot work. A pool that is only frozen, or absent with
        `autostart` off, is a run-time fault: it is logged, and used once it answers.
        """
        try:
            if self._hello.scope is not None:
                check_scope(self._hello.scope)
        except PoolError as error:
            raise ConfigError(f"the pool cannot hold this model: {error}") from None
        try:
            try:
                connection = self._open(self._settings.pool_timeout)
            except NoPool:
                if not self._settings.autostart:
                    raise
                launch(self._settings)
                connection = self._open(self._settings.pool_timeout)
            welcome = self.wait(connection.greeting, max(self._settings.pool_timeout, _GREETING_S))
        except PoolError as error:
            if self._connection and isinstance(self._connection.error, WrongVersion):
                raise ConfigError(f"{str(self._settings.socket)!r}: {error}") from None
            self._note_fault(error)
            return
        if isinstance(welcome, Welcome):
            self._compare(welcome)
        else:
            self._note_fault(PoolError("the pool does not answer"))

    def send(self, request: Request) -> Future[Reply]:
        """Never blocks and never raises. Read the future with `wait`, and end it with `cancel`."""
        try:
            connection = self._usable_connection(ends_lease=isinstance(request, Commit | Release))
        except KVPlugError as error:
            return failed(self._note_fault(error))
        return connection.send(request, time.monotonic() + self._timeout_s(request))

    def wait(self, future: Future[Reply], timeout_s: float = 0.0) -> Reply | None:
        """The reply, or None if it has not come in time. `PoolError` if it never will."""
        return self._connection.wait(future, timeout_s) if self._connection else reply_of(future)

    def cancel(self, future: Future[Reply]) -> None:
        """Give up on a reply. If it carries a lease, now or later, the lease is released."""
        if self._connection:
            self._connection.cancel(future)

    def call(self, request: Request, timeout_s: float | None = None) -> Reply:
        """The reply, within `timeout_s`: by default `pool_timeout`, plus a query's `wait_s`."""
        timeout_s = self._timeout_s(request) if timeout_s is None else timeout_s
        if (reply := self.wait(self.send(request), timeout_s)) is not None:
            return reply
        reason = f"the pool did not answer within {timeout_s:.2g} s"
        self._replace_connection(reason)
        raise PoolError(str(self._note_fault(PoolError(reason))))

    def close(self) -> None:
        self._closed = True
        if self._connection:
            self._connection.close("the client is closed")

    def _timeout_s(self, request: Request) -> float:
        return self._settings.pool_timeout + max(0.0, getattr(request, "wait_s", 0.0))

    def _open(self, patience_s: float) -> PoolConnection:
        self._connection = PoolConnection(
            self._settings.socket, self._hello, time.monotonic() + patience_s
        )
        return self._connection

    def _replace_connection(self, reason: str) -> None:
        """The new connection starts out overdue, so requests fail fast until the pool answers."""
        if self._connection:
            self._connection.close(reason)
        with contextlib.suppress(KVPlugError):
            self._open(patience_s=0.0)

    def _usable_connection(self, ends_lease: bool) -> PoolConnection:
        if self._closed:
            raise PoolError("the client is closed")
        if connection := self._connection:
            connection.exchange()
        if connection is None or connection.error is not None:
            if connection and connection.error:
                self._note_fault(connection.error)
            connection = self._reconnect()
        if connection.stalled and not (ends_lease and connection.welcome):
            if connection.overdue_s >= self._stalls.delay_s and not connection.may_be_copying:
                self._stalls.take_delay_s()
                self._replace_connection("the pool does not answer")
            raise PoolError("the pool does not answer")
        if connection.welcome and not connection.stalled:
            self._stalls.reset()
            self._note_recovery()
        return connection

    def _reconnect(self) -> PoolConnection:
        now = time.monotonic()
        if now < self._retry_at:
            raise PoolError(str(self._fault))
        self._retry_at = now + _RETRY_S
        try:
            return self._open(self._settings.pool_timeout)
        except NoPool:
            if self._settings.autostart and now >= self._relaunch_at:
                self._relaunch_at = math.inf
                threading.Thread(target=self._relaunch, name="kvplug-launch", daemon=True).start()
            raise

    def _relaunch(self) -> None:
        try:
            launch(self._settings)
            self._retry_at = 0.0
            self._relaunches.reset()
        except ConfigError as error:
            logger.warning("kvplug: %s", error)
        finally:
            self._relaunch_at = time.monotonic() + self._relaunches.take_delay_s()

    def _note_fault(self, error: KVPlugError) -> PoolError:
        if self._fault is None and not self._closed:
            logger.warning("kvplug: %s; requests are recomputed until it is back", error)
        self._fault = PoolError(str(error))
        return self._fault

    def _note_recovery(self) -> None:
        if self._fault is not None:
            logger.info("kvplug: the pool is back")
            self._fault = None

    def _compare(self, welcome: Welcome) -> None:
        settings, differences = self._settings, []
        if settings.pool_size and abs(settings.pool_size - welcome.size_bytes) >= PAGE_BYTES:
            differences.append(f"a pool_size of {format_size(welcome.size_bytes)}")
        if settings.storage and storage_digest(settings.storage) != welcome.storage_digest:
            differences.append("other storage")
        for name, theirs in asdict(welcome.rules).items():
            if getattr(settings, name) not in (None, theirs):
                differences.append(f"no {name}" if theirs is None else f"a {name} of {theirs}")
        message = (
            f"the pool on {str(settings.socket)!r} already runs with {' and '.join(differences)}"
        )
        if differences and message not in _warned:
            _warned.add(message)
            logger.warning("kvplug: %s; `kvplug restart` can change its settings", message)
