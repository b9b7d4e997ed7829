"""Both sides of a router's hand-over from a prefill engine to a decode engine.

1. Prefill ends a step where decode can continue, and stores a resume point there. Its prompt stays
   whole, since a drafter's KV depends on the tokens after that position.
2. Prefill opens a lease on the point in its pool, and returns a receipt. The store may still be
   running.
3. Decode's lookup waits until its own pool has the point.
4. Decode ends the lease when it has loaded the point, has given up on it, or is aborted.
"""

import logging

from vllm.v1.request import RequestStatus as VllmStatus

from vllm_kvplug.connector.hand_over import (
    HandOver,
    Incoming,
    Receipt,
    has_remote_prefill,
    is_for_remote_decode,
)
from vllm_kvplug.connector.jobs import StoreJob
from vllm_kvplug.connector.lookups import SchedulerContext
from vllm_kvplug.connector.request import RequestState
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.interfaces import VllmRequest
from vllm_kvplug.engines.vllm.metrics import ConnectorStats
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.rpc.protocol import EndHandOver, OpenHandOver

logger = logging.getLogger(__name__)

_FAILED = (VllmStatus.FINISHED_ABORTED, VllmStatus.FINISHED_ERROR)
_ADVICE = {
    "missed": "did not arrive in time. Check that this pool's `storage` lists every prefill host",
    "mismatched": "comes from a deployment whose cache this one cannot read. The log's start "
    "names each such deployment and the reason, and `kvplug plan --with` compares two",
}


class HandOvers:
    def __init__(self, context: SchedulerContext, stats: ConnectorStats, enabled: bool) -> None:
        """If not `enabled`, the routers' fields are left to another connector."""
        self._schema, self._planner = context.schema, context.points.planner
        self._pools, self._stats, self._enabled = context.pools, stats, enabled
        self._sent: dict[str, Receipt] = {}
        """On prefill: the running requests whose lease is open."""
        self._awaited: dict[str, Key | None] = {}
        """On decode: the lease that each request has yet to end, or None once it has."""
        self._unsaid = dict(_ADVICE)

    def add(self, request: VllmRequest, state: RequestState) -> None:
        """Call before the request's first lookup, and again after a preemption."""
        if not self._enabled:
            return
        params, request_id = request.kv_transfer_params, request.request_id
        if has_remote_prefill(params) and not request.num_preemptions:
            receipt = Receipt.read(params)
            state.incoming = self._expect(state, receipt)
            named = receipt or (state.incoming and state.incoming.own)
            self._awaited[request_id] = named.lease_key if named else None
        # Decode computes a whole prompt itself if it needs the prompt's log-probabilities.
        is_wanted = is_for_remote_decode(params) and compat.may_reuse(request)
        if is_wanted and state.may_store and request_id not in self._sent:
            deepest = self._deepest(state)
            if deepest and deepest.position <= state.options.store_tokens:
                state.outgoing = deepest

    def after_step(
        self, request: VllmRequest, state: RequestState, step: range, job: StoreJob | None
    ) -> None:
        """On prefill: open the lease if the pool has the hand-over, or will have it after `job`."""
        if (outgoing := state.outgoing) is None or step.stop < outgoing.position:
            return
        stored = [snapshot.point.key for snapshot in job.snapshots] if job else []
        was_there = (hit := state.hit) and hit.position == outgoing.position and not hit.sibling
        if outgoing.point is None or outgoing.point.key in stored or was_there:
            self._pools.tell(OpenHandOver(outgoing.lease_key))
            self._sent[request.request_id], state.outgoing = outgoing.receipt, None

    def stop_waiting(self, request_id: str, state: RequestState) -> None:
        """On decode: the request has loaded all that it is going to."""
        if (key := self._awaited.get(request_id)) is None:
            return
        self._awaited[request_id] = None
        incoming = state.incoming
        self._pools.tell(EndHandOver((incoming and incoming.arrived_key) or key))
        outcome = "mismatched" if state.may_load else "not_allowed"
        if incoming and max(state.loaded.stop, state.local_tokens) >= incoming.position:
            outcome = "received"
        elif incoming and (incoming.own or incoming.is_readable):
            outcome = "missed"
        self._stats.add(1, "hand_overs", outcome)
        if advice := self._unsaid.pop(outcome, None):
            logger.warning("kvplug recomputes a prompt whose hand-over %s", advice)

    def finish(self, request: VllmRequest) -> dict[str, object] | None:
        """The `kv_transfer_params` to return, if the request has left a hand-over."""
        if not self._enabled or not (params := request.kv_transfer_params):
            return None
        # A request that was rejected, or aborted in the queue, has never been added.
        unread = Receipt.read(params)
        if key := self._awaited.pop(request.request_id, unread.lease_key if unread else None):
            self._pools.tell(EndHandOver(key))

        receipt = self._sent.pop(request.request_id, None)
        if request.status in _FAILED:
            if receipt:
                self._pools.tell(EndHandOver(receipt.lease_key))
            return None
        if is_for_remote_decode(params):
            self._stats.add(1, "hand_overs", "sent" if receipt else "not_stored")
        return receipt.as_params() if receipt else None

    def _expect(self, state: RequestState, receipt: Receipt | None) -> Incoming | None:
        """What to wait for. None if waiting cannot help."""
        if not state.may_load or (deepest := self._deepest(state)) is None:
            return None
        if receipt is None:
            return Incoming(deepest.position, None, deepest)
        step_tokens = self._schema.geometry.position_step_tokens
        if not 0 < receipt.position <= deepest.position or receipt.position % step_tokens:
            return None
        named = HandOver.at(self._schema, state.chain, receipt.position)
        return Incoming(receipt.position, receipt, named if named.receipt == receipt else None)

    def _deepest(self, state: RequestState) -> HandOver | None:
        position = self._planner.hand_over_position(state.prompt)
        return HandOver.at(self._schema, state.chain, position) if position else None
