"""Which leaf to evict next."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from vllm_kvplug.shm.index import Entry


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
