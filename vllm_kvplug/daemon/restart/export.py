"""Describes a pool's index to its successor, while the index goes on changing."""

from collections.abc import Iterator
from typing import cast

from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.daemon.restart.messages import (
    Added,
    EntryName,
    HandlerState,
    IndexState,
    NewTree,
    OpenLease,
    Progress,
    Removed,
    Row,
    Usage,
)
from vllm_kvplug.shm.eviction import HitDensity
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool

_BATCH_ENTRIES = 2048
"""The pool answers no request while it describes a batch."""


class IndexExport:
    """Roots are not sent, since their children name them. No entry may move meanwhile."""

    def __init__(self, pool: Pool) -> None:
        self.changes = 0
        """How many entries the last round added or removed."""
        self._pool, self._policy = pool, cast(HitDensity, pool.policy)
        self._numbers: dict[Tree, int] = {}
        self._sent: set[Entry] = set()
        self._sent_incomplete: set[Entry] = set()
        self._evicted: list[Entry] = []
        pool.on_evicted.append(self._note_evicted)

    def close(self) -> None:
        self._pool.on_evicted.remove(self._note_evicted)

    def next_round(self) -> Iterator[NewTree | Removed | Added]:
        """The changes since the last round began. The pool may change between two messages.

        All that a round adds was in the index when it began, and so has slots of its own.
        """
        # Only a resident entry's eviction is announced.
        gone = {*self._evicted, *(e for e in self._sent_incomplete if not is_live(e))} & self._sent
        self._evicted = []
        self._sent -= gone
        self._sent_incomplete -= gone
        unsent = {tree: self._unsent(tree) for tree in self._pool.trees.values()}
        self.changes = len(gone) + sum(map(len, unsent.values()))

        yield Removed(list(map(self.name, gone)), self._pool.namespaces.clears.encode())
        for tree, entries in unsent.items():
            if tree not in self._numbers:
                self._numbers[tree] = len(self._numbers)
                yield NewTree(tree.scope)
            for start in range(0, len(entries), _BATCH_ENTRIES):
                batch = list(filter(is_live, entries[start : start + _BATCH_ENTRIES]))
                self._sent.update(batch)
                self._sent_incomplete.update(entry for entry in batch if entry.missing)
                yield Added(self._numbers[tree], list(map(self._row, batch)))

    # The rest is for the pause, after the last round.

    def name(self, entry: Entry) -> EntryName:
        return self._numbers[entry.tree], entry.key

    def lease(self, lease: Lease) -> OpenLease:
        """In place of a dropped entry it holds the deepest ancestor that is left."""
        ends = (_dropped_above(entry)[1] for entry in lease.held)
        held = [self.name(entry) for entry in ends if entry.parent is not None]
        writes = [(self.name(entry), bits) for entry, bits in lease.writes if not entry.dropped]
        return OpenLease(held, writes, lease.pinned_slots, lease.is_reservation)

    def handler(self, handler: RequestHandler) -> HandlerState:
        incomplete = handler.session.tree.incomplete.items()
        return HandlerState(
            handler.scope,
            handler.is_private,
            {lease_id: self.lease(lease) for lease_id, lease in handler.leases.items()},
            [entry.key for entry, writer in incomplete if writer == id(handler.session)],
            handler.changes.unreported() if handler.changes else None,
        )

    def state(self) -> IndexState:
        pool = self._pool
        held = (entry for lease in pool.quarantine.leases for entry in lease.held)
        dropped = {above for entry in held for above in _dropped_above(entry)[0]}
        pins = pool.retention.pinned_until.items()
        return IndexState(
            entries=pool.stats().entries,
            progress=[
                Progress(self.name(entry), entry.missing, entry.doomed, entry.stored_at)
                for entry in self._sent_incomplete
            ],
            quarantined=[*pool.quarantine, *(slot for entry in dropped for slot in entry.slots)],
            pinned_until=[(self.name(entry), until) for entry, until in pins if is_live(entry)],
            usage=[
                Usage(n.model, n.tenant, n.hits, n.hit_tokens, n.used_at) for n in pool.namespaces
            ],
            learned=self._policy.learned(),
            counters=pool.counters,
            directories={model: pool.directory.encode(model) for model in pool.directory.models},
        )

    def _note_evicted(self, entry: Entry) -> None:
        self._evicted.append(entry)

    def _unsent(self, tree: Tree) -> list[Entry]:
        """A dict keeps its order: new entries are at its end, and each is after its parent."""
        entries = []
        for entry in reversed(tree.entries.values()):
            if entry in self._sent:
                break
            if entry.parent is not None:
                entries.append(entry)
        return entries[::-1]

    def _row(self, entry: Entry) -> Row:
        return Row(
            entry.key,
            cast(Entry, entry.parent).key,
            entry.depth,
            entry.point,
            entry.slots,
            entry.size_bytes,
            entry.namespace.model,
            entry.namespace.tenant,
            entry.stored_at,
            entry.missing,
            entry.reused,
            self._policy.standing(entry),
        )


def is_live(entry: Entry) -> bool:
    """Whether a chunk or resume point is still in the index."""
    return entry.parent is not None and not entry.dropped


def _dropped_above(entry: Entry) -> tuple[list[Entry], Entry]:
    """The dropped entries from a held one upwards, and the first that is not."""
    dropped = []
    while entry.dropped:
        dropped.append(entry)
        entry = cast(Entry, entry.parent)
    return dropped, entry
