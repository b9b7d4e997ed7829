"""Finds chunks and resume points in one tier, in a few rounds of `exists`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from vllm_kvplug.prefix.entries import PointKind, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.coalescer import ExistsCoalescer
from vllm_kvplug.storage.markers import (
    SPANS,
    cell_marker,
    chunk_labels,
    kind_marker,
    next_digit_markers,
    point_labels,
    span_marker,
    spelled_tokens,
)
from vllm_kvplug.storage.tier import RecordId

FAN_OUT = 16
"""Each round narrows a range of chunks by this factor."""
MAX_DESCENTS = 4
MAX_POINTS = 4
"""Only the deepest point that loads is of use, so no more than this many are checked in full."""

Span = tuple[int, int]
"""A depth, and a number of chunks from there."""


class TierSearch:
    """Its findings grow as it runs, and are valid whenever it is cancelled."""

    def __init__(self, coalescer: ExistsCoalescer, scope: Scope) -> None:
        self.chunks = 0
        self.depths: list[int] = []
        self.cells: list[int] = []
        self.positions: list[int] = []
        self.kinds: dict[int, PointKind] = {}
        self._coalescer, self._scope = coalescer, scope
        self._known: dict[RecordId, bool] = {}

    async def find_chunks(self, chain: Sequence[Key], known_chunks: int, first_depth: int) -> None:
        """Sets `chunks`, and `depths` to the deepest of them that have resume points.

        Chunks are written shallowest first and part by part, so this bisects on the last part. It
        can step over a hole, where the load will then stop.
        """
        label, last = chunk_labels(self._scope)[-1], len(chain) - 1
        self.chunks, absent = min(known_chunks, last), last + 1
        # Most prompts have nothing more in the tier, or all but their last few chunks.
        probes = {self.chunks + 1, *(absent - (1 << bit) for bit in range(last.bit_length()))}
        # If no chunk is found, these markers are needed next. Asking now saves a miss one round.
        markers = _markers(chain, self._spans(first_depth))
        while depths := sorted(depth for depth in probes if self.chunks < depth < absent):
            await self._ask([*(RecordId(chain[depth], label) for depth in depths), *markers])
            for depth in depths:
                if not self._known[RecordId(chain[depth], label)]:
                    absent = depth
                    break
                self.chunks = depth
            probes = set(range(self.chunks, absent, -(-(absent - self.chunks) // FAN_OUT)))
        await self._find_depths(chain, first_depth)

    async def find_cells(self, cells: Sequence[Key], chunks: Mapping[int, Key]) -> None:
        """Sets `cells`, and the `positions` that version 1 markers spell under `chunks`."""
        size = self._scope.chunk_tokens
        level = {span_marker(key, 1): depth for depth, key in chunks.items()}
        first_digits = (digit for top in level for digit in next_digit_markers(top, size))
        await self._ask([*map(cell_marker, cells), *first_digits])
        self.cells = [index for index, key in enumerate(cells) if self._known[cell_marker(key)]]
        while below := {
            digit: depth for top, depth in level.items() for digit in next_digit_markers(top, size)
        }:
            await self._ask(below)
            level = {marker: depth for marker, depth in below.items() if self._known[marker]}
        self.positions = [depth * size + spelled_tokens(marker) for marker, depth in level.items()]

    async def find_points(self, keys: Sequence[Key], may_be_spread: bool = False) -> None:
        """Sets the `kinds` of the points that are there, by their index in `keys`."""
        labels = point_labels(self._scope)[-1 if may_be_spread else 0 :]
        await self._ask(RecordId(key, labels[-1]) for key in keys)
        likely = [(i, key) for i, key in enumerate(keys) if self._known[RecordId(key, labels[-1])]]
        del likely[MAX_POINTS:]
        await self._ask(
            [RecordId(key, label) for _, key in likely for label in labels]
            + [kind_marker(key, kind) for _, key in likely for kind in PointKind]
        )
        for index, key in likely:
            if all(self._known[RecordId(key, label)] for label in labels):
                marked = (kind for kind in PointKind if self._known[kind_marker(key, kind)])
                self.kinds[index] = next(marked, PointKind.BOUNDARY)

    async def _find_depths(self, chain: Sequence[Key], first_depth: int) -> None:
        spans = self._spans(first_depth)
        for _ in range(1 + MAX_DESCENTS):
            await self._ask(_markers(chain, spans))
            spans = [(d, n) for d, n in spans if d + n > first_depth and self._has(chain[d], n)]
            self.depths = [depth for depth, _ in takewhile(lambda span: span[1] == 1, spans)]
            if self.depths or not spans:
                return
            depth, chunks = spans[0]
            spans[:1] = _split(depth, depth + chunks, chunks // FAN_OUT)

    def _spans(self, first_depth: int) -> list[Span]:
        """Cover the stored chunks, deepest first: single chunks, then ever longer spans."""
        stop, spans = self.chunks + 1, list[Span]()
        if not self._scope.needs_point:
            first_depth = max(first_depth, self.chunks)
        for chunks, longer in zip(SPANS, (*SPANS[1:], stop + 1), strict=True):
            start = max(stop // longer - 1, 0) * longer
            spans += _split(start, stop, chunks)
            stop = start
        # Version 1 marked only single chunks. Its system prompts' points lie near the start.
        spans += _split(0, min(FAN_OUT, self.chunks + 1), 1)
        return [(d, n) for d, n in dict.fromkeys(spans) if d + n > first_depth]

    def _has(self, chunk: Key, span: int) -> bool:
        return self._known[span_marker(chunk, span)]

    async def _ask(self, ids: Iterable[RecordId]) -> None:
        self._known |= await self._coalescer.exists([id for id in ids if id not in self._known])


def _split(start: int, stop: int, chunks: int) -> Iterator[Span]:
    return ((depth, chunks) for depth in reversed(range(start, stop, chunks)))


def _markers(chain: Sequence[Key], spans: Iterable[Span]) -> list[RecordId]:
    return [span_marker(chain[depth], chunks) for depth, chunks in spans]
