"""Keeps vLLM from reusing the blocks that a store has yet to read."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_kvplug.connector.jobs import Store
from vllm_kvplug.projection.geometry import Geometry


@dataclass(slots=True)
class _Hold:
    request: Any
    store: Store
    blocks: list[Any]
    workers_left: int


class Holds:
    """A store's blocks are held until every worker has reported it, done or failed."""

    def __init__(self, block_pool: Any, geometry: Geometry, workers: int) -> None:
        self._block_pool = block_pool
        self._geometry = geometry
        self._workers = workers
        self._ids = itertools.count()
        self._holds: dict[int, _Hold] = {}

    def __bool__(self) -> bool:
        return bool(self._holds)

    def take_spare_blocks(self, count: int) -> list[int] | None:
        """Targets for the block copies of a store, which must be held next. None if short."""
        if self._block_pool.get_num_free_blocks() < count:
            return None
        return [block.block_id for block in self._block_pool.get_new_blocks(count)]

    def hold(self, request: Any, store: Store) -> int:
        """Returns the id by which workers report the store."""
        block_ids = [copy.source for copy in store.block_copies]
        for index, table, tokens in store.reads(self._geometry):
            columns = self._geometry.groups[index].columns(tokens)
            block_ids += table[columns.start : columns.stop]
        # vLLM reuses blocks in the order they were freed, and a prefix's tail should go first.
        blocks = [self._block_pool.blocks[i] for i in dict.fromkeys(reversed(block_ids))]
        spares = {copy.target for copy in store.block_copies}  # Ours since their allocation.
        self._block_pool.touch([block for block in blocks if block.block_id not in spares])
        self._holds[store_id := next(self._ids)] = _Hold(request, store, blocks, self._workers)
        return store_id

    def report(self, workers_by_store: Mapping[int, int]) -> list[tuple[Any, Store]]:
        """Returns the stores that have now ended, each with its request."""
        ended = []
        for store_id, workers in workers_by_store.items():
            if hold := self._holds.get(store_id):
                hold.workers_left -= workers
                if hold.workers_left == 0:
                    self._block_pool.free_blocks(self._holds.pop(store_id).blocks)
                    ended.append((hold.request, hold.store))
        return ended

    def awaited(self) -> list[int]:
        return list(self._holds)
