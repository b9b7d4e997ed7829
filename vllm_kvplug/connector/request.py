"""A request's life in the scheduler. `RequestState`'s public methods are in the order of events.

    LOOKING_UP <-> WAITING_FOR_BLOCKS -> [LOADING ->] PREFILLING -> DECODING -> FINISHED

A request can finish in any status. One that is preempted ends as PREEMPTED, and starts again with
a new state. SGLang runs this sequence itself, in its prefetch, so only vLLM's adapter uses it.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from vllm_kvplug.connector.hand_over import HandOver, Incoming
from vllm_kvplug.connector.jobs import LoadJob, Snapshot, StoreJob, Tables
from vllm_kvplug.connector.lookups import PendingLookup, SchedulerContext, no_chain, retain_hit
from vllm_kvplug.connector.outcomes import explain
from vllm_kvplug.connector.points import Points
from vllm_kvplug.connector.siblings import ChainOf
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.lookup import Hit, SharedChunk
from vllm_kvplug.prefix.outcome import MissCause, Outcome
from vllm_kvplug.prefix.owner import Owner
from vllm_kvplug.prefix.planner import Prompt
from vllm_kvplug.prefix.queries import OWN
from vllm_kvplug.prefix.requested import RequestOptions
from vllm_kvplug.rpc.protocol import Pin

MAX_LOOKUP_AGE_S = 1.0
"""A waiting request's lookup is repeated this often, and whenever the engine has freed blocks."""
MIN_GAIN_TOKENS = 32
"""A load costs an engine step, so it must add this much to a hit in the engine's own cache."""


class RequestStatus(Enum):
    LOOKING_UP = auto()
    WAITING_FOR_BLOCKS = auto()
    LOADING = auto()
    PREFILLING = auto()
    DECODING = auto()
    FINISHED = auto()
    PREEMPTED = auto()


