"""How long entries stay: at most the `ttl`, and at least as long as a request has pinned them."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.shm.index import Entry

if TYPE_CHECKING:
    from vllm_kvplug.shm.pool import Pool

DEFAULT_PIN_BUDGET = 0.1
_EMPTY_ENTRY_BYTES = 1 << 16
"""What an entry with no bytes costs the budget, since a pool has room for only so many."""


class Rules(Struct, frozen=True):
    """The settings of the same names. Quotas and the budget are shares of the pool."""

    model_quota: float | None = None
    tenant_quota: float | None = None
    ttl: int | None = None
    pin_budget: float = DEFAULT_PIN_BUDGET

    @classmethod
    def of(cls, settings: Settings) -> Self:
        given = {name: getattr(settings, name) for name in cls.__struct_fields__}
        return cls(**{name: value for name, value in given.items() if value is not None})


class Retention:
    """A timed pin outlives its connection. It yields to the `ttl` and to a clear."""

    def __init__(self, pool: Pool) -> None:
        self.pinned_until: dict[Entry, float] = {}
        """In Unix time. An entry's ancestors, except the root, are pinned at least as long."""
        self.pinned_bytes = 0
        self._pool, self._ttl_s = pool, pool.rules.ttl
        self._by_second: dict[int, set[Entry]] = {}
        """Under a `ttl`, the resident entries by `stored_at`."""
        self._seconds: list[int] = []
        """Its keys, as a heap."""
        self._due_at = math.inf
        if self._ttl_s:
            pool.on_resident.append(self._track)
            pool.on_adopted.append(self._track)
            pool.on_evicted.append(lambda entry: self._by_second[entry.stored_at].discard(entry))

    @property
    def expired_up_to(self) -> int:
        """The latest `stored_at` whose time is up."""
        return int(time.time()) - self._ttl_s if self._ttl_s else -1

    def pin(self, tips: Sequence[Entry], until: float) -> bool:
        """Pin these entries with their ancestors, or nothing if that would exceed the budget."""
        entries = dict.fromkeys(entry for tip in tips for entry in self._pinned_less(tip, until))
        new = [entry for entry in entries if entry not in self.pinned_until]
        size_bytes = self.pinned_bytes + sum(map(_cost_bytes, new))
        if size_bytes > self._pool.size_bytes * self._pool.rules.pin_budget:
            return False
        for entry in new:
            self._pool.hold(entry)
        self.pinned_until |= dict.fromkeys(entries, until)
        self.pinned_bytes, self._due_at = size_bytes, min(self._due_at, until)
        return True

    def expire(self) -> None:
        """End what is due. Call it before each request, whether an engine's or a peer's."""
        if (now := time.time()) < self._due_at:
            return
        while self._seconds and self._seconds[0] <= self.expired_up_to:
            second = heapq.heappop(self._seconds)
            for entry in list(self._by_second[second]):
                self._pool.counters.expired_entries += len(self._pool.drop(entry))
            del self._by_second[second]
        self.unpin_ended()
        self._due_at = math.floor(now) + 1 if self._by_second or self.pinned_until else math.inf

    def unpin_ended(self) -> None:
        now = time.time()
        for entry in [e for e, until in self.pinned_until.items() if until <= now or e.dropped]:
            del self.pinned_until[entry]
            self.pinned_bytes -= _cost_bytes(entry)
            self._pool.release(entry)

    def _pinned_less(self, entry: Entry, until: float) -> Iterator[Entry]:
        while entry.parent is not None and self.pinned_until.get(entry, 0) < until:
            yield entry
            entry = entry.parent

    def _track(self, entry: Entry) -> None:
        if entry.stored_at not in self._by_second:
            self._by_second[entry.stored_at] = set()
            heapq.heappush(self._seconds, entry.stored_at)
        self._by_second[entry.stored_at].add(entry)
        self._due_at = min(self._due_at, entry.stored_at + (self._ttl_s or math.inf))


def _cost_bytes(entry: Entry) -> int:
    return entry.size_bytes or _EMPTY_ENTRY_BYTES
