"""Hands out the pool's pages. It deals in offsets and never touches the memory."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from itertools import pairwise

from vllm_kvplug.shm.memory import PAGE_BYTES, SEGMENT_BYTES
from vllm_kvplug.shm.slots import HEADER_BYTES, Extent, Extents, slot_bytes

FEW_EXTENTS = 32
"""A slot with no more than this many extents copies as fast as a contiguous one."""
MAX_EXTENTS = 16_384


class Allocator:
    """Takes the smallest hole that fits. If none does, a slot is split over the largest holes."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = self.free_bytes = size_bytes - size_bytes % PAGE_BYTES
        self.limit_bytes = self.size_bytes
        """No page from this offset on is handed out. `size_bytes` counts those still in use."""
        self._holes: list[tuple[int, int]] = []  # (length, start), sorted
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._unopened = _segments(0, self.size_bytes)[::-1]
        """Free segments, lowest last. They are opened in the order in which they are backed."""

    def allocate(self, payload_bytes: int, max_extents: int = FEW_EXTENTS) -> Extents | None:
        needed = slot_bytes(payload_bytes)
        holes = self._holes
        if not needed:
            return ()
        if needed > self.free_bytes:
            return None
        if self._unopened and not (holes and holes[-1][0] >= needed):
            for _ in range(min(-(-needed // SEGMENT_BYTES), len(self._unopened))):
                self._add_hole(*self._unopened.pop())
        if holes[-1][0] < needed and sum(hole[0] for hole in holes[-max_extents:]) < needed:
            return None
        self.free_bytes -= needed
        extents = []
        header = HEADER_BYTES
        while needed:
            length, start = holes.pop(bisect_left(holes, (needed, 0), hi=len(holes) - 1))
            del self._stop_of[start], self._start_of[start + length]
            if length > needed:
                self._add_hole(start + needed, start + length)
                length = needed
            extents.append(Extent(start + header, min(payload_bytes, length - header)))
            payload_bytes -= length - header
            needed -= length
            header = 0
        return tuple(extents)

    def claim(self, slots: Iterable[Extents]) -> None:
        """Take the very pages that another allocator gave these slots. They must all be free."""
        spans = sorted((_pages_of(extent) for slot in slots for extent in slot), reverse=True)
        while spans and self._unopened and self._unopened[-1][0] < spans[0][1]:
            self._add_hole(*self._unopened.pop())
        # From the top down, so that what is left of a hole keeps its start.
        holes = sorted(self._stop_of) if spans else []
        for start, stop in spans:
            hole_start = holes[bisect_right(holes, start) - 1] if holes else 0
            hole_stop = self._stop_of.get(hole_start, 0)
            if not hole_start <= start < stop <= hole_stop:
                raise ValueError(f"the pages from {start:,} to {stop:,} are not free")
            self._remove_hole(hole_start, hole_stop)
            for rest in ((hole_start, start), (stop, hole_stop)):
                if rest[0] < rest[1]:
                    self._add_hole(*rest)
            self.free_bytes -= stop - start

    def free(self, extents: Extents) -> None:
        for extent in extents:
            start, stop = _pages_of(extent)
            if stop > self.limit_bytes:
                self.size_bytes -= stop - max(start, self.limit_bytes)
                if start >= (stop := self.limit_bytes):
                    continue
            self.free_bytes += stop - start
            if start % SEGMENT_BYTES and (before := self._start_of.get(start)) is not None:
                self._remove_hole(before, start)
                start = before
            if stop % SEGMENT_BYTES and (after := self._stop_of.get(stop)) is not None:
                self._remove_hole(stop, after)
                stop = after
            self._add_hole(start, stop)

    def retire(self, offset_bytes: int) -> None:
        """Give up the pages from `offset_bytes` on: the free ones now, the others once freed."""
        self.limit_bytes = min(self.limit_bytes, offset_bytes)
        for start, stop in self._unopened:
            self.size_bytes -= max(stop - max(start, offset_bytes), 0)
            self.free_bytes -= max(stop - max(start, offset_bytes), 0)
        self._unopened = [(a, min(b, offset_bytes)) for a, b in self._unopened if a < offset_bytes]
        for start, stop in list(self._stop_of.items()):
            if stop > offset_bytes:
                self._remove_hole(start, stop)
                if start < offset_bytes:
                    self._add_hole(start, offset_bytes)
                self.size_bytes -= stop - max(start, offset_bytes)
                self.free_bytes -= stop - max(start, offset_bytes)

    def _add_hole(self, start: int, stop: int) -> None:
        insort(self._holes, (stop - start, start))
        self._stop_of[start] = stop
        self._start_of[stop] = start

    def _remove_hole(self, start: int, stop: int) -> None:
        del self._holes[bisect_left(self._holes, (stop - start, start))]
        del self._stop_of[start], self._start_of[stop]


def _pages_of(extent: Extent) -> tuple[int, int]:
    start, stop = extent.offset_bytes, extent.offset_bytes + extent.length_bytes
    return start - start % PAGE_BYTES, stop + -stop % PAGE_BYTES


def _segments(start: int, stop: int) -> list[tuple[int, int]]:
    """The range, cut wherever it crosses into another segment."""
    cuts = range(start - start % SEGMENT_BYTES + SEGMENT_BYTES, stop, SEGMENT_BYTES)
    return list(pairwise([start, *cuts, stop])) if start < stop else []