@dataclass(eq=False)
class RequestState:
    context: SchedulerContext
    chain: Chain
    prompt: Prompt
    may_load: bool
    may_store: bool
    options: RequestOptions

    def __post_init__(self) -> None:
        self.status = RequestStatus.LOOKING_UP
        self.arrived_at = time.time()
        """When the request reached the engine."""
        self.prefill_tokens = len(self.prompt.tokens)
        """The prompt, and after a preemption the reply so far."""
        self.hit: Hit | None = None
        """The result of the latest lookup that has ended."""
        self.shared_chunk: SharedChunk | None = None
        self.chain_of: ChainOf = no_chain
        self.local_tokens = 0
        """The hit in the engine's own prefix cache."""
        self.lookup_seconds, self.lookup_failed = 0.0, False
        self.loaded = range(0)
        """The tokens that are being loaded, or have been."""
        self.wanted_points: Points = {}
        """The chosen points that the prefill has yet to pass."""
        self.stored_chunks = 0
        """How many leading chunks the pool had, or has been sent."""
        self.step_ends: set[int] = set()
        """Positions where a prefill step ended, and so left a state."""
        self.outcome: Outcome | None = None
        """Known from the first prefill step."""
        self._failed_hit: Hit | None = None
        self._tier_hit = Hit()
        self.incoming: Incoming | None = None
        """What a prefill engine leaves for this request."""
        self.outgoing: HandOver | None = None
        """What this request has yet to leave for a decode engine."""
        self._prefill_start = 0, 0.0
        self._lookup: PendingLookup | None = None
        self._is_abandoned = False
        self._free_blocks = 0
        self._pin_id: int | None = None
        self._points_chosen_for: Hit | None = None

    def look_up(self, local_tokens: int, free_blocks: int, may_wait: bool) -> int | None:
        """How many tokens past the engine's own hit we can load; None while a pool has not said.

        The engine asks in every step until it has blocks for the request. Meanwhile its own hit can
        shrink, and other engines can store or evict the prefix, so the lookup is repeated.
        """
        hit = self.hit if self._is_abandoned else self._poll(local_tokens, free_blocks, may_wait)
        if hit is None:
            self.status = RequestStatus.LOOKING_UP
            return None
        self.status, self.local_tokens = RequestStatus.WAITING_FOR_BLOCKS, local_tokens
        gain_tokens = hit.position - local_tokens
        least_tokens = MIN_GAIN_TOKENS if local_tokens and not self.incoming else 1
        return gain_tokens if gain_tokens >= least_tokens else 0

    def choose_points(self, shared_tokens: int) -> None:
        """Choose the prompt's resume points, once per hit.

        `shared_tokens` is a prefix that the engine has seen in other prompts. The pool may have
        evicted its chunks, and so not know that prompts branch there.
        """
        if (hit := self.hit) is None or hit == self._points_chosen_for:
            return
        self._points_chosen_for, self.stored_chunks = hit, hit.resident_chunks
        if hit.point and not self.incoming:
            self.context.points.sampler.record_hit(hit.point.kind, hit.point.key)
        hit = replace(hit, matched_tokens=max(hit.matched_tokens, shared_tokens))
        grid_tokens = self.context.sibling_grid_tokens
        points = self.context.points.in_prompt(self.prompt, hit, self.local_tokens, grid_tokens)
        self.wanted_points = {
            at: kind for at, kind in points.items() if at <= self.options.store_tokens
        }
        if self.outgoing and (point := self.outgoing.point) and point.position > hit.position:
            points = {point.position: point.kind} | self.wanted_points
            self.wanted_points = dict(sorted(points.items()))

    def pin_while_waiting(self) -> None:
        """If the request got no blocks in this step, keep the pools from evicting its hit."""
        if self.status is RequestStatus.WAITING_FOR_BLOCKS and self.hit and self._pin_id is None:
            chain, point, whose = self._hit_chain(self.hit), self.hit.point, OWN
            if sibling := self.hit.sibling:
                chain, point, whose = sibling.chain, sibling.point, sibling.advert.namespace
            pin = Pin(
                chain, len(chain), point.key if point else None, [], counts=False, namespace=whose
            )
            self._pin_id = self.context.pools.ask(pin)

    def start_load(self, hit: Hit, tokens: int, tables: Tables) -> LoadJob:
        """If the engine took fewer `tokens` than a state is valid for, the workers refuse it."""
        self.status = RequestStatus.LOADING
        self.loaded = range(self.local_tokens, self.local_tokens + tokens)
        return LoadJob(self._hit_chain(hit), hit.point, self.loaded, tables, hit.sibling)

    def end_load(self, failed: bool) -> None:
        """After a failure the request is recomputed, and never gets the same hit again."""
        if failed:
            self.may_load, self.loaded, self._failed_hit = False, range(0), self.hit
            self.abandon_lookup()
        self.start_prefill()

    def start_prefill(self) -> None:
        self.status = RequestStatus.PREFILLING
        self._unpin()

    def schedule_prefill_step(self, step: range) -> None:
        """The engine has scheduled the tokens `step`. Decode steps are not reported."""
        if not self.step_ends:
            self._prefill_start = step.start, time.monotonic()
            self.outcome = self._explain(step.start)
            if self.options.pin_s and step.start:
                self.context.pools.tell(
                    retain_hit(self.chain, step.start, self.hit, self.options.pin_s)
                )
        self.step_ends.add(step.stop)
        if self.outgoing and step.stop >= self.outgoing.position:
            self.stored_chunks = 0  # The pool may have evicted some during a long prefill.
        if step.stop >= self.prefill_tokens:
            self.status = RequestStatus.DECODING

    def first_token_sampled(self) -> None:
        position, started_at = self._prefill_start
        seconds = time.monotonic() - started_at
        self.context.prefill_rate.record(self.prefill_tokens - position, seconds)

    def store(
        self, position: int, skip_chunks: int, tables: Tables, snapshots: Iterable[Snapshot | None]
    ) -> StoreJob | None:
        """A job for `snapshots` and the chunks from `skip_chunks` to `position`; None if empty."""
        position = min(position, self.options.store_tokens)
        kept = [each for each in snapshots if each and each.point.position <= position]
        depth = position // self.chain.chunk_tokens
        if depth <= skip_chunks and not kept:
            return None
        self.stored_chunks = max(self.stored_chunks, depth)
        keys, owner = self.chain.keys(position), Owner(self.chain.tenant, self.arrived_at)
        return StoreJob(keys, min(skip_chunks, depth), tables, kept, owner, self.options.pin_s)

    def end(self, status: RequestStatus) -> None:
        self.status = status
        self.abandon_lookup()

    def abandon_lookup(self) -> None:
        """From now on the request is a miss, and has nothing pinned."""
        if self._lookup:
            self._lookup.cancel()
        self._unpin()
        self.hit, self._is_abandoned = Hit(), True

    def _poll(self, local_tokens: int, free_blocks: int, may_wait: bool) -> Hit | None:
        lookup = self._lookup
        if lookup is None or local_tokens < lookup.local_tokens:
            lookup = self._start_lookup(local_tokens, asks_tiers=True)
        elif lookup.hit and (_is_old(lookup) or free_blocks > self._free_blocks):
            lookup = self._start_lookup(local_tokens, asks_tiers=False)
        self._free_blocks = free_blocks
        if lookup.hit:
            return self.hit
        if (hit := lookup.poll()) is None and may_wait:
            return None
        hit, self.lookup_failed = hit or lookup.cancel(), lookup.failed
        self.lookup_seconds += time.monotonic() - lookup.started_at
        if lookup.asks_tiers:
            self._tier_hit = hit
        else:
            hit = hit.following(self._tier_hit)
        # A miss may be stale: the engine does not poll while it has no slot for another request.
        if lookup.asks_tiers and _is_old(lookup) and not hit.position and not lookup.failed:
            return self._poll(local_tokens, free_blocks, may_wait)
        if self.hit is None or hit.position != self.hit.position or not hit.position:
            self._unpin()
            self.hit = hit
        return self.hit

    def _start_lookup(self, local_tokens: int, asks_tiers: bool) -> PendingLookup:
        if self._lookup:
            self._lookup.cancel()
        limit = (
            min(self.prefill_tokens - 1, local_tokens + self.options.load_tokens)
            if self.may_load
            else 0
        )
        # A request waits for a hand-over once.
        incoming = self.incoming if asks_tiers and self.hit is None else None
        self._lookup = PendingLookup(
            self.context,
            self.chain,
            self.prompt,
            local_tokens,
            limit,
            asks_tiers,
            self.shared_chunk,
            incoming,
            self.chain_of,
        )
        return self._lookup

    def _explain(self, first_position: int) -> Outcome:
        fault = None
        if self._failed_hit:
            fault = MissCause.LOAD_FAILED
        elif not self.may_load or self._is_abandoned:
            fault = MissCause.NOT_ALLOWED
        elif self.lookup_failed:
            fault = MissCause.POOL_UNAVAILABLE
        hit, loaded = self._failed_hit or self.hit or Hit(), min(len(self.loaded), first_position)
        return explain(self.prefill_tokens, hit, first_position - loaded, loaded, fault)

    def _hit_chain(self, hit: Hit) -> list[Key]:
        """With no resume point, a hit may end inside its last chunk."""
        if hit.sibling:
            return self.chain.keys(min(hit.resident_chunks * self.chain.chunk_tokens, hit.position))
        if hit.shared_chunk:
            return [*self.chain.keys(hit.position - 1), hit.shared_chunk]
        return self.chain.keys(hit.position + (0 if hit.point else self.chain.chunk_tokens - 1))

    def _unpin(self) -> None:
        self.context.pools.cancel(self._pin_id)
        self._pin_id = None


def _is_old(lookup: PendingLookup) -> bool:
    return time.monotonic() - lookup.started_at > MAX_LOOKUP_AGE_S
