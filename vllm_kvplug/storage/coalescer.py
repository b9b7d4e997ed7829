"""Coalesces `exists` calls: concurrent lookups share one call to a tier, and ask for a key once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import chain

from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.async_tier import AsyncTier
from vllm_kvplug.storage.tasks import spawn
from vllm_kvplug.storage.tier import RecordId

IDS_PER_CALL = 1024
SHARE_S = 0.5
"""How long the answers to a request that found something also serve later lookups."""
_FOUND_KEYS = 4096
_LATENCY_SAMPLES, _LATENCY_AGE_S = 8, 30.0

_Answers = dict[RecordId, bool]


class _Call:
    """The requests made before its task first runs, such as a lookup's for each sibling."""

    def __init__(self, run: Callable[["_Call"], Coroutine[None, None, _Answers]]) -> None:
        self.requests: list[Sequence[RecordId]] = []
        self.room = IDS_PER_CALL
        self.waiters = 0
        self.task = spawn(run(self))


class ExistsCoalescer:
    def __init__(self, tier: AsyncTier) -> None:
        self.tier = tier
        self.found_keys: dict[Key, None] = {}
        """The latest keys that the tier claimed, which tell where a load will read from."""
        self._calls: dict[RecordId, _Call] = {}
        self._latest: _Call | None = None
        self._latencies: deque[tuple[float, float]] = deque(maxlen=_LATENCY_SAMPLES)

    @property
    def latency_s(self) -> float:
        """The time of the fastest recent call.

        It is 0 if there were few recent calls, so a tier that was skipped as slow is tried again.
        """
        recent = [s for at, s in self._latencies if time.monotonic() - at < _LATENCY_AGE_S]
        return min(recent) if len(recent) >= _LATENCY_SAMPLES // 2 else 0.0

    async def exists(self, ids: Sequence[RecordId]) -> _Answers:
        """A call that nobody waits for any more is dropped, unless it has reached the tier."""
        new = [id for id in dict.fromkeys(ids) if id not in self._calls]
        for start in range(0, len(new), IDS_PER_CALL):
            self._request(new[start : start + IDS_PER_CALL])
        calls = {self._calls[id] for id in ids}
        answers: _Answers = {}
        for call in calls:
            call.waiters += 1
        try:
            for call in calls:
                answers |= await asyncio.shield(call.task)
        finally:
            for call in calls:
                call.waiters -= 1
                if not call.waiters and call.task.cancel():
                    call.room = 0
                    self._forget(call, chain(*call.requests))
        return answers

    def _request(self, ids: Sequence[RecordId]) -> None:
        call = self._latest
        if call is None or call.room < len(ids):
            call = self._latest = _Call(self._call_tier)
        call.requests.append(ids)
        call.room -= len(ids)
        self._calls |= dict.fromkeys(ids, call)

    async def _call_tier(self, call: _Call) -> _Answers:
        call.room = 0
        every, started_at = [*chain(*call.requests)], time.monotonic()
        answers = dict(zip(every, await self.tier.exists(every), strict=True))
        self._latencies.append((started_at, time.monotonic() - started_at))
        for ids in call.requests:
            if found := [id.key for id in ids if answers[id]]:
                self._remember(found)
                asyncio.get_running_loop().call_later(SHARE_S, self._forget, call, ids)
            else:  # The next lookup may come just after another pool has stored its prompt.
                self._forget(call, ids)
        return answers

    def _remember(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self.found_keys[key] = self.found_keys.pop(key, None)
        while len(self.found_keys) > _FOUND_KEYS:
            del self.found_keys[next(iter(self.found_keys))]

    def _forget(self, call: _Call, ids: Iterable[RecordId]) -> None:
        for id in ids:
            if self._calls.get(id) is call:
                del self._calls[id]
