"""Builds a successor's index from what its predecessor sends."""

from typing import cast

from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.daemon.restart.messages import (
    Added,
    EntryName,
    HandlerState,
    IndexState,
    NewTree,
    OpenLease,
    Removed,
)
from vllm_kvplug.shm.changes import ChangeLog, Unreported
from vllm_kvplug.shm.clears import ClearLog
from vllm_kvplug.shm.eviction import HitDensity
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.shm.slots import Extents


class IndexAdoption:
    """Nothing else may use the pool meanwhile. Slots that overlap raise `ValueError`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._policy = pool, cast(HitDensity, pool.policy)
        self._sessions: list[Session] = []
        self._added: list[Entry] = []
        self._watchers: list[tuple[RequestHandler, Unreported]] = []
        self._ints: dict[int, int] = {}

    def apply(self, message: NewTree | Removed | Added) -> None:
        match message:
            case NewTree(scope):
                self._sessions.append(Session(self._pool, scope))
            case Removed(entries, clears):
                for tree, key in entries:
                    if entry := self._sessions[tree].tree.entries.get(key):
                        self._pool.drop(entry)
                self._pool.learn_clears(ClearLog.decode(clears))
            case Added():
                self._add(message)

    def end_round(self) -> None:
        self._pool.allocator.claim(slot for entry in self._added for slot in entry.slots)
        self._pool.offer_leaves(self._added)
        self._added = []

    # The rest is for the pause, after the last round.

    def entry(self, name: EntryName) -> Entry:
        return self._sessions[name[0]].tree.entries[name[1]]

    def lease(self, described: OpenLease) -> Lease:
        pool = self._pool
        lease = Lease.pin(pool, map(self.entry, described.held), described.pinned_slots)
        pool.quarantine.leases.add(lease)  # Even if all that it held was dropped.
        lease.is_reservation = described.is_reservation
        for name, part_bits in described.writes:
            lease.claim(self.entry(name), part_bits)
        return lease

    def handler(self, state: HandlerState) -> RequestHandler:
        handler = RequestHandler(self._pool, state.scope)
        handler.is_private, tree = state.is_private, handler.session.tree
        handler.leases = {lease_id: self.lease(each) for lease_id, each in state.leases.items()}
        for key in state.last_written:
            tree.incomplete[tree.entries[key]] = id(handler.session)
        if state.unreported:
            self._watchers.append((handler, state.unreported))
        return handler

    def finish(self, state: IndexState, own_pages: list[Extents]) -> None:
        """Call once every lease is open."""
        pool = self._pool
        if (entries := pool.stats().entries) != state.entries:
            raise ValueError(f"the index has {entries:,} entries, and not {state.entries:,}")
        quarantined = state.quarantined + own_pages
        pool.allocator.claim(quarantined)
        pool.quarantine.add(quarantined)
        for progress in state.progress:
            entry = self.entry(progress.entry)
            entry.stored_at = progress.stored_at
            pool.commit(entry, entry.missing & ~progress.missing)
            has_writer = entry.writing or entry in entry.tree.incomplete
            if progress.doomed or (entry.missing and not has_writer):
                pool.doom(entry)
        for name, until in state.pinned_until:
            pool.retention.pin([self.entry(name)], until)
        for usage in state.usage:
            namespace = pool.namespaces.of(usage.model, usage.tenant)
            namespace.hits, namespace.hit_tokens = usage.hits, usage.hit_tokens
            namespace.used_at = usage.used_at
        self._policy.resume(state.learned)
        for model, encoded in state.directories.items():
            pool.directory.follow(model)
            pool.directory.merge(model, encoded)
        # Kinds and causes that are new in this release keep their zeros.
        state.counters.hits = pool.counters.hits | state.counters.hits
        causes = pool.counters.computed_tokens | state.counters.computed_tokens
        pool.counters, state.counters.computed_tokens = state.counters, causes
        # Only now, or their logs would repeat the commits above.
        for handler, unreported in self._watchers:
            handler.changes = ChangeLog(pool, handler.session.tree, starts_late=False)
            handler.changes.resume(unreported)
        for session in self._sessions:
            session.close()

    def _add(self, added: Added) -> None:
        pool, session, shared = self._pool, self._sessions[added.tree], self._ints.setdefault
        tree = session.tree
        for row in added.rows:
            under_root = row.depth == (row.point is None)
            parent = session.root(row.parent) if under_root else tree.entries[row.parent]
            namespace = pool.namespaces.of(row.model, row.tenant)
            # Equal ints share one object, as in the predecessor. That saves 64 bytes per entry.
            size_bytes = shared(row.size_bytes, row.size_bytes)
            entry = Entry(row.key, tree, parent, row.depth, row.point, row.slots, size_bytes)
            entry.namespace, entry.stored_at = namespace, shared(row.stored_at, row.stored_at)
            entry.missing, entry.reused = row.missing, row.reused
            pool.adopt(entry)
            self._policy.adopt(entry, row.standing)
            self._added.append(entry)
