"""The life of an entry: created with all its slots, held, completed, and evicted whole.

The pool deals in offsets and never touches the memory, so `kvplug replay` runs it unchanged.
Its users go through a `Session`, and hold entries with a `Lease`.
"""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.allocator import Allocator
from vllm_kvplug.shm.clears import ClearLog
from vllm_kvplug.shm.directory import Directory
from vllm_kvplug.shm.eviction import HitDensity, Policy
from vllm_kvplug.shm.index import Entry, Tree, filled_bits
from vllm_kvplug.shm.namespaces import Namespace, Namespaces
from vllm_kvplug.shm.quarantine import Quarantine
from vllm_kvplug.shm.quotas import Quotas
from vllm_kvplug.shm.retention import Retention, Rules
from vllm_kvplug.shm.room import Room
from vllm_kvplug.shm.slots import slot_bytes
from vllm_kvplug.shm.stats import Counters, ModelStats, PoolStats

logger = logging.getLogger(__name__)


class Pool:
    """Used from one thread."""

    def __init__(
        self, size_bytes: int, policy: Policy | None = None, rules: Rules | None = None
    ) -> None:
        self.rules = rules = rules or Rules()
        self.allocator = Allocator(size_bytes)
        self.room = Room(self.allocator)
        self.quarantine = Quarantine(self.allocator)
        self.policy = policy or HitDensity(size_bytes)
        self.counters = Counters()
        self.trees: dict[Scope, Tree] = {}
        self.has_tiers = self.serves_peers = False
        self.reserved_slots = self.pinned_slots = 0
        """Over all open leases: those of engines, peers and tiers."""
        self.on_resident: list[Callable[[Entry], None]] = []
        """Called with each entry that becomes resident. A listener may pin it."""
        self.on_adopted: list[Callable[[Entry], None]] = []
        """Called instead with each resident entry that a restart brings in."""
        self.on_evicted: list[Callable[[Entry], None]] = []
        """Called with each resident entry that is about to go. A listener must change nothing."""
        self.on_cleared: list[Callable[[list[Entry]], None]] = []
        """Called whenever `namespaces.clears` has changed, with the entries that this dropped."""
        self.namespaces = Namespaces()
        self.directory = Directory()
        self.retention = Retention(self)
        shares = rules.model_quota, rules.tenant_quota
        self._quotas = Quotas(*(s and s * size_bytes for s in shares)) if any(shares) else None
        self._now = 0
        self._stale_in_policy = 0
        self._held_bytes = 0
        self._doomed_leaves: dict[Entry, None] = {}

    def __del__(self) -> None:
        for tree in self.trees.values():
            tree.clear()

    @property
    def size_bytes(self) -> int:
        return self.allocator.size_bytes

    @property
    def held_bytes(self) -> int:
        """What leases keep from being evicted."""
        return self._held_bytes

    def shrink_to(self, size_bytes: int) -> None:
        """Hand out no memory from this offset on. What lies there stays until it is freed."""
        self.allocator.retire(size_bytes)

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
            used_bytes=self.size_bytes - self.allocator.free_bytes,
            entries=sum(model.entries for model in models),
            reserved_slots=self.reserved_slots,
            pinned_slots=self.pinned_slots,
            counters=copy.deepcopy(self.counters),
            models=models,
        )

    def learn_clears(self, clears: ClearLog) -> list[Entry]:
        """Merge in a log of clears. Returns the entries that those new to this pool dropped."""
        namespaces = self.namespaces
        if (merged := namespaces.clears | clears) == namespaces.clears:
            return []
        namespaces.clears = merged
        outdated = namespaces.outdated()
        firsts = [
            e for t in self.trees.values() for e in t.first_entries() if e.namespace in outdated
        ]
        dropped = [entry for first in firsts for entry in self.drop(first)]
        self.counters.cleared_entries += len(dropped)
        self.retention.unpin_ended()
        for listener in self.on_cleared:
            listener(dropped)
        return dropped

    def drop(self, top: Entry) -> list[Entry]:
        """Take an entry and all below it out of the index, whoever holds them. Returns them.

        Their keys can be stored again at once. Held slots stay in place until their leases end.
        """
        entries = [] if top.dropped or top.parent is None else [top]
        for entry in entries:
            entries += (child for child in entry.children() if not child.dropped)
        for entry in reversed(entries):
            self._retire(entry)
            del entry.tree.entries[entry.key]
            entry.dropped = entry.doomed = True
            if entry.evictable:
                parent = self._free(entry)
                if entry is top:
                    self._offer_if_leaf(parent)
        self._note_removed_early(len(entries))
        return entries

    def evict(self, spare_reused: bool = False) -> bool:
        """Evict the entry of least worth. False if all are held, or if it is one to spare."""
        victim = None
        while self._doomed_leaves and victim is None:
            leaf, _ = self._doomed_leaves.popitem()
            victim = leaf if leaf.evictable else None
        if victim is None and (victim := self.policy.pop()) is None:
            return False
        if spare_reused and victim.reused and not victim.doomed:
            self.policy.offer(victim)
            return False
        self._evict_leaf(victim)
        return True

    def now(self) -> int:
        """Unix time. Calls within a second share one int object, which saves 32 bytes per entry."""
        if (now := int(time.time())) != self._now:
            self._now = now
        return self._now

    # These are for a restart.

    def adopt(self, entry: Entry) -> None:
        """Link an entry of another pool. The caller claims its slots and tells the policy."""
        entry.tree.link(entry)
        self._charge(entry, 1)
        self.room.count_adopted(entry)
        if not entry.missing:
            _count_position(entry)
            _notify(self.on_adopted, entry)

    def offer_leaves(self, entries: Sequence[Entry]) -> None:
        """Make the leaves among adopted entries evictable."""
        for entry in entries:
            self._offer_if_leaf(entry)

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
        self,
        parent: Entry,
        key: Key,
        point: Point | None,
        namespace: Namespace,
        may_evict_reused: bool,
    ) -> Entry | None:
        """A new child of the held `parent`, for the caller to hold. None if there is no room.

        Every part gets its slot now, so that all ranks agree on the prefix that fits.
        """
        tree = parent.tree
        if point:
            part_bytes = tree.local_bytes(point.part_bytes)
            size_bytes, missing = sum(map(slot_bytes, part_bytes)), filled_bits(part_bytes)
        else:
            part_bytes = tree.chunk_bytes
            size_bytes, missing = tree.chunk_slot_bytes, tree.chunk_part_bits
        if self._quotas and not self._make_room_in_quota(self._quotas, namespace, size_bytes):
            return None
        if size_bytes > self.allocator.size_bytes - self._held_bytes:
            return None  # Evicting could not help, so nothing is evicted.
        evict = self.evict if may_evict_reused else partial(self.evict, spare_reused=True)
        if (slots := self.room.for_entry(part_bytes, size_bytes, evict)) is None:
            return None
        depth = parent.depth + (not point)
        entry = Entry(key, tree, parent, depth, point, slots, size_bytes, namespace)
        entry.missing = missing
        entry.stored_at = namespace.used_at = self.now()
        tree.link(entry)
        self._charge(entry, 1)
        self.policy.add(entry)
        return entry

    def commit(self, entry: Entry, part_bits: int) -> None:
        """These parts of a held entry have been written. With the last, it becomes resident."""
        if entry.dropped:
            return
        entry.missing &= ~part_bits
        for part, slot in enumerate(entry.slots):
            if part_bits >> part & 1:
                for extent in slot:
                    self.counters.stored_bytes += extent.length_bytes
        if entry.missing:
            return
        entry.tree.incomplete.pop(entry, None)
        self.counters.stored_entries += 1
        _count_position(entry)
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
        self._offer_if_leaf(entry)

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
                self._offer(entry)
            stack += (c for c in entry.children() if c.missing == c.writing and not c.dropped)

    def _make_room_in_quota(self, quotas: Quotas, namespace: Namespace, size_bytes: int) -> bool:
        while not quotas.has_room(namespace, size_bytes):
            if (victim := quotas.pop(namespace, size_bytes)) is None:
                return False
            victim.doomed = True  # So that the policy learns nothing from it.
            self.counters.quota_evictions += 1
            self._evict_leaf(victim)
            self._note_removed_early(1)
        return True

    def _note_removed_early(self, entries: int) -> None:
        """These went without the policy popping them, so its queues may still name them."""
        self._stale_in_policy += entries
        if self._stale_in_policy > sum(len(tree.entries) for tree in self.trees.values()):
            self._stale_in_policy = 0
            self.policy.compact()

    def _evict_leaf(self, leaf: Entry) -> None:
        self.counters.evictions += 1
        self.counters.evicted_bytes += leaf.size_bytes
        self._offer_if_leaf(self._remove(leaf))

    def _offer_if_leaf(self, entry: Entry | None) -> None:
        """If the entry has just become a leaf that nobody holds, queue it for eviction."""
        while entry is not None and entry.first_child is None and not entry.holds:
            if entry.parent is None:
                entry.tree.unlink(entry)
                self._drop_if_unused(entry.tree)
            elif entry.dropped:
                entry = self._free(entry)
                continue
            elif not entry.doomed:
                self._offer(entry)
            elif 0 < entry.missing.bit_count() == sum(map(bool, entry.slots)):
                entry = self._remove(entry)  # Nothing was ever committed to it.
                continue
            else:
                self._doomed_leaves[entry] = None
                if self._quotas:
                    self._quotas.offer(entry)
            return

    def _offer(self, leaf: Entry) -> None:
        self.policy.offer(leaf)
        if self._quotas:
            self._quotas.offer(leaf)

    def _remove(self, leaf: Entry) -> Entry | None:
        """Free a leaf, and return its parent."""
        self._retire(leaf)
        return self._free(leaf)

    def _retire(self, entry: Entry) -> None:
        """Stop counting an entry as cached."""
        if not entry.missing:
            _notify(self.on_evicted, entry)
            if entry.point and (parent := entry.parent) is not None and parent.positions:
                parent.positions[entry.position] -= 1
                if not parent.positions[entry.position]:
                    del parent.positions[entry.position]
        self._doomed_leaves.pop(entry, None)
        entry.tree.incomplete.pop(entry, None)
        self._charge(entry, -1)

    def _free(self, leaf: Entry) -> Entry | None:
        parent = leaf.parent
        self.policy.remove(leaf)
        self.room.free(leaf)
        leaf.tree.unlink(leaf)
        return parent

    def _charge(self, entry: Entry, sign: int) -> None:
        self.namespaces.charge(entry.namespace, sign, sign * entry.size_bytes)
        if self._quotas:
            self._quotas.charge(entry.namespace, sign, sign * entry.size_bytes)

    def _drop_if_unused(self, tree: Tree) -> None:
        if not tree.sessions and not tree.entries:
            del self.trees[_identity(tree.scope)]


def _count_position(entry: Entry) -> None:
    if entry.point and entry.parent is not None:
        positions = entry.parent.positions = entry.parent.positions or {}
        positions[entry.position] = positions.get(entry.position, 0) + 1


def _notify(listeners: list[Callable[[Entry], None]], entry: Entry) -> None:
    for listener in listeners:
        try:
            listener(entry)
        except Exception:  # The index is halfway through a change, which must be finished.
            logger.exception("a listener failed")


def _identity(scope: Scope) -> Scope:
    return Scope("", scope.chunk_tokens, scope.parts, scope.needs_point)
