"""Decides which slots one store gets."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_kvplug.prefix.entries import Point
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.namespaces import Namespace
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import Slot

MAX_NEW_SHARE = 0.5
"""Once a prompt's own new chunks fill this share of the pool, it evicts nothing that was reused."""


class Reservation:
    """Builds one lease on `parts`, for the session whose id is `writer`.

    A chain that it starts goes into `namespace`.
    """

    def __init__(self, pool: Pool, writer: int, parts: Sequence[int], namespace: Namespace) -> None:
        self._namespace = namespace
        self._pool, self._writer, self._parts = pool, writer, parts
        self._part_bits = sum(1 << part for part in set(parts))
        self._share_bytes = pool.size_bytes * MAX_NEW_SHARE
        self._lease = Lease(pool)
        self._shared_depth: int | None = None

    def take(
        self, path: list[Entry], new_keys: Sequence[Key], skip_chunks: int, points: Sequence[Point]
    ) -> Lease:
        """`path` is the part of the chain that exists, and `new_keys` is the rest."""
        try:
            fits = self._take(path, new_keys, skip_chunks, points)
        except Exception:
            self._lease.release()
            raise
        self._pool.counters.stores_cut_short += not fits
        return self._lease

    def _take(
        self, path: list[Entry], new_keys: Sequence[Key], skip_chunks: int, points: Sequence[Point]
    ) -> bool:
        """False if something did not fit."""
        lease, tree, first_depth = self._lease, path[0].tree, path[0].depth
        # Hold all that exists first, or making room could evict it.
        lease.hold(path[-1])
        points_at = defaultdict(list)
        for index, point in sorted(enumerate(points), key=lambda item: item[1].position):
            at = point.position // tree.scope.chunk_tokens - first_depth
            known = _known_point(point, path[at]) if at < len(path) else None
            points_at[at].append((index, point, known and lease.hold(known)))

        skip_chunks = skip_chunks if any(tree.chunk_bytes) else first_depth
        keys, fits = iter(new_keys), True
        for at in range(len(path) + len(new_keys)):
            depth = first_depth + at
            if at == len(path):
                if depth <= skip_chunks or (key := next(keys)) in tree.entries:
                    break
                if (chunk := self._add(path[-1], key, None)) is None:
                    return False
                path.append(chunk)
            if depth > skip_chunks:
                lease.chunks += self._claim(path[at], depth)
            for index, point, entry in points_at.get(at, ()):
                if entry is None and point.key not in tree.entries:
                    entry = self._add(path[at], point.key, point)
                    fits &= entry is not None
                if entry is not None:
                    lease.points += self._claim(entry, index)
        return fits

    def _add(self, parent: Entry, key: Key, point: Point | None) -> Entry | None:
        namespace = parent.namespace if parent.depth else self._namespace
        entry = self._pool.add(parent, key, point, namespace, self._is_within_share(parent))
        if entry is not None and not self._lease.hold(entry).missing:
            self._pool.commit(entry, 0)  # It has no bytes on this host.
        return entry

    def _is_within_share(self, parent: Entry) -> bool:
        most_chunks = self._share_bytes / (parent.tree.chunk_slot_bytes or 1)
        if parent.depth < most_chunks:
            return True
        if self._shared_depth is None:
            shared = parent
            while shared.parent is not None and not shared.reused:
                shared = shared.parent
            self._shared_depth = shared.depth
        return parent.depth - self._shared_depth < most_chunks

    def _claim(self, entry: Entry, index: int) -> list[Slot]:
        """Reserve those of our parts that nobody has committed or reserved."""
        if entry.doomed:
            self._pool.revive(entry)
        if not entry.missing:
            return []
        entry.tree.incomplete[entry] = self._writer
        open_bits = entry.missing & ~entry.writing
        if open_bits & self._part_bits:
            self._lease.claim(entry, open_bits & self._part_bits)
        return [Slot(index, p, entry.slots[p]) for p in self._parts if open_bits >> p & 1]


def _known_point(point: Point, parent: Entry) -> Entry | None:
    entry = parent.tree.entries.get(point.key)
    if entry is None or entry.point is None or entry.parent is not parent:
        return None
    same = entry.position == point.position and entry.point.part_bytes == point.part_bytes
    return entry if same else None
