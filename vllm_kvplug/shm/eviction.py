"""Which leaf to evict next."""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.reuse import TICKS_PER_TURNOVER, Cohort, Curve, Evidence, Ghosts

MAX_USES = 2
"""Chunks fall into three classes: never reused, reused once, and reused more often."""
GRACE_TICKS = 2
"""How long a hybrid's chunk is kept with no resume point, since a prefill may be making one."""


class Policy(ABC):
    """Orders a pool's evictable leaves. It keeps its state in `Entry`'s last fields."""

    @abstractmethod
    def add(self, entry: Entry) -> None:
        """A chunk or resume point was made, with all its slots."""

    @abstractmethod
    def touch(self, path: Sequence[Entry]) -> None:
        """A lookup found these: a root and its chunks, or one resume point."""

    @abstractmethod
    def hit(self, entry: Entry) -> None:
        """A load ends at this entry. Called once a load, however many ranks share it."""

    @abstractmethod
    def offer(self, entry: Entry) -> None:
        """The entry has become evictable, perhaps not for the first time.

        Nothing says when it stops being so: `pop` checks `Entry.evictable`.
        """

    @abstractmethod
    def pop(self) -> Entry | None:
        """The evictable entry to lose first. The pool evicts it."""

    @abstractmethod
    def remove(self, entry: Entry) -> None:
        """A leaf is about to go: it was popped, or it is doomed."""

    @abstractmethod
    def compact(self) -> None:
        """Forget the queued entries that are gone. A pool that never fills never pops them."""


