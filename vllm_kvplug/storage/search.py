"""Finding chunks and resume points in one tier, in a few rounds of `exists`."""

from collections.abc import Sequence

from vllm_kvplug.prefix.entries import PointKind, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.markers import (
    ANY_POINT,
    chunk_labels,
    kind_marker,
    markers_below,
    point_labels,
    spelled,
)
from vllm_kvplug.storage.tier import RecordId

_IDS_PER_ASK = 1024
_FIRST_DEPTHS = 16
_GROWTH = 16
_DEEPEST = 8
"""Of the chunks that have points, and of the points that fit, only so many are looked into.
A long conversation leaves hundreds, and only the deepest that works is of use."""


class TierSearch:
    """Its findings grow as it runs, and are right whenever it is cancelled."""

    def __init__(self, tier: AsyncTier, scope: Scope) -> None:
        self.chunks = 0
        self.positions: list[int] = []
        self.kinds: dict[int, PointKind] = {}
        self._tier = tier
        self._scope = scope
        self._known: dict[RecordId, bool] = {}

    async def match(self, chain: Sequence[Key], resident_chunks: int) -> None:
        """Find how far `chain` goes on past its resident part, and the points that hang off it."""
        self.chunks = resident_chunks
        labels = chunk_labels(self._scope)
        # All that a lookup with nothing in the tier needs to know, in one round.
        await self._ask(
            [RecordId(key, label) for key in chain[self.chunks + 1 :][:1] for label in labels]
            + [RecordId(chain[depth], ANY_POINT) for depth in self._depths()[:_FIRST_DEPTHS]]
        )
        span = 1
        while keys := chain[self.chunks + 1 : self.chunks + 1 + span]:
            await self._ask([RecordId(key, label) for key in keys for label in labels])
            whole = [self._has(key, labels) for key in keys]
            self.chunks += [*whole, False].index(False)
            if not all(whole):
                break
            span = min(span * _GROWTH, _IDS_PER_ASK)
        await self._spell(chain, await self._depths_with_points(chain))

    async def find(self, keys: Sequence[Key]) -> None:
        """Find the kinds of the points that are there, by their index in `keys`."""
        labels = point_labels(self._scope)
        await self._ask([RecordId(key, label) for key in keys for label in labels[:1]])
        likely = [(i, key) for i, key in enumerate(keys) if self._has(key, labels[:1])][:_DEEPEST]
        await self._ask(
            [RecordId(key, label) for _, key in likely for label in labels]
            + [kind_marker(key, kind) for _, key in likely for kind in PointKind]
        )
        for index, key in likely:
            if self._has(key, labels):
                marked = (kind for kind in PointKind if self._known[kind_marker(key, kind)])
                self.kinds[index] = next(marked, PointKind.BOUNDARY)

    def _depths(self) -> range:
        """Where a point could be of use, deepest first."""
        return range(self.chunks, -1 if self._scope.needs_point else self.chunks - 1, -1)

    async def _depths_with_points(self, chain: Sequence[Key]) -> list[int]:
        found: list[int] = []
        depths, span = self._depths(), _FIRST_DEPTHS
        while depths and len(found) < _DEEPEST:
            await self._ask([RecordId(chain[depth], ANY_POINT) for depth in depths[:span]])
            found += [depth for depth in depths[:span] if self._has(chain[depth], [ANY_POINT])]
            depths, span = depths[span:], span * _GROWTH
        return found[:_DEEPEST]

    async def _spell(self, chain: Sequence[Key], depths: Sequence[int]) -> None:
        """Walk down the tries at `depths`, one digit a round."""
        chunk_tokens = self._scope.chunk_tokens
        level = {RecordId(chain[depth], ANY_POINT): depth for depth in depths}
        while below := {
            child: depth
            for top, depth in level.items()
            for child in markers_below(top, chunk_tokens)
        }:
            await self._ask(list(below))
            level = {marker: depth for marker, depth in below.items() if self._known[marker]}
        self.positions = [depth * chunk_tokens + spelled(marker) for marker, depth in level.items()]

    async def _ask(self, ids: Sequence[RecordId]) -> None:
        unknown = [id for id in ids if id not in self._known]
        for start in range(0, len(unknown), _IDS_PER_ASK):
            batch = unknown[start : start + _IDS_PER_ASK]
            self._known.update(zip(batch, await self._tier.exists(batch), strict=True))

    def _has(self, key: Key, labels: Sequence[str]) -> bool:
        return all(self._known[RecordId(key, label)] for label in labels)
