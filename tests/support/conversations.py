"""An engine's side of a pool with no engine: stores and resumes prompts of made-up bytes."""

import random
from types import SimpleNamespace

from msgspec.structs import replace

from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.lookup import TierCosts, look_up, run
from vllm_kvplug.prefix.owner import Owner, tenant_of
from vllm_kvplug.prefix.queries import Fetch
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState
from vllm_kvplug.rpc.protocol import Commit, Missing, Pin, Release, Reserve

CHUNK_TOKENS = 320
STATE_BYTES = 70_000
ALWAYS_WORTH_IT = TierCosts(min_gain_tokens=1, prefill_tokens_per_s=0.001)


def scope_of(chunk_bytes=20_000, local=(True, True, True, True), needs_point=True):
    """Two ranks, each with attention and a state."""
    labels = ["attention 0", "state 0", "attention 1", "state 1"]
    parts = map(Part, labels, [chunk_bytes, 0] * 2, local)
    return Scope("made up", CHUNK_TOKENS, tuple(parts), needs_point)


def prompt(seed, tokens):
    return random.Random(seed).choices(range(50_000), k=tokens)


TOKENS = prompt("conversation", 3000)
POINTS = {640: PointKind.BRANCH, 1920: PointKind.BOUNDARY, 2777: PointKind.END}


class Evicted(Exception):
    """Between a lookup and its load."""


class Talker:
    """`call` sends a request to a pool and returns its reply; `view` is that pool's memory."""

    def __init__(self, call, view, scope, wait_s=60.0, salt=None):
        self.salt = salt
        self.call, self.view, self.scope, self.wait_s = call, view, scope, wait_s
        self.parts = [index for index, part in enumerate(scope.parts) if part.local]
        self.kind = self.tier = None
        groups = (FullAttention(CHUNK_TOKENS), RecurrentState(CHUNK_TOKENS))
        self.geometry = Geometry(groups[: 1 + scope.needs_point], CHUNK_TOKENS)

    @classmethod
    def of(cls, pool, scope=None, salt=None, **settings):
        client = pool.client(scope := scope or scope_of(), **settings)
        return cls(client.call, client.memory.view, scope, salt=salt)

    def store(self, tokens, points=()):
        """Store the chunks of `tokens`, and `points`, which maps positions to kinds."""
        chain = self.chain(tokens)
        keys = chain.keys(len(tokens))
        points = [self.point(chain, position, kind) for position, kind in dict(points).items()]
        granted = self.call(Reserve(keys, 0, points, self.parts, Owner(tenant_of(self.salt))))
        for key, slot in self._keyed(granted, keys, [point.key for point in points]):
            data = self._bytes(key, slot)
            for extent in slot.extents:
                start, size = extent.offset_bytes, extent.length_bytes
                self.view[start : start + size], data = data[:size], data[size:]
        self.call(Commit(granted.lease))

    def mark_stored(self, tokens, points):
        """Commit whatever bytes the slots hold. For entries that are never read."""
        keys = self.chain(tokens).keys(len(tokens))
        self.call(Commit(self.call(Reserve(keys, 0, points, self.parts)).lease))

    def resume(self, tokens, costs=ALWAYS_WORTH_IT, limit=None):
        """The deepest position at which `tokens` can go on. Its bytes are checked."""
        chain, schema = (
            self.chain(tokens),
            SimpleNamespace(geometry=self.geometry, point=self.point),
        )
        hit = run(look_up(chain, schema, 0, limit or len(tokens), costs), self._ask)
        self.kind, self.tier = hit.point and hit.point.kind, hit.tier
        if hit.position:
            self._check(chain.keys(hit.position), hit.point and hit.point.key)
        return hit.position

    def _ask(self, query):
        if isinstance(query, Fetch):
            query = replace(query, recompute_s=0.0, tenant=tenant_of(self.salt))
        return self.call(replace(query, wait_s=self.wait_s) if hasattr(query, "wait_s") else query)

    def chain(self, tokens):
        return Chain(derive_key("made up", *filter(None, [self.salt])), tokens, CHUNK_TOKENS)

    def point(self, chain, position, kind=PointKind.END):
        tail_tokens = position % CHUNK_TOKENS
        sizes = (part.chunk_bytes * tail_tokens // CHUNK_TOKENS for part in self.scope.parts[::2])
        part_bytes = tuple(size for tail in sizes for size in (tail, STATE_BYTES))
        cell = chain.cell_key(self.geometry.cell_start(position))
        return Point(chain.point_key(position), position, kind, part_bytes, cell)

    def _check(self, keys, point_key):
        granted = self.call(Pin(keys, 0, point_key, self.parts))
        if isinstance(granted, Missing):
            raise Evicted
        assert granted.chunks or granted.points
        for key, slot in self._keyed(granted, keys, [point_key]):
            pieces = (self.view[e.offset_bytes :][: e.length_bytes] for e in slot.extents)
            assert b"".join(pieces) == self._bytes(key, slot), "wrong bytes"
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
