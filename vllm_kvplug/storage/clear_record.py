"""A tier's own copy of the log of clears. A stored format: see docs/formats.md.

No tier can replace a record atomically, so there are two copies. A writer replaces them in order,
and a reader goes in reverse, so that it finds at least one. If two pools write at once, one's
clear may be lost, until that pool next compares the logs and writes again.
"""

import logging
import time
from functools import reduce
from operator import or_

from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.shm.clears import EVERYTHING, MAX_LOG_BYTES, ClearLog
from vllm_kvplug.shm.slots import HEADER_BYTES, slot_bytes
from vllm_kvplug.storage.record import Verdict, check, seal
from vllm_kvplug.storage.tier import Origin, Record, RecordId, Tier, views_of

logger = logging.getLogger(__name__)

SLOT_BYTES = slot_bytes(MAX_LOG_BYTES)
TIMEOUT_S = 5.0
COPIES = [RecordId(derive_key("clears"), f"@copy{number}") for number in range(2)]
NEVER_CLEARED = Origin(cleared_at_ns=(1 << 64) - 1)


class ClearRecord:
    """It moves through `SLOT_BYTES` of the pool's memory at `offset`. Its calls block."""

    def __init__(self, tier: Tier, view: memoryview, offset: int) -> None:
        self._tier, self._view = tier, view
        extents = ((offset, HEADER_BYTES + MAX_LOG_BYTES),)
        self._records = [Record(id, extents, NEVER_CLEARED) for id in COPIES]
        self._payload = slice(offset + HEADER_BYTES, offset + HEADER_BYTES + MAX_LOG_BYTES)
        self._copies: dict[Record, ClearLog] = {}
        self.was_read = False

    def read(self) -> ClearLog:
        """If the first read finds only damaged copies, twice, anything may have been cleared."""
        verdicts = self._read_copies()
        if verdicts and not self._copies:
            verdicts = self._read_copies()
        if Verdict.NEWER in verdicts or verdicts == {None}:
            raise TierError("its log of clears cannot be read, or is from a later release")
        log = reduce(or_, self._copies.values(), ClearLog())
        if verdicts and not self._copies and not self.was_read:
            logger.warning("%s: its log of clears is damaged, so all is cleared", self._tier.name)
            log = log.plus(EVERYTHING, time.time_ns())
        self.was_read = True
        return log

    def write(self, log: ClearLog) -> str | None:
        """Replace the copies that differed at the last `read`. Returns why that was refused."""
        for record in self._records:
            if self._copies.get(record, ClearLog()) != log:
                self._view[self._payload] = log.encode().ljust(MAX_LOG_BYTES, b"\0")
                seal(self._view, record)
                try:
                    self._tier.discard([record.id], TIMEOUT_S)
                except TierError as error:  # A read-only tier can still be read.
                    return f"it refused a write: {error}"
                if not all(self._tier.put([record], TIMEOUT_S)):
                    return f"it refused a write: {self._tier.refusal}"
        return None

    def _read_copies(self) -> set[Verdict | None]:
        """The verdicts on those that exist, with None for one that could not be read."""
        self._copies, verdicts = {}, set[Verdict | None]()
        for record in reversed(self._records):
            if not self._tier.exists([record.id], TIMEOUT_S)[0]:
                continue
            is_read = self._tier.get([record], TIMEOUT_S)[0]
            # Check a copy: during a restart, two pools use this slot.
            data = b"".join(views_of(self._view, [record]))
            copied = Record(record.id, ((0, len(data)),))
            verdicts.add(verdict := check(memoryview(data), copied) if is_read else None)
            if verdict is Verdict.VALID:
                self._copies[record] = ClearLog.decode(data[HEADER_BYTES:])
        return verdicts
