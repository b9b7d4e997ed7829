"""The pool's typed interface: look up, pin and reserve the entries of one scope."""

import heapq
import time
from collections.abc import Sequence

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.owner import ANYONE, NO_TENANT, Owner, Tenant
from vllm_kvplug.prefix.queries import (
    CellsFound,
    ChunksFound,
    Fetch,
    Fetched,
    Find,
    Found,
    Match,
    Matched,
    ScopedAnswer,
    ScopedQuery,
    SearchCells,
    SearchChunks,
    SearchPoints,
)
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.reservation import Reservation
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.shm.stats import CHUNK_HIT

_RETAINED_POINTS = 4


class Session:
    """One user of the pool: an engine's connection, or a load from a tier.

    `chain` is a root key and then chunk keys, and `parts` are indices into the scope's parts.
    """

    def __init__(self, pool: Pool, scope: Scope) -> None:
        self.scope = scope
        self.tree = pool.open_tree(scope)
        self._pool = pool

    def answer(self, query: ScopedQuery, counts: bool = True) -> ScopedAnswer:
        """From memory alone."""
        match query:
            case Match():
                return self.match(query.chain, counts)
            case Find() | SearchPoints():
                return self.find(query.keys)
            case SearchChunks():
                return ChunksFound(self.resident_chunks(query.chain), [])
            case SearchCells():
                return CellsFound([], [])
            case Fetch():
                return self.residence(query.chain, query.point)

    def residence(self, chain: Sequence[Key], point: Point | None) -> Fetched:
        """How much of the chain is resident, and whether the point is."""
        entry = point and self.tree.resident_point(point.key)
        return Fetched(self.resident_chunks(chain), entry is not None, None)

    def resident_chunks(self, chain: Sequence[Key]) -> int:
        return max(len(self.tree.path(chain, resident=True)) - 1, 0)

    def match(self, chain: Sequence[Key], counts: bool = True) -> Matched:
        """It is a use of the chunks that it finds. `counts` is whether it starts a lookup."""
        path = self.tree.path(chain, resident=True)
        if path:
            self._pool.policy.touch(path)
            path[-1].mark_reused()
        chunks = max(len(path) - 1, 0)
        positions = [position for entry in path if entry.positions for position in entry.positions]
        self._pool.counters.lookups += counts
        self._pool.counters.lookups_matched += counts and bool(chunks or positions)
        return Matched(chunks, positions, self._pool.has_tiers, self._pool.directory.version)

    def find(self, keys: Sequence[Key]) -> Found:
        """Counts as a use of the first resume point that it finds."""
        resident, kinds = [], []
        for index, key in enumerate(keys):
            if (entry := self.tree.resident_point(key)) is not None and entry.point:
                resident.append(index)
                kinds.append(entry.point.kind)
        if resident:
            deepest = self.tree.entries[keys[resident[0]]]
            self._pool.policy.touch([deepest])
            deepest.mark_reused()
        return Found(resident, list(resident), kinds)

    def pin(
        self,
        chain: Sequence[Key],
        skip_chunks: int,
        point: Key | None,
        parts: Sequence[int],
        is_hit: bool = True,
    ) -> Lease | None:
        """Pin the chunks deeper than `skip_chunks`, and `point`. None unless all are resident."""
        counters = self._pool.counters
        path = self.tree.path(chain, resident=True)
        tip = path[-1] if len(path) == len(chain) else None
        if tip is not None and point is not None:
            entry = self.tree.resident_point(point)
            tip = entry if entry is not None and entry.parent is tip else None
        if tip is None:
            counters.lost_loads += is_hit
            return None
        chunks = [
            Slot(entry.depth, part, entry.slots[part])
            for entry in path[skip_chunks + 1 :]
            for part in parts
            if entry.slots[part]
        ]
        points = [Slot(0, part, tip.slots[part]) for part in parts if tip.point and tip.slots[part]]
        if is_hit:
            counters.hits[tip.point.kind if tip.point else CHUNK_HIT] += 1
            tokens = max(tip.position - skip_chunks * self.scope.chunk_tokens, 0)
            counters.hit_tokens += tokens
            tip.namespace.hits += 1
            tip.namespace.hit_tokens += tokens
            tip.namespace.used_at = self._pool.now()
            self._pool.policy.hit(tip)
            tip.mark_reused()
        counters.loaded_bytes += sum(e.length_bytes for s in chunks + points for e in s.extents)
        lease = Lease.pin(self._pool, [tip], len(chunks) + len(points))
        lease.chunks, lease.points = chunks, points
        return lease

    def reserve(
        self,
        chain: Sequence[Key],
        skip_chunks: int,
        points: Sequence[Point],
        parts: Sequence[int],
        owner: Owner = ANYONE,
    ) -> Lease:
        """Reserve slots for the chunks deeper than `skip_chunks`, and for `points`.

        The lease gets what nobody has committed or reserved, what has an unbroken chain back to
        the root, and what fits, shallowest first. That may be nothing.
        """
        namespace = self._pool.namespaces.of(self.scope.model, owner.tenant)
        if owner.arrived_at * 1e9 < namespace.cleared_at_ns:
            return Lease(self._pool)
        path = self.tree.path(chain, resident=False) or [self.root(chain[0])]
        doomed = (depth for depth, entry in enumerate(path[: skip_chunks + 1]) if entry.doomed)
        del path[next(doomed, len(path)) :]  # Nobody is going to complete a skipped chunk.
        reservation = Reservation(self._pool, id(self), parts, namespace)
        return reservation.take(path, chain[len(path) :], skip_chunks, points)

    def reserve_below(
        self,
        parent: Entry,
        keys: Sequence[Key],
        points: Sequence[Point],
        parts: Sequence[int],
        tenant: Tenant = NO_TENANT,
    ) -> Lease:
        """The same for the chunks that follow the held `parent`, at a cost that ignores depth."""
        if parent.dropped:
            return Lease(self._pool)
        namespace = self._pool.namespaces.of(self.scope.model, tenant)
        path = [parent, *self.tree.path(keys, resident=False, parent=parent)]
        reservation = Reservation(self._pool, id(self), parts, namespace)
        return reservation.take(path, keys[len(path) - 1 :], parent.depth, points)

    def retain(self, chain: Sequence[Key], points: Sequence[Key], seconds: float) -> None:
        """Pin what the pool has of `chain` and `points` for a time, within `pin_budget`.

        With no `points`, it takes the last few used of those under the deepest chunk that has any.
        """
        path = self.tree.path(chain, resident=False)
        tips = [entry for key in points if (entry := self.tree.entries.get(key))]
        if not points and (chunk := next((e for e in reversed(path) if e.positions), None)):
            under = (child for child in chunk.children() if child.point)
            tips = heapq.nlargest(_RETAINED_POINTS, under, key=lambda entry: entry.priority)
        usable = [entry for entry in (*path, *tips) if not entry.doomed]
        is_pinned = self._pool.retention.pin(usable[-1 - len(tips) :], time.time() + seconds)
        self._pool.counters.refused_pins += not is_pinned

    def root(self, key: Key) -> Entry:
        """The root with this key. A new one lasts only if the caller holds it."""
        root = self.tree.entries.get(key)
        if root is None:
            self.tree.link(root := Entry(key, self.tree, None, 0))
        if root.parent is not None:
            raise PoolError("the chain does not start at a root")
        return root

    def close(self) -> None:
        """Call once its leases have ended. What it left incomplete is evicted first."""
        for entry, writer in self.tree.incomplete.items():
            if writer == id(self) and not entry.writing:
                self._pool.doom(entry)
        self._pool.close_tree(self.tree)
