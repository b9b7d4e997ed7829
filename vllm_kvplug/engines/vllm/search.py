"""One request's lookup, advanced a little each time the scheduler asks about it."""

import time

from msgspec.structs import replace

from vllm_kvplug.engines.vllm.pools import Pools, Question
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.lookup import Hit, Lookup
from vllm_kvplug.prefix.queries import TIER_SHARE


class Search:
    def __init__(self, lookup: Lookup, pools: Pools, timeout_s: float) -> None:
        self._lookup = lookup
        self._pools = pools
        self._left_s = timeout_s
        self._reserve_s = timeout_s * (1 - TIER_SHARE)
        self._question: Question | None = None
        self._started = time.monotonic()
        self.hit: Hit | None = None
        self.failed = False
        self.seconds = 0.0

    def advance(self, may_wait: bool) -> Hit | None:
        """The result, or None while it waits for a pool to answer. A fault is a miss."""
        while self.hit is None:
            try:
                if self._step():
                    continue
                if may_wait:
                    return None
                self.cancel()
                self._end(Hit())
            except StopIteration as end:
                self._end(end.value)
            except PoolError:
                self.failed = True
                self._end(Hit())
        return self.hit

    def cancel(self) -> None:
        if self._question:
            self._question.cancel()

    def _step(self) -> bool:
        if self._question is None:
            query = next(self._lookup)
        elif answers := self._question.answers():
            self._left_s -= self._question.waited_s
            query = self._lookup.send(answers)
        else:
            return False
        query = replace(query, wait_s=max(self._left_s - self._reserve_s, 0))
        self._question = self._pools.ask(query, self._left_s)
        return True

    def _end(self, hit: Hit) -> None:
        self.hit, self._question = hit, None
        self.seconds = time.monotonic() - self._started
