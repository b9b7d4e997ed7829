"""Follows what the pool holds, and publishes it as vLLM KV events for routers."""

import time
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from vllm_kvplug.connector.pools import EnginePools
from vllm_kvplug.engines.vllm.interfaces import VllmRequest
from vllm_kvplug.engines.vllm.metrics import ConnectorStats
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.rpc.protocol import Changes, Watch

WATCH_INTERVAL_S = 1.0


class PoolWatcher:
    """Asks the pools what they have stored and evicted: once per second, and after each store.

    It counts evictions, and makes events if it `publishes`. Events name chunks by vLLM's block
    hashes, so they cover only the prompts that this engine has seen.
    """

    def __init__(self, pools: EnginePools, geometry: Geometry, hash_tokens: int, publishes: bool):
        self._pools, self._publishes = pools, publishes
        chunked = (index for index, group in enumerate(geometry.groups) if group.in_chunks)
        self._group_index = next(chunked, None)
        self._chunk_tokens, self._hash_tokens = geometry.chunk_tokens, hash_tokens
        self._resident: set[Key] = set()
        self._announced: dict[Key, list[Any]] = {}
        self._events: list[Any] = []
        self._query_id: int | None = None
        self._due = 0.0
        self._chains: list[tuple[VllmRequest, list[Key]]] = []
        """Stored since the last query. They are announced once a later one finds them resident."""
        self._chains_asked_about: list[tuple[VllmRequest, list[Key]]] = []

    @property
    def has_pending_events(self) -> bool:
        """Whether events are waiting for an answer, so that the engine should keep stepping."""
        return bool(self._chains or self._chains_asked_about)

    def found(self, request: VllmRequest, resident_chain: list[Key]) -> None:
        if self._publishes:
            self._note(resident_chain[1:], [])
            self._announce(request, resident_chain)

    def stored(self, request: VllmRequest, chain: list[Key]) -> None:
        if self._publishes:
            self._chains.append((request, chain))

    def advance(self, stats: ConnectorStats) -> None:
        if self._query_id is None:
            if not self._chains and time.monotonic() < self._due:
                return
            self._chains_asked_about, self._chains = self._chains, []
            self._query_id = self._pools.ask(Watch())
        try:
            answered = self._pools.poll(self._query_id)
        except PoolError:
            answered = [Changes([], [], overflowed=True)], 0.0
        if answered:
            self._apply(answered[0], stats)
            self._query_id, self._chains_asked_about = None, []
            self._due = time.monotonic() + WATCH_INTERVAL_S

    def forget(self) -> None:
        """Withdraw all that was announced."""
        self._chains, self._chains_asked_about = [], []
        self._note([], [*self._resident, *self._announced])

    def take_events(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def _apply(self, answers: list[Changes], stats: ConnectorStats) -> None:
        if evictions := max(len(changes.evicted) for changes in answers):
            stats.add(evictions, "evictions")
        if not self._publishes:
            return
        if any(changes.overflowed for changes in answers):
            self._note([], [*self._resident, *self._announced])
        resident = [key for changes in answers for key in changes.resident]
        self._note(resident, [key for changes in answers for key in changes.evicted])
        for request, chain in self._chains_asked_about:
            self._announce(request, chain)

    def _note(self, resident: list[Key], evicted: list[Key]) -> None:
        self._resident.update(resident)
        self._resident.difference_update(evicted)
        if hashes := [h for key in evicted for h in self._announced.pop(key, ())]:
            removed = BlockRemoved(hashes, medium=MEDIUM_CPU, group_idx=self._group_index)
            self._events.append(removed)

    def _announce(self, request: VllmRequest, chain: list[Key]) -> None:
        if request.cache_salt or request.mm_features or request.prompt_embeds is not None:
            return  # Token ids alone do not identify its KV, and a salt must stay secret.
        for depth, key in enumerate(chain[1:], 1):
            if key not in self._resident:
                return
            if key not in self._announced:
                self._announced[key] = self._announce_blocks_ending_in(request, depth)

    def _announce_blocks_ending_in(self, request: VllmRequest, depth: int) -> list[Any]:
        size, lora = self._hash_tokens, request.lora_request
        first, stop = ((d * self._chunk_tokens) // size for d in (depth - 1, depth))
        hashes = [maybe_convert_block_hash(h) for h in request.block_hashes[first:stop]]
        if hashes:
            parent = maybe_convert_block_hash(request.block_hashes[first - 1]) if first else None
            stored = BlockStored(
                block_hashes=hashes,
                parent_block_hash=parent,
                token_ids=list(request.all_token_ids[first * size : (first + len(hashes)) * size]),
                block_size=size,
                lora_id=lora.adapter_id if lora else None,
                medium=MEDIUM_CPU,
                lora_name=lora.name if lora else None,
                group_idx=self._group_index,
            )
            self._events.append(stored)
        return hashes
