"""Drives `prefix.lookup` against an engine's pools, with one deadline for all of its queries.

vLLM's scheduler polls a `PendingLookup` once per step. SGLang wants a future, so `LookupThread`
does the polling for it.
"""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from msgspec.structs import replace

from vllm_kvplug.connector.hand_over import Incoming
from vllm_kvplug.connector.points import PointChooser
from vllm_kvplug.connector.pools import EnginePools
from vllm_kvplug.connector.prefill_rate import PrefillRate
from vllm_kvplug.connector.siblings import ChainOf, Siblings
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.keys import Chain
from vllm_kvplug.prefix.lookup import Hit, Search, SharedChunk, look_up
from vllm_kvplug.prefix.planner import Prompt
from vllm_kvplug.prefix.queries import Across, Announce, Answers, Fetch, Query, TierQuery
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.rpc.protocol import Retain, Served

TIER_SHARE = 0.9
"""The share of a lookup's deadline that may go on tiers. The rest is for the last replies."""
SEARCH_SHARE = 0.5
"""The most of the time left that one search may take, so that what it finds can still be read."""
_POLL_S = 0.0002
_MAX_POLL_S = 0.005
"""`LookupThread` sleeps `_POLL_S` per waiting lookup, up to this, to leave the engine the GIL."""


@dataclass(frozen=True, slots=True)
class SchedulerContext:
    """What all the requests of one scheduler share."""

    schema: Schema
    points: PointChooser
    pools: EnginePools
    prefill_rate: PrefillRate = field(default_factory=PrefillRate)
    siblings: Siblings | None = None

    @property
    def sibling_grid_tokens(self) -> int:
        return self.siblings.grid_tokens if self.siblings else 1


def no_chain(_: object) -> None:
    """The `ChainOf` of a request that shares nothing with other deployments."""


@dataclass(eq=False)
class PendingLookup:
    """A search for a hit beyond the engine's own `local_tokens`, up to the position `limit`.

    It does no I/O until its first `poll`. A fault or a missed deadline is a miss.
    """

    context: SchedulerContext
    chain: Chain
    prompt: Prompt
    local_tokens: int
    limit: int
    asks_tiers: bool = True
    shared_chunk: SharedChunk | None = None
    incoming: Incoming | None = None
    """Entries to wait for first, which a prefill engine may still be storing."""
    chain_of: ChainOf = no_chain

    def __post_init__(self) -> None:
        self.hit: Hit | None = None
        self.failed = False
        self.started_at = time.monotonic()
        costs = self.context.prefill_rate.costs if self.asks_tiers else None
        searched = self.chain, self.context.schema, self.local_tokens, self.limit
        wanted, siblings = range(self.local_tokens + 1, self.limit + 1), self.context.siblings
        if siblings:
            own = Search(*searched)
            self._queries = siblings.look_up(own, self.chain_of, wanted, costs, self.shared_chunk)
        else:
            self._queries = look_up(*searched, costs, self.shared_chunk)
        if self.incoming and self.incoming.position in wanted:
            self._queries = self.incoming.before(self._queries, siblings, self.chain_of)
        self._query: Query
        self._query_id: int | None = None
        self._left_s = self.context.pools.timeout_s

    def poll(self) -> Hit | None:
        """Send as many queries as the pools answer at once. None while one is unanswered."""
        if self.hit is None:
            try:
                self._advance()
            except StopIteration as end:
                self.hit = end.value
            except PoolError:
                self.hit, self.failed = Hit(), True
        return self.hit

    def cancel(self) -> Hit:
        """End it now, as a miss."""
        self.context.pools.cancel(self._query_id)
        self.hit = Hit()
        return self.hit

    def _advance(self) -> None:
        if self._query_id is None:
            self._query_id = self._ask(next(self._queries))
        while answered := self.context.pools.poll(self._query_id):
            replies, waited_s = answered
            self._left_s -= waited_s
            if again := self._extended(replies, waited_s):
                self._left_s = self.context.pools.timeout_s
            self._query_id = self._ask(again or self._queries.send(replies))

    def _extended(self, replies: list[Any], waited_s: float) -> Query | None:
        """The same fetch again, if its load is on course to beat recomputing."""
        query = self._query
        fetches = query.queries if isinstance(query, Across) else [query]
        if not isinstance(fetch := fetches[0], Fetch) or not fetch.wait_s:
            return None
        answers: Iterable[Any] = (
            a for r in replies for a in (r.answers if isinstance(r, Answers) else [r])
        )
        recompute_s = fetch.recompute_s - max(waited_s, fetch.wait_s)
        if recompute_s <= 0 or not any(answer.is_arriving for answer in answers):
            return None
        again = [replace(each, recompute_s=recompute_s) for each in fetches]
        return replace(query, queries=again) if isinstance(query, Across) else again[0]

    def _ask(self, query: Query) -> int:
        self._query = self._timed(query)
        return self.context.pools.ask(self._query, self._left_s)

    def _timed(self, query: Any) -> Any:
        """The query with its share of the time that is left."""
        pools = self.context.pools
        wait_s = max(self._left_s - pools.timeout_s * (1 - TIER_SHARE), 0)
        if isinstance(query, Across):
            queries = list(map(self._timed, query.queries))
            return Across(query.namespaces, queries, max(getattr(q, "wait_s", 0) for q in queries))
        if isinstance(query, Fetch):
            recompute_s = query.recompute_s * pools.may_extend
            return replace(query, wait_s=wait_s, recompute_s=recompute_s, tenant=self.chain.tenant)
        if isinstance(query, TierQuery) or (isinstance(query, Announce) and self.asks_tiers):
            return replace(query, wait_s=wait_s * SEARCH_SHARE)
        return query


