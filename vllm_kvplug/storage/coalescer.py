"""Coalesces `exists` calls: concurrent lookups that want the same keys share one call to a tier."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.tasks import spawn
from vllm_kvplug.storage.tier import RecordId

IDS_PER_CALL = 1024
SHARE_S = 0.5
"""How long the answers of a call that found something also serve later lookups."""
_FOUND_KEYS = 4096
_LATENCY_SAMPLES, _LATENCY_AGE_S = 8, 30.0


class _Call:
    def __init__(self, task: asyncio.Task[dict[RecordId, bool]], ids: Sequence[RecordId]) -> None:
        self.task, self.ids = task, ids
        self.waiters = 0


class ExistsCoalescer:
    def __init__(self, tier: AsyncTier) -> None:
        self.tier = tier
        self.found_keys: dict[Key, None] = {}
        """The latest keys that the tier claimed, which tell where a load will read from."""
        self._calls: dict[RecordId, _Call] = {}
        self._latencies: deque[tuple[float, float]] = deque(maxlen=_LATENCY_SAMPLES)

    @property
    def latency_s(self) -> float:
        """The time of the fastest recent call.

        It is 0 if there were few recent calls, so a tier that was skipped as slow is tried again.
        """
        recent = [s for at, s in self._latencies if time.monotonic() - at < _LATENCY_AGE_S]
        return min(recent) if len(recent) >= _LATENCY_SAMPLES // 2 else 0.0

    async def exists(self, ids: Sequence[RecordId]) -> dict[RecordId, bool]:
        """A call that nobody waits for any more is dropped, unless it has reached the tier."""
        new = [id for id in dict.fromkeys(ids) if id not in self._calls]
        for start in range(0, len(new), IDS_PER_CALL):
            self._start(new[start : start + IDS_PER_CALL])
        calls = {self._calls[id] for id in ids}
        answers: dict[RecordId, bool] = {}
        for call in calls:
            call.waiters += 1
        try:
            for call in calls:
                answers |= await asyncio.shield(call.task)
        finally:
            for call in calls:
                call.waiters -= 1
                if not call.waiters and call.task.cancel():
                    self._forget(call)
        return answers

    def _start(self, ids: Sequence[RecordId]) -> None:
        async def call_tier() -> dict[RecordId, bool]:
            started_at = time.monotonic()
            answers = dict(zip(ids, await self.tier.exists(ids), strict=True))
            self._latencies.append((started_at, time.monotonic() - started_at))
            found = [id.key for id, is_there in answers.items() if is_there]
            self._remember(found)
            if found:
                asyncio.get_running_loop().call_later(SHARE_S, self._forget, call)
            else:  # The next lookup may come just after another pool has stored its prompt.
                self._forget(call)
            return answers

        call = _Call(spawn(call_tier()), ids)
        self._calls |= dict.fromkeys(ids, call)

    def _remember(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self.found_keys[key] = self.found_keys.pop(key, None)
        while len(self.found_keys) > _FOUND_KEYS:
            del self.found_keys[next(iter(self.found_keys))]

    def _forget(self, call: _Call) -> None:
        for id in call.ids:
            if self._calls.get(id) is call:
                del self._calls[id]
