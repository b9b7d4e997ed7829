"""Empties the top of a running pool's memory, and keeps the entries that are worth most."""

import asyncio
import time

from vllm_kvplug.daemon.restart.export import is_live
from vllm_kvplug.errors import PoolError
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import Extents
from vllm_kvplug.sizes import format_size

PATIENCE_S = 45.0
"""For the leases that are in the way. The longest in normal use is a prefill's, of 30 s."""
_SLICE_S = 0.005
"""After working this long, it lets the pool answer requests."""


async def vacate(pool: Pool, view: memoryview, from_bytes: int) -> None:
    """Return once no slot lies past `from_bytes`. The pool stays that small even if this fails."""
    allocator, slices = pool.allocator, _Slices()
    pool.shrink_to(from_bytes)
    limit_bytes = allocator.limit_bytes
    while allocator.size_bytes - allocator.free_bytes > limit_bytes and pool.evict():
        await slices.take_turns()

    high: list[Entry] = []
    for tree in list(pool.trees.values()) if allocator.size_bytes > limit_bytes else ():
        for entry in list(tree.entries.values()):
            if any(_is_past(slot, limit_bytes) for slot in entry.slots):
                high.append(entry)
            await slices.take_turns()

    deadline = None
    while allocator.size_bytes > limit_bytes:
        if deadline and time.monotonic() > deadline:
            raise PoolError(
                f"an engine or a tier has held slots for {PATIENCE_S:.0f} s, so the pool cannot "
                f"move them. It now keeps to {format_size(limit_bytes)}: try again"
            )
        being_written = []
        for entry in filter(is_live, high):
            if entry.writing:
                being_written.append(entry)
            else:
                _move_down(pool, view, entry, limit_bytes)
            await slices.take_turns()
        high, deadline = being_written, deadline or time.monotonic() + PATIENCE_S
        await asyncio.sleep(_SLICE_S)


def _move_down(pool: Pool, view: memoryview, entry: Entry, limit_bytes: int) -> None:
    """Readers that hold the entry go on reading its old slots. With no room, it is dropped."""
    is_held, slots, vacated = bool(entry.holds), list(entry.slots), []
    pool.hold(entry)
    for part, old in enumerate(entry.slots):
        if _is_past(old, limit_bytes):
            payload_bytes = sum(extent.length_bytes for extent in old)
            if (new := pool.room.for_slot(payload_bytes, pool.evict)) is None:
                pool.drop(entry)
                break
            _copy(view, old, new)  # Not the header: a tier or a peer writes it before each use.
            slots[part] = new
            vacated.append(old)
    entry.slots = tuple(slots)
    if is_held:
        pool.quarantine.add(vacated)
    else:
        for slot in vacated:
            pool.allocator.free(slot)
    pool.release(entry)
    if entry.dropped:
        pool.retention.unpin_ended()


def _is_past(slot: Extents, limit_bytes: int) -> bool:
    return any(extent.offset_bytes + extent.length_bytes > limit_bytes for extent in slot)


def _copy(view: memoryview, source: Extents, target: Extents) -> None:
    pieces = (view[extent.offset_bytes :][: extent.length_bytes] for extent in source)
    piece = view[:0]
    for extent in target:
        room = view[extent.offset_bytes :][: extent.length_bytes]
        while room:
            piece = piece or next(pieces)
            size_bytes = min(len(room), len(piece))
            room[:size_bytes] = piece[:size_bytes]
            room, piece = room[size_bytes:], piece[size_bytes:]


class _Slices:
    def __init__(self) -> None:
        self._ends_at = time.monotonic() + _SLICE_S

    async def take_turns(self) -> None:
        if time.monotonic() > self._ends_at:
            await asyncio.sleep(0)
            self._ends_at = time.monotonic() + _SLICE_S
