"""What routers have been told that the pool holds, as vLLM's KV events.

Routers count blocks under vLLM's hashes, and the pool holds chunks and resume points. Each of those
announces the attention blocks that end in it. A resume point also announces its states, as vLLM's
offloading connector does: one hash, with no tokens. Entries can share a hash, so a hash is stored
with its first holder and removed with its last.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.interfaces import KVCacheManager, VllmRequest
from vllm_kvplug.prefix.entries import Point
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.lookup import SharedChunk
from vllm_kvplug.projection.geometry import Geometry


@dataclass(frozen=True, slots=True)
class _Run:
    """Consecutive blocks of one prompt, from the token `start`."""

    start: int
    hashes: list[bytes]
    parent_hash: bytes | None
    tokens: Sequence[int]
    """With those after the last block that a draft layer's KV depends on. A state has none."""


@dataclass(eq=False, slots=True)
class _Announced:
    """A chunk or a resume point."""

    key: Key
    parent: Key
    lora: Any
    blocks: _Run
    state: _Run | None = None
    children: int = 0


class Announcements:
    def __init__(self, vllm_config: Any, manager: KVCacheManager, geometry: Geometry) -> None:
        self._geometry, groups = geometry, geometry.groups
        self._kinds = [kind for kind, _ in manager.kv_cache_event_metadata]
        self._attention_group = next((i for i, g in enumerate(groups) if g.in_chunks), None)
        self._state_groups = [i for i, group in enumerate(groups) if group.is_recurrent]
        self._hash_tokens = manager.block_pool.hash_block_size
        # Dynamo drops events of any size but the attention group's block, even if hashes are finer.
        attention = groups[self._attention_group or 0]
        self._block_tokens = math.lcm(attention.tokens_per_block, self._hash_tokens)
        self._lookahead_tokens = compat.lookahead_tokens(vllm_config)
        self._hashed_lookahead_tokens = compat.hashed_lookahead_tokens(vllm_config)
        self._entries: dict[Key, _Announced] = {}
        """Parents come before their children."""
        self._block_holders: dict[bytes, list[_Announced]] = {}
        self._state_holders: dict[bytes, list[_Announced]] = {}
        self._events: list[Any] = []

    def add(self, request: VllmRequest, chain: list[Key], points: Iterable[Point]) -> None:
        """Announce what is resident of a request: a root and chunks, and points under those.

        Where a hit needs a resume point, chunks alone promise nothing, and are announced only while
        a point follows them.
        """
        if not _is_named_by_tokens(request):
            return
        if not self._geometry.needs_point:
            self._add_chunks(request, chain)
            return
        for point in points:
            depth = point.position // self._geometry.chunk_tokens
            if depth < len(chain) and point.key not in self._entries:
                self._add_chunks(request, chain[: depth + 1])
                tail = range(depth * self._geometry.chunk_tokens, point.position)
                state = self._state_before(request, point.position)
                self._add(request, point.key, chain[depth], tail, state)

    def remove(self, keys: Iterable[Key]) -> None:
        blocks: list[bytes] = []
        states: list[bytes] = []
        for key in keys:
            while entry := self._entries.pop(key, None):
                blocks += _let_go(self._block_holders, entry, entry.blocks)
                states += _let_go(self._state_holders, entry, entry.state)
                if parent := self._entries.get(entry.parent):
                    parent.children -= 1
                    if self._geometry.needs_point and not parent.children:
                        key = parent.key
        removals = [(self._attention_group, blocks), *((i, states) for i in self._state_groups)]
        self._events += (
            BlockRemoved(_on_the_wire(hashes), medium=MEDIUM_CPU, group_idx=group)
            for group, hashes in removals
            if hashes
        )

    def remove_all(self) -> None:
        self.remove(list(reversed(self._entries)))

    def repeat_all(self) -> None:
        """Announce everything again, to routers that have forgotten it."""
        self._events = [event for event in self._events if isinstance(event, BlockRemoved)]
        self._block_holders, self._state_holders = {}, {}
        for entry in self._entries.values():
            self._publish(entry)

    def take_events(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def shared_chunk(self, request: VllmRequest, chain: Chain) -> SharedChunk | None:
        """The chunk with the prompt's last announced block, if the prompt then leaves that chunk.

        Hashes only point to it. Its parent's key and its tokens decide what may be loaded.
        """
        if self._geometry.needs_point or not _is_named_by_tokens(request):
            return None
        hashes = self._block_hashes(request, 0, request.num_tokens // self._block_tokens)
        count = bisect_left(hashes, True, key=lambda each: each not in self._block_holders)
        if not count or not (holders := self._block_holders.get(hashes[count - 1])):
            return None
        entry, size = holders[-1], self._geometry.chunk_tokens
        start, theirs = entry.blocks.start, entry.blocks.tokens
        pairs = list(zip(request.all_token_ids[start : start + len(theirs)], theirs, strict=False))
        shared_tokens = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        position = start + shared_tokens - self._lookahead_tokens
        depth = (count * self._block_tokens - 1) // size
        if position <= depth * size or chain.keys(depth * size)[-1] != entry.parent:
            return None
        return SharedChunk(entry.key, position)

    def _add_chunks(self, request: VllmRequest, chain: list[Key]) -> None:
        for depth, key in enumerate(chain[1:], 1):
            if key not in self._entries:
                self._add(request, key, chain[depth - 1], self._geometry.chunk_span(depth))

    def _add(
        self, request: VllmRequest, key: Key, parent: Key, tokens: range, state: _Run | None = None
    ) -> None:
        blocks = self._blocks_ending_in(request, tokens)
        self._entries[key] = entry = _Announced(key, parent, request.lora_request, blocks, state)
        if parent in self._entries:
            self._entries[parent].children += 1
        self._publish(entry)

    def _block_hashes(self, request: VllmRequest, first: int, stop: int) -> list[bytes]:
        """vLLM's hashes are chained, so a block's hash is the last of those within it."""
        stride = self._block_tokens // self._hash_tokens
        return list(request.block_hashes[(first + 1) * stride - 1 : stop * stride : stride])

    def _blocks_ending_in(self, request: VllmRequest, tokens: range) -> _Run:
        size = self._block_tokens
        first = tokens.start // size
        if not (hashes := self._block_hashes(request, first, tokens.stop // size)):
            return _Run(first * size, [], None, ())
        parent_hash = self._block_hashes(request, first - 1, first)[0] if first else None
        stop = (first + len(hashes)) * size + self._lookahead_tokens
        token_ids = array("I", request.all_token_ids[first * size : stop])
        return _Run(first * size, hashes, parent_hash, token_ids)

    def _state_before(self, request: VllmRequest, position: int) -> _Run | None:
        """No hash names a position inside a block, so a state takes the last hash up to it."""
        index, hashes = position // self._hash_tokens - 1, request.block_hashes
        if not self._state_groups or not 0 <= index < len(hashes):
            return None
        parent_hash = hashes[index - 1] if index else None
        return _Run(index * self._hash_tokens, [hashes[index]], parent_hash, ())

    def _publish(self, entry: _Announced) -> None:
        if blocks := _hold(self._block_holders, entry, entry.blocks, self._block_tokens):
            self._store(blocks, self._block_tokens, self._attention_group, entry.lora)
        if state := _hold(self._state_holders, entry, entry.state, self._hash_tokens):
            for group in self._state_groups:
                self._store(state, self._hash_tokens, group, entry.lora)

    def _store(self, run: _Run, size: int, group: int | None, lora: Any) -> None:
        stop, ahead = len(run.hashes) * size, self._hashed_lookahead_tokens
        event = BlockStored(
            block_hashes=_on_the_wire(run.hashes),
            parent_block_hash=run.parent_hash and maybe_convert_block_hash(run.parent_hash),
            token_ids=list(run.tokens[:stop]),
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            medium=MEDIUM_CPU,
            lora_name=lora.name if lora else None,
            group_idx=group,
            # Without it, routers drop a group's events until one of vLLM's own has named its kind.
            kv_cache_spec_kind=None if group is None else self._kinds[group],
        )
        if ahead and run.tokens:
            ends = range(size, stop + 1, size)
            event.lookahead_token_ids = [list(run.tokens[end : end + ahead]) for end in ends]
        self._events.append(event)


_Holders = dict[bytes, list[_Announced]]


def _hold(holders: _Holders, entry: _Announced, run: _Run | None, size: int) -> _Run | None:
    """Make `entry` a holder of `run`. Returns the end of the run that had no holder before."""
    if run is None:
        return None
    known = sum(each in holders for each in run.hashes)
    for each in run.hashes:
        holders.setdefault(each, []).append(entry)
    if known == len(run.hashes):
        return None
    parent_hash, skipped = run.hashes[known - 1] if known else run.parent_hash, known * size
    return _Run(run.start + skipped, run.hashes[known:], parent_hash, run.tokens[skipped:])


def _let_go(holders: _Holders, entry: _Announced, run: _Run | None) -> list[bytes]:
    """The hashes of `run` whose last holder was `entry`, the deepest first."""
    released = []
    for each in reversed(run.hashes if run else ()):
        holders[each].remove(entry)
        if not holders[each]:
            del holders[each]
            released.append(each)
    return released


def _on_the_wire(hashes: list[bytes]) -> list[Any]:
    return [maybe_convert_block_hash(each) for each in hashes]


def _is_named_by_tokens(request: VllmRequest) -> bool:
    """False where token ids alone do not identify its KV. A salt must also stay secret."""
    return not (request.cache_salt or request.mm_features or request.prompt_embeds is not None)
