"""Follows what the pool holds, and publishes it as vLLM KV events for routers."""

import time
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from vllm_kvplug.engines.vllm.metrics import Stats
from vllm_kvplug.engines.vllm.pools import Pools, Question
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.rpc.protocol import Changes, Watch

WATCH_INTERVAL_S = 1.0


class Announcer:
    """Names chunks by the engine's own block hashes, so it knows only prompts that it has seen."""

    def __init__(self, geometry: Geometry, hash_tokens: int) -> None:
        chunked = (index for index, group in enumerate(geometry.groups) if group.in_chunks)
        self._group_index = next(chunked, None)
        self._chunk_tokens = geometry.chunk_tokens
        self._hash_tokens = hash_tokens
        self._resident: set[Key] = set()
        self._announced: dict[Key, list[Any]] = {}
        self.events: list[Any] = []

    def note(self, resident: list[Key], evicted: list[Key]) -> None:
        self._resident.update(resident)
        self._resident.difference_update(evicted)
        if hashes := [h for key in evicted for h in self._announced.pop(key, ())]:
            removed = BlockRemoved(hashes, medium=MEDIUM_CPU, group_idx=self._group_index)
            self.events.append(removed)

    def forget(self) -> None:
        self.note([], [*self._resident, *self._announced])

    def announce(self, request: Any, chain: list[Key]) -> None:
        if request.cache_salt or request.mm_features or request.prompt_embeds is not None:
            return  # Its token ids do not say what it holds, and a salt is a secret.
        for depth, key in enumerate(chain[1:], 1):
            if key not in self._resident:
                return
            if key not in self._announced:
                self._announced[key] = self._announce_blocks_ending_in(request, depth)

    def _announce_blocks_ending_in(self, request: Any, depth: int) -> list[Any]:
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
            self.events.append(stored)
        return hashes


class Watcher:
    """Asks the pool what came and went: each second while the engine steps, and after stores."""

    def __init__(self, pools: Pools, timeout_s: float, announcer: Announcer | None) -> None:
        self._pools = pools
        self._timeout_s = timeout_s
        self._announcer = announcer
        self._question: Question | None = None
        self._due = 0.0
        self._chains: list[tuple[Any, list[Key]]] = []
        self._chains_asked_about: list[tuple[Any, list[Key]]] = []

    @property
    def has_news(self) -> bool:
        """Whether events are waiting for an answer, so that the engine should keep stepping."""
        return bool(self._chains or self._chains_asked_about)

    def found(self, request: Any, resident_chain: list[Key]) -> None:
        if self._announcer:
            self._announcer.note(resident_chain[1:], [])
            self._announcer.announce(request, resident_chain)

    def stored(self, request: Any, chain: list[Key]) -> None:
        if self._announcer:
            self._chains.append((request, chain))

    def advance(self, stats: Stats) -> None:
        if self._question is None:
            if not self._chains and time.monotonic() < self._due:
                return
            self._chains_asked_about, self._chains = self._chains, []
            self._question = self._pools.ask(Watch(), self._timeout_s)
        try:
            answers = self._question.answers()
        except PoolError:
            answers = [Changes([], [], overflowed=True)]
        if answers:
            self._apply(answers, stats)
            self._question, self._chains_asked_about = None, []
            self._due = time.monotonic() + WATCH_INTERVAL_S

    def forget(self) -> None:
        """Withdraw all that was announced."""
        self._chains, self._chains_asked_about = [], []
        if self._announcer:
            self._announcer.forget()

    def take_events(self) -> list[Any]:
        if not self._announcer:
            return []
        events, self._announcer.events = self._announcer.events, []
        return events

    def _apply(self, answers: list[Changes], stats: Stats) -> None:
        if evictions := max(len(changes.evicted) for changes in answers):
            stats.add(evictions, "evictions")
        if not self._announcer:
            return
        if any(changes.overflowed for changes in answers):
            self._announcer.forget()
        self._announcer.note(
            [key for changes in answers for key in changes.resident],
            [key for changes in answers for key in changes.evicted],
        )
        for request, chain in self._chains_asked_about:
            self._announcer.announce(request, chain)
