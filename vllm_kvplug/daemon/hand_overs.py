"""The leases that keep a prefill's entries in the pool until a decode engine has loaded them.

Unlike other leases they outlive their connection, because the reader is another engine. So they
have a time limit, and a budget.
"""

import asyncio
from dataclasses import dataclass

from vllm_kvplug.daemon import limits
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.protocol import HAND_OVER_LEASE_S, Done, EndHandOver, HandOverRequest
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.storage.manager import TierManager

_WRITTEN_POLL_S = 0.05


@dataclass(slots=True)
class _HandOverLease:
    expiry: asyncio.TimerHandle
    readers: int = 1
    """Requests with equal prompts share a lease."""
    pin: Lease | None = None
    """None until the entry is resident."""


class HandOverLeases:
    """Each is named by the key of its deepest entry. An entry stays cached when its lease ends."""

    def __init__(self, pool: Pool, tiers: TierManager | None, has_listener: bool) -> None:
        self._pool, self._tiers = pool, tiers
        # A decode host that reads from a store has no way to tell this pool that it is done.
        self._ends_once_written = bool(tiers and tiers.has_writers and not has_listener)
        self._loop = asyncio.get_running_loop()
        self._leases: dict[Key, _HandOverLease] = {}
        pool.on_resident.append(self._pin)

    def __len__(self) -> int:
        return len(self._leases)

    def handle(self, request: HandOverRequest) -> Done:
        if isinstance(request, EndHandOver):
            self.end(request.key)
            if self._tiers:
                self._tiers.end_hand_over(request.key)
        else:
            self.open(request.key)
        return Done()

    def describe(self) -> list[tuple[Key, int, float]]:
        """For a restart: each lease's key, its readers, and the seconds that it has left."""
        now = self._loop.time()
        return [(key, each.readers, each.expiry.when() - now) for key, each in self._leases.items()]

    def open(self, key: Key, seconds: float = HAND_OVER_LEASE_S) -> None:
        """Hold this entry from now, or from when its store ends."""
        if key not in self._leases and len(self._leases) >= limits.MAX_LEASES:
            self._pool.counters.hand_overs_over_budget += 1
            return
        expiry = self._loop.call_later(seconds, self._expire, key)
        if lease := self._leases.get(key):
            lease.expiry.cancel()
            lease.expiry, lease.readers = expiry, lease.readers + 1
            return
        self._leases[key] = _HandOverLease(expiry)
        for entry in self._pool.resident_entries(key):
            self._pin(entry)

    def end(self, key: Key) -> None:
        """One of its readers no longer needs it. Does nothing for an unknown key."""
        if lease := self._leases.get(key):
            lease.readers -= 1
            if not lease.readers:
                self._close(key)

    def _pin(self, entry: Entry) -> None:
        if (lease := self._leases.get(entry.key)) is None or lease.pin:
            return
        lease.pin = Lease.pin(self._pool, [entry], slots=1)
        if self._pool.held_bytes > self._pool.size_bytes * limits.MAX_HAND_OVER_SHARE:
            self._pool.counters.hand_overs_over_budget += 1
            self._close(entry.key)
        elif self._ends_once_written:
            self._loop.call_soon(self._close_once_written, entry, lease)

    def _close_once_written(self, entry: Entry, lease: _HandOverLease) -> None:
        if self._leases.get(entry.key) is not lease:
            return
        if self._tiers and self._tiers.is_unwritten(entry):
            self._loop.call_later(_WRITTEN_POLL_S, self._close_once_written, entry, lease)
        else:
            self._close(entry.key)

    def _expire(self, key: Key) -> None:
        self._pool.counters.hand_overs_expired += 1
        self._close(key)

    def _close(self, key: Key) -> None:
        lease = self._leases.pop(key)
        lease.expiry.cancel()
        if lease.pin:
            lease.pin.release()
