"""Whether a tier is in use. A fault takes it out of use until a probe passes."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from vllm_kvplug.backoff import Backoff
from vllm_kvplug.storage.tasks import spawn

logger = logging.getLogger(__name__)


class TierHealth:
    def __init__(self, name: str, probe: Callable[[], Awaitable[object]]) -> None:
        self.up = asyncio.Event()
        self.up.set()
        self.due_at: dict[object, float] = {}
        """When each running call should have ended."""
        self.awaits_clears = False
        """Whether its log of clears is unread, so that it may hold cleared records."""
        self._name, self._probe = name, probe
        self._backoff = Backoff()

    @property
    def usable(self) -> bool:
        """False as soon as a call is overdue, which is long before that call fails."""
        return self.up.is_set() and not (self.awaits_clears or self._stalled())

    def fail(self, fault: str) -> None:
        warn_once(self._backoff, self._name, fault)
        if self.up.is_set():
            self.up.clear()
            spawn(self._recover())

    def _stalled(self) -> bool:
        return min(self.due_at.values(), default=math.inf) < time.monotonic()

    async def _recover(self) -> None:
        while not self.up.is_set():
            await asyncio.sleep(self._backoff.take_delay_s())
            if not self._stalled() and await self._probe():
                self.up.set()


def warn_once(backoff: Backoff, tier_name: str, fault: str) -> None:
    if backoff.note_fault():
        logger.warning("%s: %s; it will be tried again", tier_name, ascii(fault)[1:-1])
