"""Keeps vLLM from reusing the blocks that a store has yet to read."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_kvplug.connector.jobs import StoreJob
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.interfaces import BlockPool, VllmRequest
from vllm_kvplug.projection.geometry import Geometry


@dataclass(slots=True)
class PendingStore:
    request: VllmRequest
    job: StoreJob
    blocks: list[Any]
    workers_left: int


class PendingStores:
    """A store's blocks stay allocated until every worker has reported it, done or failed."""

    def __init__(self, block_pool: BlockPool, geometry: Geometry, workers: int) -> None:
        self._block_pool = block_pool
        self._geometry = geometry
        self._workers = workers
        self._ids = itertools.count()
        self.by_id: dict[int, PendingStore] = {}

    def take_spare_blocks(self, count: int) -> list[int] | None:
        """Targets for the block copies of the next job to be added. None if too few are free."""
        if self._block_pool.get_num_free_blocks() < count:
            return None
        return [block.block_id for block in self._block_pool.get_new_blocks(count)]

    def add(self, request: VllmRequest, job: StoreJob) -> int:
        """Take a reference on the job's blocks. Returns the id by which workers report it."""
        block_ids = [copy.source for copy in job.block_copies]
        for index, table, tokens in job.reads(self._geometry):
            columns = self._geometry.groups[index].columns(tokens)
            block_ids += table[columns.start : columns.stop]
        # vLLM reuses blocks in the order they were freed, and a prefix's tail should go first.
        blocks = [self._block_pool.blocks[i] for i in dict.fromkeys(reversed(block_ids))]
        spares = {copy.target for copy in job.block_copies}  # We already have a reference.
        self._block_pool.touch([block for block in blocks if block.block_id not in spares])
        store_id = next(self._ids)
        self.by_id[store_id] = PendingStore(request, job, blocks, self._workers)
        if _reads_running_state(job):
            compat.set_paused(request, True)
        return store_id

    def report(self, workers_by_store: Mapping[int, int]) -> list[PendingStore]:
        """Count the workers that have finished each store. Returns the stores that have ended."""
        ended = []
        for store_id, workers in workers_by_store.items():
            if store := self.by_id.get(store_id):
                store.workers_left -= workers
                if store.workers_left == 0:
                    self._block_pool.free_blocks(store.blocks)
                    if _reads_running_state(store.job):
                        compat.set_paused(store.request, False)
                    ended.append(self.by_id.pop(store_id))
        return ended


def _reads_running_state(job: StoreJob) -> bool:
    return any(snapshot.is_running_state for snapshot in job.snapshots)
