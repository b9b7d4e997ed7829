"""Slots that belong to no entry any more, but that an open lease may still read or write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from vllm_kvplug.shm.allocator import Allocator
from vllm_kvplug.shm.slots import Extents

if TYPE_CHECKING:
    from vllm_kvplug.shm.leases import Lease


class Quarantine:
    def __init__(self, allocator: Allocator) -> None:
        self.leases: set[Lease] = set()
        """Every open lease of the pool."""
        self._allocator = allocator
        self._waiting: list[tuple[set[Lease], Sequence[Extents]]] = []

    def __iter__(self) -> Iterator[Extents]:
        return (slot for _, slots in self._waiting for slot in slots)

    def add(self, slots: Sequence[Extents]) -> None:
        """Free these once every lease that is open now has ended."""
        self._waiting.append((set(self.leases), slots))
        self._free_due()

    def end(self, lease: Lease) -> None:
        self.leases.discard(lease)
        if self._waiting:
            for leases, _ in self._waiting:
                leases.discard(lease)
            self._free_due()

    def _free_due(self) -> None:
        # A lease that a batch still waits for was also open when each later batch came.
        while self._waiting and not self._waiting[0][0]:
            for slot in self._waiting.pop(0)[1]:
                self._allocator.free(slot)