class LeastRecentlyUsed(Policy):
    """Only the deepest entry of a use is stamped; a parent inherits from its evicted children."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._heap: list[tuple[float, int, Entry]] = []

    def add(self, entry: Entry) -> None:
        entry.priority = next(self._clock)

    def touch(self, path: Sequence[Entry]) -> None:
        path[-1].priority = next(self._clock)

    def hit(self, entry: Entry) -> None:
        entry.priority = next(self._clock)

    def offer(self, entry: Entry) -> None:
        if not entry.queued:
            entry.queued = True
            heapq.heappush(self._heap, (entry.priority, next(self._clock), entry))

    def pop(self) -> Entry | None:
        while self._heap:
            priority, _, entry = heapq.heappop(self._heap)
            entry.queued = False
            if not entry.evictable:
                continue
            if priority == entry.priority:
                if entry.parent is not None:
                    entry.parent.priority = max(entry.parent.priority, priority)
                return entry
            self.offer(entry)
        return None

    def remove(self, entry: Entry) -> None:
        pass

    def compact(self) -> None:
        self._heap = sorted(item for item in self._heap if item[-1].parent is not None)


Bucket = tuple[Curve, float]
"""Leaves with the same reuse curve and attention share. Among them, the oldest is evicted first."""


class Standing(Struct, frozen=True, array_like=True, gc=False):
    """What `HitDensity` knows of one entry."""

    priority: float
    tick: int
    uses: int
    kind: PointKind | None
    """Of a resume point that has not hit yet."""


class Learned(Struct):
    """What `HitDensity` knows of the workload, apart from its ghosts."""

    now: int
    clock: int
    chunks: list[Evidence]
    points: list[tuple[PointKind | None, int, Evidence]]


class HitDensity(Policy):
    """Evicts the leaf that is expected to save the least prefill per byte and tick.

    A leaf's worth is the hit rate of its class at its age, which `reuse` learns, times the share of
    its chain's bytes that are attention. Chunks are classed by how often they were reused. A resume
    point takes its chunk's class, split by the point's kind until its first hit.
    """

    def __init__(self, pool_bytes: int) -> None:
        self._tick_bytes = pool_bytes / TICKS_PER_TURNOVER
        self._stored_in_tick_bytes = 0
        self._now = 0
        self._clock = itertools.count(1)
        self._chunk_curves = [Curve(uses) for uses in range(MAX_USES + 1)]
        self._point_curves: dict[tuple[PointKind | None, int], Curve] = {}
        self._ghosts = Ghosts()
        self._entries = 0
        self._buckets: dict[Bucket, list[tuple[float, int, int, Entry]]] = {}
        # Chunks that have lost their last resume point. They cannot hit, so they go next.
        self._orphans: list[tuple[float, Entry]] = []

    def add(self, entry: Entry) -> None:
        self._entries += 1
        self._pass_time(entry.size_bytes)
        entry.priority = next(self._clock)
        if entry.point:
            entry.cohort = self._point_curve(entry, entry.point.kind).join(self._now)
        elif (ghost := self._ghosts.take(entry.key)) is not None:
            self._use_again(entry, ghost)
        else:
            entry.cohort = self._chunk_curves[0].join(self._now)

    def touch(self, path: Sequence[Entry]) -> None:
        stamp = next(self._clock)
        for entry in path:
            entry.priority = stamp
            # Uses within a tick are one use: an engine repeats a waiting request's lookup.
            if entry.cohort is not None and entry.cohort.tick != self._now:
                self._use_again(entry, entry.cohort)

    def hit(self, entry: Entry) -> None:
        self.touch([entry])

    def offer(self, entry: Entry) -> None:
        if entry.queued or entry.cohort is None or self._is_next_orphan(entry):
            return
        entry.queued = True
        bucket = self._buckets.setdefault((entry.cohort.curve, _attention_share(entry)), [])
        heapq.heappush(bucket, (entry.priority, next(self._clock), entry.cohort.tick, entry))

    def pop(self) -> Entry | None:
        while self._orphans or self._buckets:
            priority, entry = self._orphans.pop() if self._orphans else self._pop_least_worth()
            if entry.evictable:
                if priority == entry.priority:
                    return entry
                self.offer(entry)
        return None

    def remove(self, entry: Entry) -> None:
        cohort, parent = entry.cohort, entry.parent
        if cohort is None or parent is None:
            return
        if entry.point or entry.doomed:
            cohort.leave()
        else:
            self._ghosts.put(entry.key, cohort, self._entries)
        self._entries -= 1
        if entry.tree.scope.needs_point and not entry.doomed and parent.cohort is not None:
            wanted = parent.priority > entry.priority and self._in_grace(parent.cohort.tick)
            if not wanted:
                parent.priority = max(parent.priority, entry.priority)
                self._orphans.append((parent.priority, parent))

    def compact(self) -> None:
        for bucket, heap in list(self._buckets.items()):
            heap[:] = sorted(item for item in heap if item[-1].parent is not None)
            if not heap:
                del self._buckets[bucket]

    def standing(self, entry: Entry) -> Standing:
        assert entry.cohort is not None
        curve, kind = entry.cohort.curve, entry.point.kind if entry.point else None
        is_unhit = kind is not None and curve is self._point_curves.get((kind, curve.uses))
        return Standing(entry.priority, entry.cohort.tick, curve.uses, kind if is_unhit else None)

    def adopt(self, entry: Entry, standing: Standing) -> None:
        """In place of `add`, for an entry that a restart brings in."""
        uses = standing.uses
        curve = self._curve_of(standing.kind, uses) if entry.point else self._chunk_curves[uses]
        entry.priority, entry.cohort = standing.priority, curve.join(standing.tick)
        self._entries += 1

    def learned(self) -> Learned:
        chunks = [curve.evidence() for curve in self._chunk_curves]
        points = [(*name, curve.evidence()) for name, curve in self._point_curves.items()]
        return Learned(self._now, next(self._clock), chunks, points)

    def resume(self, learned: Learned) -> None:
        """Call after the last `adopt`."""
        self._now = learned.now
        # Past this policy's own stamps too, which must stay unique within a bucket.
        self._clock = itertools.count(max(learned.clock, next(self._clock)))
        for curve, evidence in zip(self._chunk_curves, learned.chunks, strict=True):
            curve.resume(evidence)
        for kind, uses, evidence in learned.points:
            self._curve_of(kind, uses).resume(evidence)

    def _is_next_orphan(self, entry: Entry) -> bool:
        return bool(self._orphans) and self._orphans[-1] == (entry.priority, entry)

    def _pop_least_worth(self) -> tuple[float, Entry]:
        bucket = min(self._buckets, key=self._rank)
        priority, _, _, entry = heapq.heappop(self._buckets[bucket])
        if not self._buckets[bucket]:
            del self._buckets[bucket]
        entry.queued = False
        return priority, entry

    def _rank(self, bucket: Bucket) -> tuple[float, float]:
        curve, share = bucket
        priority, _, tick, _ = self._buckets[bucket][0]
        worth = curve.best_rate(self._now - tick)
        return worth * (share or self._in_grace(tick)), priority

    def _in_grace(self, tick: int) -> bool:
        return self._now - tick < GRACE_TICKS

    def _use_again(self, entry: Entry, cohort: Cohort) -> None:
        cohort.leave(used_at=self._now)
        if entry.point:
            curve = self._point_curve(entry, None)
        else:
            curve = self._chunk_curves[min(cohort.curve.uses + 1, MAX_USES)]
        entry.cohort = curve.join(self._now)

    def _point_curve(self, point: Entry, kind: PointKind | None) -> Curve:
        chunk = point.parent.cohort if point.parent is not None else None
        return self._curve_of(kind, chunk.curve.uses if chunk is not None else 0)

    def _curve_of(self, kind: PointKind | None, uses: int) -> Curve:
        if (kind, uses) not in self._point_curves:
            self._point_curves[kind, uses] = Curve(uses, prior=self._chunk_curves[uses])
        return self._point_curves[kind, uses]

    def _pass_time(self, stored_bytes: int) -> None:
        if self._stored_in_tick_bytes >= self._tick_bytes:
            self._stored_in_tick_bytes = 0
            self._now += 1
            for curve in (*self._chunk_curves, *self._point_curves.values()):
                curve.advance(self._now)
        self._stored_in_tick_bytes += stored_bytes


def _attention_share(leaf: Entry) -> float:
    """The share of a hit at `leaf` that is attention KV, as a power of √2. 0 if no hit ends there.

    A state or window costs the same for any prefix, so a short prefix saves less per byte.
    """
    scope = leaf.tree.scope
    if not leaf.point:
        return float(not scope.needs_point)
    chunk_bytes = sum(leaf.tree.chunk_bytes)
    if not (scope.needs_point and chunk_bytes and leaf.position):
        return 1.0
    attention_bytes = chunk_bytes * leaf.position / scope.chunk_tokens
    share = attention_bytes / max(chunk_bytes * leaf.depth + leaf.size_bytes, attention_bytes)
    return math.exp2(round(2 * math.log2(share)) / 2)
