"""Follows what the pool holds, to count evictions and to keep vLLM's KV events true."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared

from vllm_kvplug.connector.jobs import StoreJob
from vllm_kvplug.connector.pools import EnginePools
from vllm_kvplug.engines.vllm.announcements import Announcements
from vllm_kvplug.engines.vllm.interfaces import KVCacheManager, VllmRequest
from vllm_kvplug.engines.vllm.metrics import ConnectorStats
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.lookup import Hit, SharedChunk
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.rpc.protocol import Changes, Watch

WATCH_INTERVAL_S = 1.0


class PoolWatcher:
    """Asks the pools what they have stored and evicted: once per second, and after each store.

    Events need vLLM's block hashes, so they cover only the prompts that this engine has seen.
    """

    def __init__(
        self, vllm_config: Any, manager: KVCacheManager, geometry: Geometry, pools: EnginePools
    ) -> None:
        events, roles = vllm_config.kv_events_config, vllm_config.kv_transfer_config
        # An engine that never loads has nothing to promise.
        self._publishes = bool(events and events.enable_kv_cache_events and roles.is_kv_consumer)
        self._announcements = Announcements(vllm_config, manager, geometry)
        self._pools, self._block_pool = pools, manager.block_pool
        self._has_empty_chunks = not any(group.in_chunks for group in geometry.groups)
        self._vllm_events = self._block_pool.kv_event_queue
        self._hosts_with = Counter[Key]()
        """On how many hosts each chunk and resume point is resident. A load needs it on all."""
        self._stale_roots: set[Key] = set()
        self._query_id: int | None = None
        self._has_watched = False
        self._due = 0.0
        self._stores: list[tuple[VllmRequest, StoreJob]] = []
        """Ended since the last query. They are announced once a later one finds them resident."""
        self._stores_asked_about: list[tuple[VllmRequest, StoreJob]] = []

    @property
    def has_pending_events(self) -> bool:
        """Whether events are waiting for an answer, so that the engine should keep stepping."""
        return bool(self._stores or self._stores_asked_about)

    def shared_chunk(self, request: VllmRequest, chain: Chain) -> SharedChunk | None:
        """Routers count blocks, so they send prompts that share only the start of a chunk."""
        return self._announcements.shared_chunk(request, chain) if self._publishes else None

    def found(self, request: VllmRequest, chain: Chain, hit: Hit) -> None:
        if self._publishes:
            keys = chain.keys(hit.resident_chunks * chain.chunk_tokens)
            for key in keys[1:]:
                self._hosts_with[key] = self._pools.hosts
            self._announcements.add(request, keys, [hit.point] if hit.point else [])

    def stored(self, request: VllmRequest, job: StoreJob) -> None:
        if self._publishes and job.chain[0] not in self._stale_roots:
            self._stores.append((request, job))

    def advance(self, stats: ConnectorStats) -> None:
        if self._query_id is None:
            if not self._stores and time.monotonic() < self._due:
                return
            self._stores_asked_about, self._stores = self._stores, []
            self._query_id = self._pools.ask(Watch(continues=self._has_watched))
        try:
            answered = self._pools.poll(self._query_id)
        except PoolError:
            answered = [Changes([], [], overflowed=True)], 0.0
        if answered:
            self._apply(answered[0], stats)
            self._query_id, self._stores_asked_about, self._has_watched = None, [], True
            self._due = time.monotonic() + WATCH_INTERVAL_S

    def forget(self, running: Iterable[StoreJob]) -> None:
        """Withdraw all that was announced, and never announce the stores that are `running`."""
        self._stale_roots = {job.chain[0] for job in running}
        self._stores, self._stores_asked_about = [], []
        self._withdraw_all()

    def take_events(self) -> list[Any]:
        # vLLM has just taken its own queue for the same batch, and put a new list in its place.
        theirs, self._vllm_events = self._vllm_events, self._block_pool.kv_event_queue
        if any(isinstance(event, AllBlocksCleared) for event in theirs):
            self._announcements.repeat_all()  # Routers clear every medium, but the pool still hits.
        return self._announcements.take_events()

    def _apply(self, answers: Sequence[Changes], stats: ConnectorStats) -> None:
        if evictions := max(len(changes.evicted) for changes in answers):
            stats.add(evictions, "evictions")
        if not self._publishes:
            return
        if any(changes.overflowed for changes in answers):
            self._withdraw_all()
        for changes in answers:
            self._hosts_with.update(changes.resident + changes.resident_points)
        evicted = [key for changes in answers for key in changes.evicted_points + changes.evicted]
        for key in evicted:
            del self._hosts_with[key]
        self._announcements.remove(evicted)
        for request, job in self._stores_asked_about:
            chunks: Iterable[Key] = job.chain[1:]
            if not self._has_empty_chunks:
                chunks = takewhile(self._is_resident, chunks)
            points = [each.point for each in job.snapshots if self._is_resident(each.point.key)]
            self._announcements.add(request, [job.chain[0], *chunks], points)

    def _is_resident(self, key: Key) -> bool:
        return self._hosts_with[key] >= self._pools.hosts

    def _withdraw_all(self) -> None:
        self._hosts_with.clear()
        self._announcements.remove_all()
