"""Finds memory for a new entry's slots, and evicts only as much as that takes."""

from collections.abc import Callable

from vllm_kvplug.prefix.entries import MAX_KEYS
from vllm_kvplug.shm.allocator import MAX_EXTENTS, Allocator
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.slots import Extents

Evict = Callable[[], bool]
"""Frees one entry. False if none may go."""

_POOL_BYTES_PER_EMPTY_ENTRY = 1 << 16
"""An entry with no bytes still costs index memory. This keeps that under 1% of the pool's size."""


class Room:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._spare_empty_entries = max(
            2 * MAX_KEYS, allocator.size_bytes // _POOL_BYTES_PER_EMPTY_ENTRY
        )

    def for_entry(
        self, part_bytes: tuple[int, ...], size_bytes: int, evict: Evict
    ) -> tuple[Extents, ...] | None:
        """A slot for every part, or none. `size_bytes` is the memory that they will occupy."""
        allocator = self._allocator
        if not size_bytes:
            while not self._spare_empty_entries:
                if not evict():
                    return None
            self._spare_empty_entries -= 1
        while allocator.free_bytes < size_bytes:
            if not evict():
                return None
        slots: tuple[Extents, ...] = ()
        try:
            for payload_bytes in part_bytes:
                extents = allocator.allocate(payload_bytes)
                if extents is None and (extents := self.for_slot(payload_bytes, evict)) is None:
                    return None
                slots += (extents,)
            return slots
        finally:
            if len(slots) < len(part_bytes):
                for slot in slots:
                    allocator.free(slot)

    def for_slot(self, payload_bytes: int, evict: Evict) -> Extents | None:
        """Evict until the slot fits in a few extents. If holes stay small, scatter it over many.

        Victims are chosen by worth and not by address. So among small entries, waiting for large
        holes could empty most of the pool.
        """
        allocator = self._allocator
        slack_bytes = min(payload_bytes, allocator.size_bytes // 16)
        while (extents := allocator.allocate(payload_bytes)) is None:
            has_room = allocator.free_bytes >= payload_bytes + slack_bytes
            if not has_room and evict():
                continue
            if (extents := allocator.allocate(payload_bytes, MAX_EXTENTS)) or not has_room:
                break
            slack_bytes = 2 * (allocator.free_bytes - payload_bytes) + 1
        return extents

    def count_adopted(self, entry: Entry) -> None:
        if not entry.size_bytes:
            self._spare_empty_entries = max(self._spare_empty_entries - 1, 0)

    def free(self, entry: Entry) -> None:
        for slot in entry.slots:
            self._allocator.free(slot)
        self._spare_empty_entries += not entry.size_bytes
