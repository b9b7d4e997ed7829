"""The index: for each scope, a tree of chunks with resume points hanging off them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.namespaces import Namespace
from vllm_kvplug.shm.reuse import Cohort
from vllm_kvplug.shm.slots import Extents, slot_bytes

_NO_NAMESPACE = Namespace("", b"", b"", 0)


class Entry(Struct, eq=False, gc=False):
    """A root, a chunk or a resume point.

    Entries are hidden from Python's cyclic collector, which would stall a pool that has a million
    of them. So `Tree` must break their reference cycles by hand.
    """

    key: Key
    tree: Tree
    parent: Entry | None
    depth: int
    """A chunk's place in its chain. A resume point has its parent's."""
    point: Point | None = None
    slots: tuple[Extents, ...] = ()
    """By part. Empty for a part that is not local or has no bytes here."""
    size_bytes: int = 0
    """The pool memory that the slots occupy."""
    namespace: Namespace = field(default_factory=lambda: _NO_NAMESPACE)
    """A root is in none, since on SGLang all tenants share one."""
    stored_at: int = 0
    """When an engine stored it, on any host, in Unix time. 0 if its records did not say."""
    missing: int = 0
    """A bit for each part that is not committed yet. With none, the entry is resident."""
    writing: int = 0
    """A bit for each part that is reserved."""
    holds: int = 0
    """The number of leases on it, plus the number of its children that are held."""
    doomed: bool = False
    """Whether it can never hit, since its writer left it or an ancestor incomplete."""
    dropped: bool = False
    """Whether it was cleared or has expired. No key finds it, and its last lease frees it."""
    reused: bool = False
    """Whether a lookup has found it since it was stored."""
    positions: dict[int, int] | None = None
    """How many resident resume points hang off it, by position."""
    first_child: Entry | None = None
    next_sibling: Entry | None = None
    previous_sibling: Entry | None = None

    # Only the eviction policy uses these.
    priority: float = 0
    queued: bool = False
    cohort: Cohort | None = None

    @property
    def evictable(self) -> bool:
        """False for a root, and for an entry that is gone."""
        return self.parent is not None and self.first_child is None and not self.holds

    @property
    def position(self) -> int:
        return self.point.position if self.point else self.depth * self.tree.scope.chunk_tokens

    def mark_reused(self) -> None:
        entry: Entry | None = self
        while entry is not None and not entry.reused:
            entry.reused, entry = True, entry.parent

    def children(self) -> Iterator[Entry]:
        child = self.first_child
        while child is not None:
            yield child
            child = child.next_sibling

    def __repr__(self) -> str:
        return f"Entry({self.key.hex()[:8]}, position={self.position})"


class Tree:
    """The entries of one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.entries: dict[Key, Entry] = {}
        self.incomplete: dict[Entry, int] = {}
        """The entries that still lack a part, each with the id of its last writer's session."""
        self.roots = 0
        self.sessions = 0
        self.part_of = {part.label: index for index, part in enumerate(scope.parts)}
        self.chunk_bytes = self.local_bytes([part.chunk_bytes for part in scope.parts])
        self.chunk_part_bits = filled_bits(self.chunk_bytes)
        self.chunk_slot_bytes = sum(map(slot_bytes, self.chunk_bytes))
        """Computed once, so that all chunks share one int object and save 32 bytes each."""

    def local_bytes(self, part_bytes: Sequence[int]) -> tuple[int, ...]:
        """`part_bytes`, with 0 for the parts of other hosts."""
        parts = self.scope.parts
        return tuple(size * part.local for size, part in zip(part_bytes, parts, strict=True))

    def path(
        self, chain: Sequence[Key], *, resident: bool, parent: Entry | None = None
    ) -> list[Entry]:
        """The entries of `chain` up to the first gap. It starts at a root, or below `parent`."""
        path, find = [], self.entries.get
        for key in chain:
            entry = find(key)
            if entry is None or entry.parent is not parent or entry.point is not None:
                break
            if resident and entry.missing:
                break
            path.append(entry)
            parent = entry
        return path

    def resident_point(self, key: Key) -> Entry | None:
        entry = self.entries.get(key)
        return entry if entry is not None and entry.point and not entry.missing else None

    def first_entries(self) -> Iterator[Entry]:
        """The children of every root. All below one is in its namespace."""
        roots = (entry for entry in self.entries.values() if entry.parent is None)
        return (child for root in roots for child in root.children() if not child.dropped)

    def link(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self.roots += entry.parent is None
        if (parent := entry.parent) is not None:
            entry.next_sibling = parent.first_child
            if parent.first_child is not None:
                parent.first_child.previous_sibling = entry
            parent.first_child = entry

    def unlink(self, leaf: Entry) -> None:
        if not leaf.dropped:
            del self.entries[leaf.key]
        self.roots -= leaf.parent is None
        if leaf.previous_sibling is not None:
            leaf.previous_sibling.next_sibling = leaf.next_sibling
        elif leaf.parent is not None:
            leaf.parent.first_child = leaf.next_sibling
        if leaf.next_sibling is not None:
            leaf.next_sibling.previous_sibling = leaf.previous_sibling
        leaf.parent = leaf.next_sibling = leaf.previous_sibling = None

    def clear(self) -> None:
        for entry in self.entries.values():
            entry.parent = entry.first_child = entry.next_sibling = entry.previous_sibling = None
        self.entries.clear()
        self.incomplete.clear()


def filled_bits(part_bytes: Sequence[int]) -> int:
    """A bit for each part that has bytes."""
    return sum(1 << part for part, size_bytes in enumerate(part_bytes) if size_bytes)
