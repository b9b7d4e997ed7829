"""The life of an entry: created with all its slots, held, completed, and evicted whole.

The pool deals in offsets and never touches the memory, so `kvplug replay` runs it unchanged.
Its users go through a `Session`, and hold entries with a `Lease`.
"""

import copy
import logging
from collections.abc import Callable

from vllm_kvplug.prefix.entries import MAX_KEYS, Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.allocator import MAX_EXTENTS, Allocator
from vllm_kvplug.shm.eviction import HitDensity, Policy
from vllm_kvplug.shm.index import Entry, Tree
from vllm_kvplug.shm.slots import Extents, slot_bytes
from vllm_kvplug.shm.stats import Counters, ModelStats, PoolStats

logger = logging.getLogger(__name__)

_POOL_BYTES_PER_EMPTY_ENTRY = 1 << 16
"""An entry with no bytes still costs index memory. This keeps that under 1% of the pool's size."""


class Pool:
    """Used from one thread."""

    def __init__(self, size_bytes: int, policy: Policy | None = None) -> None:
        self._allocator = Allocator(size_bytes)
        self.policy = policy or HitDensity(size_bytes)
        self.counters = Counters()
        self.trees: dict[Scope, Tree] = {}
        self.has_tiers = False
        self.reserved_slots = self.pinned_slots = 0
        """Over all open leases: those of engines, peers and tiers."""
        self.on_resident: list[Callable[[Entry], None]] = []
        """Called with each entry that becomes resident. A listener may pin it."""
        self.on_evicted: list[Callable[[Entry], None]] = []
        """Called with each resident entry that is about to go. A listener must change nothing."""
        self._held_bytes = 0
        self._doomed_leaves: dict[Entry, None] = {}
        self._spare_empty_entries = max(2 * MAX_KEYS, size_bytes // _POOL_BYTES_PER_EMPTY_ENTRY)

    def __del__(self) -> None:
        for tree in self.trees.values():
            tree.clear()

    @property
    def size_bytes(self) -> int:
        return self._allocator.size_bytes

    def shrink_to(self, size_bytes: int) -> None:
        """Stop using the free memory from this offset on."""
        self._allocator.retire(size_bytes)

    def resident_entries(self, key: Key) -> list[Entry]:
        """The resident entries with this key, in any scope."""
        entries = (tree.entries.get(key) for tree in self.trees.values())
        return [entry for entry in entries if entry is not None and not entry.missing]

    def stats(self) -> PoolStats:
        models = [
            ModelStats(tree.scope.model, tree.scope.chunk_tokens, len(tree.entries) - tree.roots)
            for tree in self.trees.values()
        ]
        return PoolStats(
            size_bytes=self.size_bytes,
            used_bytes=self.size_bytes - self._allocator.free_bytes,
            entries=sum(model.entries for model in models),
            reserved_slots=self.reserved_slots,
            pinned_slots=self.pinned_slots,
            counters=copy.deepcopy(self.counters),
            models=models,
        )

    # The rest is for sessions and leases.

    def open_tree(self, scope: Scope) -> Tree:
        identity = _identity(scope)
        if identity not in self.trees:
            self.trees[identity] = Tree(scope)
        self.trees[identity].sessions += 1
        return self.trees[identity]

    def close_tree(self, tree: Tree) -> None:
        tree.sessions -= 1
        self._drop_if_unused(tree)

    def add(
        self, parent: Entry, key: Key, point: Point | None, may_evict_reused: bool
    ) -> Entry | None:
        """A new child of the held `parent`, for the caller to hold. None if there is no room.

        Every part gets its slot now, so that all ranks agree on the prefix that fits.
        """
        tree = parent.tree
        part_bytes = tree.local_bytes(point.part_bytes) if point else tree.chunk_bytes
        size_bytes = sum(map(slot_bytes, part_bytes)) if point else tree.chunk_slot_bytes
        slots = self._allocate(part_bytes, size_bytes, may_evict_reused)
        if slots is None:
            return None
        missing = sum(1 << part for part, size in enumerate(part_bytes) if size)
        entry = Entry(key, tree, parent, parent.depth + (not point), point, slots, size_bytes)
        entry.missing = missing
        tree.link(entry)
        self.policy.add(entry)
        return entry

    def commit(self, entry: Entry, part_bits: int) -> None:
        """These parts of a held entry have been written. With the last, it becomes resident."""
        entry.missing &= ~part_bits
        slots = (slot for part, slot in enumerate(entry.slots) if part_bits >> part & 1)
        self.counters.stored_bytes += sum(extent.length_bytes for slot in slots for extent in slot)
        if entry.missing:
            return
        entry.tree.incomplete.pop(entry, None)
        self.counters.stored_entries += 1
        if entry.point and entry.parent is not None:
            positions = entry.parent.positions = entry.parent.positions or {}
            positions[entry.position] = positions.get(entry.position, 0) + 1
        _notify(self.on_resident, entry)

    def hold(self, entry: Entry) -> None:
        """Keep an entry, and so its ancestors, until `release`."""
        node: Entry | None = entry
        while node is not None:
            node.holds += 1
            if node.holds > 1:
                break
            self._held_bytes += node.size_bytes
            node = node.parent

    def release(self, entry: Entry) -> None:
        node: Entry | None = entry
        while node is not None:
            node.holds -= 1
            if node.holds:
                break
            self._held_bytes -= node.size_bytes
            node = node.parent
        self._settle(entry)

    def doom(self, entry: Entry) -> None:
        """Put an incomplete entry, and all that hangs off it, first in line for eviction."""
        stack = [entry]
        while stack:
            entry = stack.pop()
            if not entry.doomed:
                entry.doomed = True
                stack.extend(entry.children())
                if entry.evictable:
                    self._doomed_leaves[entry] = None

    def revive(self, entry: Entry) -> None:
        """Undo `doom` for an entry that has a writer again, and for what is whole below it."""
        stack = [entry]
        while stack:
            entry = stack.pop()
            entry.doomed = False
            self._doomed_leaves.pop(entry, None)
            if entry.evictable:
                self.policy.offer(entry)
            stack.extend(child for child in entry.children() if child.missing == child.writing)

    def _allocate(
        self, part_bytes: tuple[int, ...], size_bytes: int, may_evict_reused: bool
    ) -> tuple[Extents, ...] | None:
        if size_bytes > self._allocator.size_bytes - self._held_bytes:
            return None  # Evicting could not help, so nothing is evicted.
        if not size_bytes:
            while not self._spare_empty_entries:
                if not self._evict(may_evict_reused):
                    return None
            self._spare_empty_entries -= 1
        slots: list[Extents] = []
        try:
            for payload_bytes in part_bytes:
                if (extents := self._allocate_slot(payload_bytes, may_evict_reused)) is None:
                    return None
                slots.append(extents)
            return tuple(slots)
        finally:
            if len(slots) < len(part_bytes):
                for slot in slots:
                    self._allocator.free(slot)

    def _allocate_slot(self, payload_bytes: int, may_evict_reused: bool) -> Extents | None:
        """Evict until the slot fits in a few extents. If holes stay small, scatter it over many.

        Victims are chosen by worth and not by address. So among small entries, waiting for large
        holes could empty most of the pool.
        """
        allocator = self._allocator
        slack_bytes = min(payload_bytes, self.size_bytes // 16)
        while (extents := allocator.allocate(payload_bytes)) is None:
            has_room = allocator.free_bytes >= payload_bytes + slack_bytes
            if not has_room and self._evict(may_evict_reused):
                continue
            if (extents := allocator.allocate(payload_bytes, MAX_EXTENTS)) or not has_room:
                break
            slack_bytes = 2 * (allocator.free_bytes - payload_bytes) + 1
        return extents

    def _evict(self, may_evict_reused: bool) -> bool:
        victim = None
        while self._doomed_leaves and victim is None:
            leaf, _ = self._doomed_leaves.popitem()
            victim = leaf if leaf.evictable else None
        if victim is None and (victim := self.policy.pop()) is None:
            return False
        if victim.reused and not (may_evict_reused or victim.doomed):
            self.policy.offer(victim)
            return False
        self.counters.evictions += 1
        self.counters.evicted_bytes += victim.size_bytes
        self._settle(self._remove(victim))
        return True

    def _settle(self, entry: Entry | None) -> None:
        """If the entry has just become a leaf that nobody holds, queue it for eviction."""
        while entry is not None and entry.first_child is None and not entry.holds:
            if entry.parent is None:
                entry.tree.unlink(entry)
                self._drop_if_unused(entry.tree)
            elif not entry.doomed:
                self.policy.offer(entry)
            elif 0 < entry.missing.bit_count() == sum(map(bool, entry.slots)):
                entry = self._remove(entry)  # Nothing was ever committed to it.
                continue
            else:
                self._doomed_leaves[entry] = None
            return

    def _remove(self, leaf: Entry) -> Entry | None:
        """Free a leaf, and return its parent."""
        parent = leaf.parent
        self.policy.remove(leaf)
        if not leaf.missing:
            _notify(self.on_evicted, leaf)
            if leaf.point and parent is not None and parent.positions:
                parent.positions[leaf.position] -= 1
                if not parent.positions[leaf.position]:
                    del parent.positions[leaf.position]
        for slot in leaf.slots:
            self._allocator.free(slot)
        self._spare_empty_entries += not leaf.size_bytes
        self._doomed_leaves.pop(leaf, None)
        leaf.tree.incomplete.pop(leaf, None)
        leaf.tree.unlink(leaf)
        return parent

    def _drop_if_unused(self, tree: Tree) -> None:
        if not tree.sessions and not tree.entries:
            del self.trees[_identity(tree.scope)]


def _notify(listeners: list[Callable[[Entry], None]], entry: Entry) -> None:
    for listener in listeners:
        try:
            listener(entry)
        except Exception:  # The index is halfway through a change, which must be finished.
            logger.exception("a listener failed")


def _identity(scope: Scope) -> Scope:
    return Scope("", scope.chunk_tokens, scope.parts, scope.needs_point)