def retain_hit(chain: Chain, position: int, hit: Hit | None, pin_s: float) -> Retain:
    """Pins the prefix that a request resumed from, since it may have nothing more to store."""
    points = [hit.point.key] if hit and hit.point and hit.position == position else []
    return Retain(chain.keys(min(position, chain.last_position)), points, pin_s)


_Notice = Served | Retain | Announce


class LookupThread:
    """Polls all lookups on one thread, so that one which waits for a tier delays no other."""

    def __init__(self, pools: EnginePools) -> None:
        self._pools = pools
        self._submitted = SimpleQueue[
            tuple[PendingLookup, Future[PendingLookup]] | _Notice | None
        ]()
        self._running: dict[PendingLookup, Future[PendingLookup]] = {}
        self._thread = threading.Thread(target=self._run, name="kvplug-lookup", daemon=True)
        self._thread.start()

    def submit(self, lookup: PendingLookup) -> Future[PendingLookup]:
        """The future gives the lookup back once it has its `hit`."""
        future = Future[PendingLookup]()
        future.set_running_or_notify_cancel()
        self._submitted.put((lookup, future))
        return future

    def tell(self, notice: _Notice) -> None:
        self._submitted.put(notice)

    def close(self) -> None:
        """Call once every future is done."""
        self._submitted.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_submitted():
            self._pools.end_step()
            # Newest first: only a query's first poll waits for the pool, and that wait is limited.
            for lookup in list(reversed(self._running)):
                try:
                    if lookup.poll():
                        self._running.pop(lookup).set_result(lookup)
                except Exception as error:
                    self._running.pop(lookup).set_exception(error)

    def _take_submitted(self) -> bool:
        """Wait for new lookups, or until the running ones are due a poll. False once closed."""
        timeout_s = min(_POLL_S * len(self._running), _MAX_POLL_S) or None
        try:
            while submitted := self._submitted.get(timeout=timeout_s):
                timeout_s = 0
                if isinstance(submitted, _Notice):
                    self._pools.tell(submitted)
                else:
                    self._running[submitted[0]] = submitted[1]
        except Empty:
            return True
        return False
