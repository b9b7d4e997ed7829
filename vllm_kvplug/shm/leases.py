"""What a lease keeps: the entries of a pin, or the slots of a reservation."""

from collections import defaultdict
from collections.abc import Container

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Point
from vllm_kvplug.rpc.protocol import Reserve
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.shm.store import Store


class Lease:
    """Holds entries, and so their ancestors, until it ends."""

    def __init__(self, store: Store) -> None:
        self.chunks: list[Slot] = []
        self.points: list[Slot] = []
        self._store = store
        self._held: list[Entry] = []

    @property
    def slots(self) -> int:
        return len(self.chunks) + len(self.points)

    @property
    def payload_bytes(self) -> int:
        slots = self.chunks + self.points
        return sum(extent.length_bytes for slot in slots for extent in slot.extents)

    def hold(self, entry: Entry) -> None:
        self._store.hold(entry)
        self._held.append(entry)

    def release(self) -> None:
        while self._held:
            self._store.release(self._held.pop())


class Reservation(Lease):
    def __init__(self, store: Store, tree: Tree, writer: int) -> None:
        super().__init__(store)
        self._tree = tree
        self._writer = writer
        self.writes: list[tuple[Entry, int]] = []  # Each with its reserved parts, as bits.

    def reserve(self, request: Reserve) -> bool:
        """Take what can be had, shallowest first. False if something did not fit."""
        tree, chain = self._tree, request.chain
        path = self._sound_path(request)
        # Hold all that exists before making room for anything.
        self.hold(path[-1])
        points_at = defaultdict(list)
        for index, point in sorted(enumerate(request.points), key=lambda item: item[1].position):
            depth = point.position // tree.scope.chunk_tokens
            known = self._known(point, path[depth]) if depth < len(path) else None
            if known is not None:
                self.hold(known)
            points_at[depth].append((index, point, known))

        skip_chunks = request.skip_chunks if any(tree.chunk_bytes) else 0
        fits = True
        for depth in range(len(chain)):
            if depth == len(path):
                if depth <= skip_chunks or chain[depth] in tree.entries:
                    break
                if (chunk := self._store.add(tree, path[-1], chain[depth], None)) is None:
                    return False
                self._held.append(chunk)
                path.append(chunk)
            if depth > skip_chunks:
                self.chunks += self._claim(path[depth], depth, request.parts)
            for index, point, entry in points_at.get(depth, ()):
                if entry is None and point.key not in tree.entries:
                    if (entry := self._store.add(tree, path[depth], point.key, point)) is None:
                        fits = False
                    else:
                        self._held.append(entry)
                if entry is not None:
                    self.points += self._claim(entry, index, request.parts)
        return fits

    def commit(self, failed: Container[Entry] = ()) -> None:
        """Make the slots readable, but give up those of the `failed` entries."""
        writes = [write for write in self.writes if write[0] not in failed]
        self.writes = [write for write in self.writes if write[0] in failed]
        for entry, parts in writes:
            entry.writing &= ~parts
            entry.missing &= ~parts
            slots = (slot for part, slot in enumerate(entry.slots) if parts >> part & 1)
            self._store.counters.stored_bytes += sum(e.length_bytes for s in slots for e in s)
            if not entry.missing:
                del self._tree.incomplete[entry]
                self._store.complete(entry)
        self.release()

    def release(self) -> None:
        while self.writes:
            entry, parts = self.writes.pop()
            entry.writing &= ~parts
            self._store.doom(entry)
        super().release()

    def _sound_path(self, request: Reserve) -> list[Entry]:
        """The chain's entries, up to a skipped one that nobody is going to complete."""
        path = self._tree.path(request.chain, resident=False)
        if not path:
            if request.chain[0] in self._tree.entries:
                raise PoolError("the chain does not start at a root")
            path = [Entry(request.chain[0], self._tree, None, 0)]
            self._tree.link(path[0])
        for depth, entry in enumerate(path[: request.skip_chunks + 1]):
            if entry.doomed:
                return path[:depth]
        return path

    def _known(self, point: Point, parent: Entry) -> Entry | None:
        entry = self._tree.entries.get(point.key)
        if entry is None or entry.point is None or entry.parent is not parent:
            return None
        same = entry.position == point.position and entry.point.part_bytes == point.part_bytes
        return entry if same else None

    def _claim(self, entry: Entry, index: int, parts: list[int]) -> list[Slot]:
        """Reserve those of `parts` that nobody has committed or reserved."""
        if entry.doomed:
            self._store.revive(entry)
        if not entry.missing:
            return []
        self._tree.incomplete[entry] = self._writer
        open_parts = entry.missing & ~entry.writing
        slots = [Slot(index, part, entry.slots[part]) for part in parts if open_parts >> part & 1]
        if slots:
            claimed = sum(1 << slot.part for slot in slots)
            entry.writing |= claimed
            self.writes.append((entry, claimed))
        return slots
