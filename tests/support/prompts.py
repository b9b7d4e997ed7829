"""Prompts at pool level. An object's bytes follow from its key, so any process can check them."""

from dataclasses import dataclass

from blake3 import blake3

from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.queries import Find, Match
from vllm_kvplug.rpc.protocol import Commit, Missing, Pin, Release, Reserve

CHUNK_TOKENS = 16
STATE_BYTES = 150_000
# Attention that two ranks replicate, then a state for each rank.
HYBRID = Scope(
    "hybrid", CHUNK_TOKENS, (Part("mla", 20_000), Part("state 0", 0), Part("state 1", 0)), True
)
DENSE = Scope("dense", CHUNK_TOKENS, (Part("heads 0", 7_000), Part("heads 1", 7_000)), False)


@dataclass(frozen=True)
class Prompt:
    scope: Scope
    chain: list
    point: Point | None

    @classmethod
    def of(cls, tokens, scope=HYBRID, kind=PointKind.END):
        """Its chunks, and a resume point at its end if the scope needs one."""
        chain = Chain(derive_key("root"), list(tokens), scope.chunk_tokens)
        end, tail = len(tokens), len(tokens) % scope.chunk_tokens
        part_bytes = tuple(
            part.chunk_bytes * tail // scope.chunk_tokens if part.chunk_bytes else STATE_BYTES
            for part in scope.parts
        )
        point = Point(chain.point_key(end), end, kind, part_bytes) if scope.needs_point else None
        return cls(scope, chain.keys(end), point)

    @classmethod
    def numbered(cls, number, chunks=4, scope=HYBRID, **more):
        """Prompts of one number share their chunks, and no others do."""
        return cls.of([number] * (chunks * scope.chunk_tokens + 5), scope, **more)

    def reserve(self, parts=None, skip_chunks=0):
        points = [self.point] if self.point else []
        return Reserve(self.chain, skip_chunks, points, self._parts(parts))

    def pin(self, parts=None, **more):
        return Pin(self.chain, 0, self.point and self.point.key, self._parts(parts), **more)

    def write(self, view, granted):
        for slot, payload in self._payloads(granted):
            for extent in slot.extents:
                start, length = extent.offset_bytes, extent.length_bytes
                view[start : start + length], payload = payload[:length], payload[length:]

    def is_right(self, view, granted, skip_bytes=0):
        return all(
            b"".join(view[e.offset_bytes :][: e.length_bytes] for e in slot.extents)[skip_bytes:]
            == payload[skip_bytes:]
            for slot, payload in self._payloads(granted)
        )

    def store(self, client, parts=None):
        granted = client.call(self.reserve(parts))
        self.write(client.memory.view, granted)
        client.call(Commit(granted.lease))

    def load(self, client):
        """Whether it is there. Wrong bytes fail an assertion."""
        granted = client.call(self.pin())
        if isinstance(granted, Missing):
            return False
        right = self.is_right(client.memory.view, granted)
        client.call(Release(granted.lease))
        assert right, "wrong bytes"
        assert {slot.index for slot in granted.chunks} == self._chunks_with_bytes()
        return True

    def found(self, ask):
        """Its resident chunks, and whether its resume point is resident."""
        chunks = ask(Match(self.chain)).resident_chunks
        return chunks, bool(self.point and ask(Find([self.point.key])).resident)

    def _parts(self, parts):
        return list(range(len(self.scope.parts))) if parts is None else parts

    def _chunks_with_bytes(self):
        stored = any(part.chunk_bytes for part in self.scope.parts)
        return set(range(1, len(self.chain))) if stored else set()

    def _payloads(self, granted):
        for slot in granted.chunks:
            size_bytes = self.scope.parts[slot.part].chunk_bytes
            yield slot, self._payload(self.chain[slot.index], slot.part, size_bytes)
        for slot in granted.points:
            yield slot, self._payload(self.point.key, slot.part, self.point.part_bytes[slot.part])

    def _payload(self, key, part, size_bytes):
        return blake3(key + self.scope.parts[part].label.encode()).digest(size_bytes)
