"""The pool's whole logic, with no socket and no byte touched. `kvplug replay` runs it as it is."""

import copy
from weakref import WeakSet

from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.eviction import HitDensity, Policy
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Reservation
from vllm_kvplug.shm.session import Session
from vllm_kvplug.shm.stats import ModelStats, PoolStats
from vllm_kvplug.shm.store import Store

__all__ = ["Pool", "Session"]


class Pool:
    """Used from one thread."""

    def __init__(self, size_bytes: int, policy: Policy | None = None) -> None:
        self.store = Store(size_bytes, HitDensity(size_bytes) if policy is None else policy)
        self._sessions: WeakSet[Session] = WeakSet()

    def connect(self, scope: Scope) -> Session:
        """Raises `PoolError` for a scope that is malformed or past a limit."""
        session = Session(self.store, scope)
        self._sessions.add(session)
        return session

    def find_record(self, key: Key, label: str) -> tuple[Entry, int] | None:
        """A resident entry of any scope that has this object, and the object's part."""
        for tree in self.store.trees.values():
            entry, part = tree.entries.get(key), tree.part_of.get(label)
            if entry is None or part is None or entry.missing or not entry.slots:
                continue
            if entry.slots[part]:
                return entry, part
        return None

    def stats(self) -> PoolStats:
        allocator = self.store.allocator
        leases = [lease for session in self._sessions for lease in session.leases.values()]
        models = [
            ModelStats(tree.scope.model, tree.scope.chunk_tokens, len(tree.entries) - tree.roots)
            for tree in self.store.trees.values()
        ]
        return PoolStats(
            size_bytes=allocator.size_bytes,
            used_bytes=allocator.size_bytes - allocator.free_bytes,
            entries=sum(model.entries for model in models),
            reserved_slots=sum(lease.slots for lease in leases if isinstance(lease, Reservation)),
            pinned_slots=sum(lease.slots for lease in leases if not isinstance(lease, Reservation)),
            counters=copy.deepcopy(self.store.counters),
            models=models,
        )
