"""What a reply leaves in the pool when its request ends.

A reply's exact end is stored only if its state is certain, and the client's text ends there too.
That is not so under speculation, where rejected drafts have changed the state, or after a stop
string, which reaches the scheduler some tokens late as an abort. Such a reply is stored at the last
block boundary that decoding crossed, which `compat.hook_block_release` keeps allocated.
"""

import math
from typing import Any

from vllm.v1.request import RequestStatus as VllmStatus

from vllm_kvplug.connector.jobs import StoreJob, Tables, snapshot_at
from vllm_kvplug.connector.lookups import SchedulerContext
from vllm_kvplug.connector.request import RequestState, RequestStatus
from vllm_kvplug.engines.vllm.interfaces import VllmRequest
from vllm_kvplug.prefix.entries import PointKind

_COMPLETED = (VllmStatus.FINISHED_STOPPED, VllmStatus.FINISHED_LENGTH_CAPPED)


class ReplyStores:
    def __init__(self, vllm_config: Any, context: SchedulerContext) -> None:
        self._schema, self._points = context.schema, context.points
        self._geometry = geometry = context.schema.geometry
        self._draft_tokens: int = vllm_config.num_speculative_tokens
        drafts, pipelined = (
            self._draft_tokens,
            vllm_config.parallel_config.pipeline_parallel_size > 1,
        )
        freed = [group for group in geometry.groups if group.needs_point]
        block_tokens = max(group.tokens_per_block for group in freed or geometry.groups)
        self.block_tokens = math.lcm(block_tokens, geometry.position_step_tokens)
        # Earlier pipeline stages learn late which drafts were accepted. If the request has ended by
        # then, they never move the state to a boundary that its last step crossed.
        self._last_step_tokens = 1 + drafts if pipelined and drafts else 0
        lookahead_tokens = context.points.planner.limits.lookahead_tokens
        self.unsettled_tokens = drafts + lookahead_tokens + self._last_step_tokens
        """How far before the last processed token a reply's stored end may lie: a step may accept
        drafts past the stop token, and a key needs its lookahead."""

    def at_end(self, request: VllmRequest, state: RequestState, tables: Tables) -> StoreJob | None:
        """The workers run the job after any step of the request that is still in flight."""
        planner, position = self._points.planner, self._end_position(request, state)
        position -= position % self._geometry.position_step_tokens
        if not 0 < position <= planner.limits.capacity_tokens:
            return None
        # A request for one token is a prefill for another engine. We never see its hits, so the
        # sampler must not judge it.
        if request.max_tokens == 1:
            is_wanted = planner.allows(position, PointKind.END)
        else:
            is_wanted = self._points.wants_end(position)
        snapshot = None
        if is_wanted:
            snapshot = snapshot_at(self._schema, state.chain, position, PointKind.END, tables)
        if snapshot is None and self._geometry.needs_point:
            return None
        # From the root: the pool may have evicted the prompt's chunks during a long reply.
        return state.store(position, 0, tables, [snapshot])

    def _end_position(self, request: VllmRequest, state: RequestState) -> int:
        """The deepest position whose KV and state are certain; 0 if the reply has none."""
        if (
            state.status is not RequestStatus.DECODING
            or request.status is VllmStatus.FINISHED_ERROR
        ):
            return 0
        last_keyed, drafts = state.chain.last_position, self._draft_tokens
        computed = request.num_computed_tokens
        settled = computed - request.num_in_flight_tokens
        if request.status in _COMPLETED:
            if not self._geometry.has_states:
                # The last of a drafter's rows may be those of a rejected draft.
                return min(settled, last_keyed - 1) if drafts else min(computed, last_keyed)
            on_a_row = computed % self._geometry.position_step_tokens == 0
            if not drafts and computed <= last_keyed and on_a_row:
                return computed
        limit = min(settled - self._last_step_tokens, last_keyed - bool(drafts))
        boundary = limit - limit % self.block_tokens
        # A prefill step may have run past a boundary, and so left no state there.
        return boundary if boundary >= state.prefill_tokens else 0
