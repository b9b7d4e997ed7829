"""Turns a node of SGLang's radix tree into a store job: its whole path, and resume points."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from vllm_kvplug.connector.jobs import Snapshot, StoreJob
from vllm_kvplug.engines.sglang.interfaces import RadixCache, TreeCore
from vllm_kvplug.engines.sglang.paging import PageTables
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.page_keys import PageChain
from vllm_kvplug.prefix.shards import Schema


def path_hashes(tree: TreeCore, node: int) -> list[str]:
    """The hash of every page from the root to the end of `node`."""
    if tree.is_root(node):
        return []
    return [*tree.get_prefix_hash_values(node), *tree.get_hash_values(node)]


class NodeStore:
    """The store of one node, which SGLang keeps locked until the store ends.

    That lock covers the full-attention KV back to the root, and the node's last window and
    state. Every rank has the same tree, and so takes the same further locks.
    """

    def __init__(self, schema: Schema, cache: RadixCache, node: int) -> None:
        self._schema, self._geometry = schema, schema.geometry
        self._cache, self._tree, self._node = cache, cache.tree_core, node
        self._path = self._tree.collect_path_info([node])[0]
        self.end: int = self._path[-1].path_end
        self.is_leaf: bool = not self._path[-1].num_children
        self._locks: list[tuple[int, Any]] = []

    def job(
        self, root: Key, points: Mapping[int, PointKind], record_ready: Callable[[], Any]
    ) -> StoreJob:
        """Chunks start at the root, so that what the pool has lost is stored again."""
        geometry = self._geometry
        chain = PageChain(root, path_hashes(self._tree, self._node), geometry)
        full = self._cache.path_device_indices(self._node)
        if not chain.last_position == len(full) == self.end:
            raise ValueError(f"the path to token {self.end} lacks hashes or slots")
        snapshots = []
        for position, kind in points.items():
            if slots := self._slots(full, position):
                point = self._schema.point(chain, position, kind)
                snapshots.append(
                    Snapshot(point, PageTables(geometry, position, slots, record_ready))
                )
        tables = PageTables(geometry, self.end, [full], record_ready)
        return StoreJob(chain.keys(self.end), 0, tables, snapshots)

    def release(self) -> None:
        """Call once the store has ended, in the same step on every rank."""
        while self._locks:
            self._cache.dec_lock_ref(*self._locks.pop())

    def _slots(self, full: torch.Tensor, position: int) -> list[torch.Tensor] | None:
        """Each group's slots for a point at `position`, unless SGLang has dropped some."""
        slots = [full[:position]]
        for group in self._geometry.groups[1:]:
            if not group.is_recurrent:
                found = self._window(self._geometry.point_span(group, position))
            elif position == self.end:
                found = self._tree.get_component_device_value(self._node, ComponentType.MAMBA)
            else:
                raise ValueError(f"the state at token {self.end} is not that at {position}")
            if found is None:
                return None
            slots.append(found)
        return slots

    def _window(self, tokens: range) -> torch.Tensor | None:
        nodes = [n for n in self._path if n.path_start < tokens.stop and tokens.start < n.path_end]
        values = [
            self._tree.get_component_device_value(n.node_id, ComponentType.SWA) for n in nodes
        ]
        for node, value in zip(nodes, values, strict=True):
            if value is None or len(value) != node.path_end - node.path_start:
                return None
        if tokens.stop < self.end:
            for node in nodes:
                lock = self._cache.inc_lock_ref(node.node_id).to_dec_params()
                self._locks.append((node.node_id, lock))
        origin = nodes[0].path_start
        return torch.cat(values)[tokens.start - origin : tokens.stop - origin]
