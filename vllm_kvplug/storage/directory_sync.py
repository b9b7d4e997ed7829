"""Keeps each model's directory equal in a pool and one tier or peer.

A store holds it as one record. If two pools replace that at once, one's advert is lost until that
pool next compares. A fault here only delays sharing, so it does not count against the tier.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.shm.directory import MAX_DIRECTORY_BYTES, Directory
from vllm_kvplug.shm.slots import HEADER_BYTES, slot_bytes
from vllm_kvplug.storage.async_tier import ASK_TIMEOUT_S, AsyncTier
from vllm_kvplug.storage.clear_record import NEVER_CLEARED
from vllm_kvplug.storage.clear_sync import POLL_S
from vllm_kvplug.storage.record import Verdict, check, seal
from vllm_kvplug.storage.tasks import in_thread
from vllm_kvplug.storage.tier import Record, RecordId, Tier

logger = logging.getLogger(__name__)

DIRECTORY_SLOT_BYTES = slot_bytes(MAX_DIRECTORY_BYTES)
LABEL = "@tilings"


class DirectorySync:
    """A store's records move through `DIRECTORY_SLOT_BYTES` of the pool's memory at `offset`."""

    def __init__(
        self, directory: Directory, tier: Tier, wrapped: AsyncTier, view: memoryview, offset: int
    ) -> None:
        self._directory, self._tier, self._health = directory, tier, wrapped.health
        self._view, self._offset = view, offset
        self._is_due = asyncio.Event()
        self._was_tried = defaultdict[Key, asyncio.Event](asyncio.Event)
        self._next_round = asyncio.Event()
        directory.on_change.append(self._is_due.set)

    async def follow(self) -> None:
        """Sync every `POLL_S`, and whenever the pool's directory changes."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), POLL_S)
            self._is_due.clear()
            this_round, self._next_round = self._next_round, asyncio.Event()
            for model in self._directory.models:
                try:
                    if self._health.usable:
                        await self._sync(model)
                except Exception as error:
                    logger.debug("%s: a directory was not synced: %r", self._tier.name, error)
                self._was_tried[model].set()
            this_round.set()

    async def caught_up(self, model: Key, afresh: bool) -> None:
        """Wait until the model's directory has been read: ever, or from now on if `afresh`."""
        done = self._next_round if afresh else self._was_tried[model]
        if self._health.usable and not done.is_set():
            self._is_due.set()
            await done.wait()

    async def _sync(self, model: Key) -> None:
        directory, tier = self._directory, self._tier
        if not tier.writable:
            ours = directory.encode(model)
            theirs = await in_thread(lambda: tier.swap_directory(model, ours, ASK_TIMEOUT_S))
            directory.merge(model, theirs)
            return
        extents = ((self._offset, HEADER_BYTES + MAX_DIRECTORY_BYTES),)
        record = Record(RecordId(model, LABEL), extents, NEVER_CLEARED)
        stored = await in_thread(lambda: self._read(record))
        if stored is not None and directory.merge(model, stored):
            merged = directory.encode(model)
            await in_thread(lambda: self._write(record, merged))

    def _read(self, record: Record) -> bytes | None:
        """Empty if it is absent or damaged. None if it must be left alone."""
        if not self._tier.exists([record.id], ASK_TIMEOUT_S)[0]:
            return b""
        if not self._tier.get([record], ASK_TIMEOUT_S)[0]:
            return None
        # Check a copy: during a restart, two pools use this slot.
        data = bytes(self._view[self._offset : self._offset + record.size_bytes])
        verdict = check(memoryview(data), Record(record.id, ((0, len(data)),)))
        if verdict is Verdict.NEWER:
            return None
        return data[HEADER_BYTES:] if verdict is Verdict.VALID else b""

    def _write(self, record: Record, encoded: bytes) -> None:
        # Sealed as a copy too, so that a torn record never has a valid checksum.
        data = memoryview(bytearray(HEADER_BYTES) + encoded.ljust(MAX_DIRECTORY_BYTES, b"\0"))
        seal(data, Record(record.id, ((0, len(data)),), record.origin))
        self._view[self._offset : self._offset + len(data)] = data
        self._tier.discard([record.id], ASK_TIMEOUT_S)
        self._tier.put([record], ASK_TIMEOUT_S)
