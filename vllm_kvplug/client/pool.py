"""An engine's way to the pool. It starts the pool, never waits long for it, and finds it again."""

import contextlib
import logging
import threading
import time

from vllm_kvplug.client.connection import Channel, NoPool, Pending
from vllm_kvplug.client.launch import launch, storage_digest
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError, KVPlugError, PoolError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.queries import Message
from vllm_kvplug.rpc.frames import VersionError
from vllm_kvplug.rpc.protocol import Commit, Hello, Release, Reply, Welcome
from vllm_kvplug.shm.checks import check_scope
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.sizes import format_size

__all__ = ["Pending", "PoolClient"]

logger = logging.getLogger(__name__)

_RETRY_S = 0.25
_MAX_RELAUNCH_S = 60.0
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
        self._channel: Channel | None = None
        self._fault: PoolError | None = None
        self._closed = False
        self._retry_at = self._relaunch_at = 0.0
        self._relaunch_s = 1.0
        self._stall_s = _STALL_S

    @property
    def memory(self) -> PoolMemory:
        """What the last reply's extents refer to. `PoolError` if that connection is lost."""
        memory = self._channel.memory if self._channel else None
        if memory is None:
            raise PoolError("the pool's memory is not mapped")
        return memory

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
                channel = self._open(self._settings.pool_timeout)
            except NoPool:
                if not self._settings.autostart:
                    raise
                launch(self._settings)
                channel = self._open(self._settings.pool_timeout)
            welcome = channel.greeting.result(max(self._settings.pool_timeout, _GREETING_S))
        except PoolError as error:
            if self._channel and isinstance(self._channel.error, VersionError):
                raise ConfigError(f"{str(self._settings.socket)!r}: {error}") from None
            self._note_fault(error)
            return
        if isinstance(welcome, Welcome):
            self._compare(welcome)
        else:
            self._note_fault(PoolError("the pool does not answer"))

    def send(self, request: Message) -> Pending:
        """Never blocks and never raises: a fault is in the result."""
        wait_s: float = max(0.0, getattr(request, "wait_s", 0.0))
        try:
            channel = self._usable_channel(ends_lease=isinstance(request, Commit | Release))
        except KVPlugError as error:
            return Pending(None, 0.0, self._note_fault(error))
        return channel.send(request, time.monotonic() + self._settings.pool_timeout + wait_s)

    def call(self, request: Message, timeout_s: float | None = None) -> Reply:
        """The reply, within `timeout_s`: by default `pool_timeout`, plus a query's `wait_s`."""
        pending = self.send(request)
        if timeout_s is None:
            timeout_s = max(pending.due_at - time.monotonic(), 0.0)
        if (reply := pending.result(timeout_s)) is not None:
            return reply
        reason = f"the pool did not answer within {timeout_s:.2g} s"
        self._replace_channel(reason)
        raise PoolError(str(self._note_fault(PoolError(reason))))

    def close(self) -> None:
        self._closed = True
        if self._channel:
            self._channel.close("the client is closed")

    def _open(self, patience_s: float) -> Channel:
        self._channel = Channel(self._settings.socket, self._hello, time.monotonic() + patience_s)
        return self._channel

    def _replace_channel(self, reason: str) -> None:
        """The new connection is stalled from the start, so all fails fast until its welcome."""
        if self._channel:
            self._channel.close(reason)
        with contextlib.suppress(KVPlugError):
            self._open(patience_s=0.0)

    def _usable_channel(self, ends_lease: bool) -> Channel:
        if self._closed:
            raise PoolError("the client is closed")
        if channel := self._channel:
            channel.exchange()
        if channel is None or channel.error is not None:
            if channel and channel.error:
                self._note_fault(channel.error)
            channel = self._reconnect()
        if channel.stalled and not (ends_lease and channel.welcome):
            if channel.overdue_s >= self._stall_s and not channel.may_be_copying:
                self._stall_s *= 2  # Or the connections would fill a frozen pool's backlog.
                self._replace_channel("the pool does not answer")
            raise PoolError("the pool does not answer")
        if channel.welcome and not channel.stalled:
            self._stall_s = _STALL_S
            self._note_recovery()
        return channel

    def _reconnect(self) -> Channel:
        now = time.monotonic()
        if now < self._retry_at:
            raise PoolError(str(self._fault))
        self._retry_at = now + _RETRY_S
        try:
            return self._open(self._settings.pool_timeout)
        except NoPool:
            if self._settings.autostart and now >= self._relaunch_at:
                self._relaunch_at = float("inf")
                threading.Thread(target=self._relaunch, name="kvplug-launch", daemon=True).start()
            raise

    def _relaunch(self) -> None:
        try:
            launch(self._settings)
            self._retry_at, self._relaunch_s = 0.0, 1.0
        except ConfigError as error:
            logger.warning("kvplug: %s", error)
            self._relaunch_s = min(2 * self._relaunch_s, _MAX_RELAUNCH_S)
        finally:
            self._relaunch_at = time.monotonic() + self._relaunch_s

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
        if settings.storage and storage_digest(settings) != welcome.storage_digest:
            differences.append("other storage")
        message = (
            f"the pool on {str(settings.socket)!r} already runs with {' and '.join(differences)}"
        )
        if differences and message not in _warned:
            _warned.add(message)
            logger.warning("kvplug: %s; to apply this engine's settings, `kvplug stop` it", message)
