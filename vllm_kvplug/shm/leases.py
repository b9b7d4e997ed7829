"""A lease keeps entries in place while someone reads or writes their slots."""

from collections.abc import Container, Iterable
from typing import Self

from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import Slot


class Lease:
    """A *pin* (to read) or a *reservation* (to write), of an engine, a peer or a tier.

    It holds its entries, and so their ancestors, until `commit` or `release`.
    """

    def __init__(self, pool: Pool) -> None:
        self.chunks: list[Slot] = []
        self.points: list[Slot] = []
        self.writes: list[tuple[Entry, int]] = []
        """The entries being written, each with a bit for every part that is reserved."""
        self.is_reservation = False
        self.held: list[Entry] = []
        self.pinned_slots = 0
        self._pool = pool

    @classmethod
    def pin(cls, pool: Pool, entries: Iterable[Entry], slots: int) -> Self:
        """Keep resident entries, of which `slots` slots will be read."""
        lease = cls(pool)
        for entry in entries:
            lease.hold(entry)
        lease.pinned_slots = slots
        pool.pinned_slots += slots
        return lease

    def hold(self, entry: Entry) -> Entry:
        self._pool.hold(entry)
        self._pool.quarantine.leases.add(self)
        self.held.append(entry)
        return entry

    def claim(self, entry: Entry, part_bits: int) -> None:
        """Reserve parts of a held entry that nobody has committed or reserved."""
        self.is_reservation = True
        entry.writing |= part_bits
        self.writes.append((entry, part_bits))
        self._pool.reserved_slots += part_bits.bit_count()

    def commit(self, failed: Container[Entry] = ()) -> None:
        """End the lease. Its slots become readable, except those of the `failed` entries."""
        self._end(failed)

    def release(self) -> None:
        """End the lease, and give up any slots that it reserved."""
        self._end(failed={entry for entry, _ in self.writes})

    def _end(self, failed: Container[Entry]) -> None:
        pool, writes, self.writes = self._pool, self.writes, []
        for entry, part_bits in writes:
            entry.writing &= ~part_bits
            pool.reserved_slots -= part_bits.bit_count()
            if entry in failed:
                pool.doom(entry)
            else:
                pool.commit(entry, part_bits)
        pool.pinned_slots -= self.pinned_slots
        self.pinned_slots = 0
        while self.held:
            pool.release(self.held.pop())
        pool.quarantine.end(self)
