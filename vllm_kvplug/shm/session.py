"""The pool's typed interface: look up, pin and reserve the entries of one scope."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Answer, Fetch, Fetched, Find, Found, Match, Matched, Query
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.shm.stats import CHUNK_HIT


class Session:
    """One user of the pool: an engine's connection, or a load from a tier.

    `chain` is a root key and then chunk keys, and `parts` are indices into the scope's parts.
    """

    def __init__(self, pool: Pool, scope: Scope) -> None:
        self.scope = scope
        self.tree = pool.open_tree(scope)
        self._pool = pool

    def answer(self, query: Query) -> Answer:
        """From memory alone."""
        match query:
            case Match():
                return self.match(query.chain)
            case Find():
                return self.find(query.keys)
            case Fetch():
                return self.residence(query.chain, query.point)

    def residence(self, chain: Sequence[Key], point: Point | None) -> Fetched:
        """How much of the chain is resident, and whether the point is."""
        entry = point and self.tree.resident_point(point.key)
        return Fetched(self.resident_chunks(chain), entry is not None, None)

    def resident_chunks(self, chain: Sequence[Key]) -> int:
        return max(len(self.tree.path(chain, resident=True)) - 1, 0)

    def match(self, chain: Sequence[Key]) -> Matched:
        """Counts as a lookup, and as a use of the chunks that it finds."""
        path = self.tree.path(chain, resident=True)
        if path:
            self._pool.policy.touch(path)
        chunks = max(len(path) - 1, 0)
        positions = [position for entry in path if entry.positions for position in entry.positions]
        self._pool.counters.lookups += 1
        self._pool.counters.lookups_matched += bool(chunks or positions)
        return Matched(chunks, chunks, positions)

    def find(self, keys: Sequence[Key]) -> Found:
        """Counts as a use of the first resume point that it finds."""
        resident, kinds = [], []
        for index, key in enumerate(keys):
            if (entry := self.tree.resident_point(key)) is not None and entry.point:
                resident.append(index)
                kinds.append(entry.point.kind)
        if resident:
            self._pool.policy.touch([self.tree.entries[keys[resident[0]]]])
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
            counters.hit_tokens += max(tip.position - skip_chunks * self.scope.chunk_tokens, 0)
            self._pool.policy.hit(tip)
        counters.loaded_bytes += sum(e.length_bytes for s in chunks + points for e in s.extents)
        lease = Lease.pin(self._pool, [tip], len(chunks) + len(points))
        lease.chunks, lease.points = chunks, points
        return lease

    def reserve(
        self, chain: Sequence[Key], skip_chunks: int, points: Sequence[Point], parts: Sequence[int]
    ) -> Lease:
        """Reserve slots for the chunks deeper than `skip_chunks`, and for `points`.

        The lease gets what nobody has committed or reserved, what has an unbroken chain back to
        the root, and what fits, shallowest first. That may be nothing.
        """
        lease = Lease(self._pool)
        try:
            fits = self._reserve(lease, chain, skip_chunks, points, parts)
        except Exception:
            lease.release()
            raise
        self._pool.counters.stores_cut_short += not fits
        return lease

    def close(self) -> None:
        """Call once its leases have ended. What it left incomplete is evicted first."""
        for entry, writer in self.tree.incomplete.items():
            if writer == id(self) and not entry.writing:
                self._pool.doom(entry)
        self._pool.close_tree(self.tree)

    def _reserve(
        self,
        lease: Lease,
        chain: Sequence[Key],
        skip_chunks: int,
        points: Sequence[Point],
        parts: Sequence[int],
    ) -> bool:
        """False if something did not fit."""
        tree, path = self.tree, self._writable_path(chain, skip_chunks)
        # Hold all that exists first, or making room could evict it.
        lease.hold(path[-1])
        points_at = defaultdict(list)
        for index, point in sorted(enumerate(points), key=lambda item: item[1].position):
            depth = point.position // self.scope.chunk_tokens
            known = self._known_point(point, path[depth]) if depth < len(path) else None
            points_at[depth].append((index, point, known and lease.hold(known)))

        skip_chunks = skip_chunks if any(tree.chunk_bytes) else 0
        fits = True
        for depth in range(len(chain)):
            if depth == len(path):
                if depth <= skip_chunks or chain[depth] in tree.entries:
                    break
                if (chunk := self._add(lease, path[-1], chain[depth], None)) is None:
                    return False
                path.append(chunk)
            if depth > skip_chunks:
                lease.chunks += self._claim(lease, path[depth], depth, parts)
            for index, point, entry in points_at.get(depth, ()):
                if entry is None and point.key not in tree.entries:
                    entry = self._add(lease, path[depth], point.key, point)
                    fits &= entry is not None
                if entry is not None:
                    lease.points += self._claim(lease, entry, index, parts)
        return fits

    def _writable_path(self, chain: Sequence[Key], skip_chunks: int) -> list[Entry]:
        """The chain's entries, up to a skipped one that nobody is going to complete."""
        path = self.tree.path(chain, resident=False)
        if not path:
            if chain[0] in self.tree.entries:
                raise PoolError("the chain does not start at a root")
            path = [Entry(chain[0], self.tree, None, 0)]
            self.tree.link(path[0])
        for depth, entry in enumerate(path[: skip_chunks + 1]):
            if entry.doomed:
                return path[:depth]
        return path

    def _known_point(self, point: Point, parent: Entry) -> Entry | None:
        entry = self.tree.entries.get(point.key)
        if entry is None or entry.point is None or entry.parent is not parent:
            return None
        same = entry.position == point.position and entry.point.part_bytes == point.part_bytes
        return entry if same else None

    def _add(self, lease: Lease, parent: Entry, key: Key, point: Point | None) -> Entry | None:
        entry = self._pool.add(self.tree, parent, key, point)
        if entry is not None and not lease.hold(entry).missing:
            self._pool.commit(entry, 0)  # It has no bytes on this host.
        return entry

    def _claim(self, lease: Lease, entry: Entry, index: int, parts: Sequence[int]) -> list[Slot]:
        """Reserve those of `parts` that nobody has committed or reserved."""
        if entry.doomed:
            self._pool.revive(entry)
        if not entry.missing:
            return []
        self.tree.incomplete[entry] = id(self)
        open_parts = entry.missing & ~entry.writing
        slots = [Slot(index, part, entry.slots[part]) for part in parts if open_parts >> part & 1]
        if slots:
            lease.claim(entry, sum(1 << slot.part for slot in slots))
        return slots
