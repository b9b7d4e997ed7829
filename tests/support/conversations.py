"""An engine's side of a pool with no engine: stores and resumes prompts of made-up bytes."""

import random

from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.queries import Fetch, Find, Match
from vllm_kvplug.rpc.protocol import Commit, Pin, Release, Reserve

CHUNK_TOKENS = 320
STATE_BYTES = 70_000


def scope_of(chunk_bytes=20_000, local=(True, True, True, True), needs_point=True):
    """Two ranks, each with attention and a state."""
    labels = ["attention 0", "state 0", "attention 1", "state 1"]
    parts = map(Part, labels, [chunk_bytes, 0] * 2, local)
    return Scope("made up", CHUNK_TOKENS, tuple(parts), needs_point)


def prompt(seed, tokens):
    return random.Random(seed).choices(range(50_000), k=tokens)


class Talker:
    """`call` sends a request to a pool and returns its reply; `view` is that pool's memory."""

    def __init__(self, call, view, scope, wait_s=60.0):
        self.call, self.view, self.scope, self.wait_s = call, view, scope, wait_s
        self.parts = [index for index, part in enumerate(scope.parts) if part.local]
        self.kind = self.tier = None

    @classmethod
    def of(cls, pool, scope=None, **settings):
        client = pool.client(scope := scope or scope_of(), **settings)
        return cls(client.call, client.memory.view, scope)

    def store(self, tokens, points=()):
        """Store the chunks of `tokens`, and `points`, which maps positions to kinds."""
        chain = self.chain(tokens)
        keys = chain.keys(len(tokens))
        points = [self.point(chain, position, kind) for position, kind in dict(points).items()]
        granted = self.call(Reserve(keys, 0, points, self.parts))
        for key, slot in self._keyed(granted, keys, [point.key for point in points]):
            data = self._bytes(key, slot)
            for extent in slot.extents:
                start, size = extent.offset_bytes, extent.length_bytes
                self.view[start : start + size], data = data[:size], data[size:]
        self.call(Commit(granted.lease))

    def resume(self, tokens):
        """The deepest position at which `tokens` can go on. Its bytes are checked."""
        chain = self.chain(tokens)
        matched = self.call(Match(chain.keys(len(tokens)), self.wait_s))
        positions = sorted((p for p in matched.positions if p <= len(tokens)), reverse=True)
        found = self.call(Find([chain.point_key(p) for p in positions], self.wait_s))
        for index, kind in zip(found.stored, found.kinds, strict=True):
            point, keys = self.point(chain, positions[index], kind), chain.keys(positions[index])
            fetched = self.call(Fetch(keys, point, self.wait_s))
            if fetched.point_resident and fetched.resident_chunks == len(keys) - 1:
                self.kind, self.tier = kind, fetched.tier
                self._check(keys, point.key)
                return point.position
        if self.scope.needs_point:
            return 0
        keys = chain.keys(matched.stored_chunks * CHUNK_TOKENS)
        if chunks := self.call(Fetch(keys, None, self.wait_s)).resident_chunks:
            self._check(keys[: chunks + 1], None)
        return chunks * CHUNK_TOKENS

    def chain(self, tokens):
        return Chain(derive_key("made up"), tokens, CHUNK_TOKENS)

    def point(self, chain, position, kind=PointKind.END):
        tail_tokens = position % CHUNK_TOKENS
        sizes = (part.chunk_bytes * tail_tokens // CHUNK_TOKENS for part in self.scope.parts[::2])
        part_bytes = tuple(size for tail in sizes for size in (tail, STATE_BYTES))
        return Point(chain.point_key(position), position, kind, part_bytes)

    def _check(self, keys, point_key):
        granted = self.call(Pin(keys, 0, point_key, self.parts))
        assert granted.chunks or granted.points
        for key, slot in self._keyed(granted, keys, [point_key]):
            pieces = (self.view[e.offset_bytes :][: e.length_bytes] for e in slot.extents)
            assert b"".join(pieces) == self._bytes(key, slot)
        self.call(Release(granted.lease))

    def _keyed(self, granted, chunk_keys, point_keys):
        yield from ((chunk_keys[slot.index], slot) for slot in granted.chunks)
        yield from ((point_keys[slot.index], slot) for slot in granted.points)

    def _bytes(self, key, slot):
        size_bytes = sum(extent.length_bytes for extent in slot.extents)
        return random.Random(key + bytes([slot.part])).randbytes(size_bytes)


def drained(stats):
    """Whether a pool's tiers have been given all that it stored."""
    return not any(tier["pending_writes"] for tier in stats.tiers.values())
