"""One request's lookup, advanced a little each time the scheduler asks about it.

A request may wait long for memory. Meanwhile vLLM's own hit can shrink, and other engines can store
its prefix or evict it. So the lookup is repeated, and a hit is pinned until it has been loaded.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from vllm_kvplug.engines.vllm.pools import Pools, Question
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.lookup import Hit, Lookup
from vllm_kvplug.prefix.queries import TIER_SHARE
from vllm_kvplug.rpc.protocol import Pin

MAX_AGE_S = 1.0
"""A waiting request's lookup is repeated this often, and whenever vLLM has freed blocks."""


class Search:
    def __init__(self, look_up: Callable[[int], Lookup], pools: Pools, timeout_s: float) -> None:
        """`look_up` starts a lookup for a hit beyond the engine's own."""
        self._look_up = look_up
        self._pools = pools
        self._timeout_s = timeout_s
        self._attempt: _Attempt | None = None
        self._free_blocks = 0
        self._is_final = False
        self._pin: Question | None = None
        self.hit: Hit | None = None
        self.failed = False
        self.seconds = 0.0
        """How long the pool has kept the request waiting."""

    def advance(self, local_tokens: int, free_blocks: int, may_wait: bool) -> Hit | None:
        """The result, or None while it waits for a pool to answer. A fault is a miss."""
        if self._is_final:
            return self.hit
        attempt = self._attempt
        if attempt is None or local_tokens < attempt.local_tokens:
            attempt = self._start(local_tokens, asks_tiers=True)
        elif attempt.hit and (attempt.is_old or free_blocks > self._free_blocks):
            attempt = self._start(local_tokens, asks_tiers=False)
        self._free_blocks = free_blocks
        if attempt.hit is None:
            if (hit := attempt.advance(may_wait)) is None:
                return None
            self.failed, self.seconds = attempt.failed, self.seconds + attempt.seconds
            # An answer can lie unread while vLLM has no slot for another request.
            if attempt.asks_tiers and attempt.is_old and not hit.position and not attempt.failed:
                return self.advance(local_tokens, free_blocks, may_wait)
            if self.hit is None or hit.position != self.hit.position or not hit.position:
                self.unpin()
                self.hit = hit
        return self.hit

    def pin(self, chain: list[Key]) -> None:
        """Keep the hit, whose chunks are `chain`, in the pools until `unpin`."""
        if self._pin is None and self.hit:
            point = self.hit.point.key if self.hit.point else None
            pin = Pin(chain, len(chain), point, parts=[], counts=False)
            self._pin = self._pools.ask(pin, self._timeout_s)

    def unpin(self) -> None:
        if self._pin:
            self._pin.cancel()
            self._pin = None

    def give_up(self) -> None:
        """From now on it is a miss, and holds nothing in any pool."""
        if self._attempt:
            self._attempt.cancel()
        self.unpin()
        self.hit, self._is_final = Hit(), True

    def _start(self, local_tokens: int, asks_tiers: bool) -> "_Attempt":
        if self._attempt:
            self._attempt.cancel()
        lookup = self._look_up(local_tokens)
        self._attempt = _Attempt(lookup, local_tokens, self._pools, self._timeout_s, asks_tiers)
        return self._attempt


class _Attempt:
    """One run of a lookup, with one deadline for all of its queries."""

    def __init__(
        self, lookup: Lookup, local_tokens: int, pools: Pools, timeout_s: float, asks_tiers: bool
    ) -> None:
        self._lookup = lookup
        self._pools = pools
        self._left_s = timeout_s
        self._reserve_s = timeout_s * (1 - TIER_SHARE) if asks_tiers else timeout_s
        self._question: Question | None = None
        self._started = time.monotonic()
        self.local_tokens = local_tokens
        self.asks_tiers = asks_tiers
        self.hit: Hit | None = None
        self.failed = False
        self.seconds = 0.0

    @property
    def is_old(self) -> bool:
        return time.monotonic() - self._started > MAX_AGE_S

    def advance(self, may_wait: bool) -> Hit | None:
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
