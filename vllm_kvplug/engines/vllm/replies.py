"""What a reply leaves in the pool when its request ends.

Its exact end is of use only if it is proven, and is where the client's text ends. Rejected drafts
leave their mark on a state, and a stop string reaches the scheduler some tokens late, as an abort.
Such a reply resumes at the last block boundary that decoding crossed.
"""

import math

from vllm.v1.request import RequestStatus

from vllm_kvplug.connector.jobs import Store, Tables
from vllm_kvplug.engines.vllm.admission import Admission
from vllm_kvplug.engines.vllm.metrics import Stats
from vllm_kvplug.engines.vllm.offers import snapshot_at, store_up_to
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.planner import Planner
from vllm_kvplug.prefix.sampling import KindSampler
from vllm_kvplug.prefix.shards import Schema

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class Replies:
    def __init__(
        self,
        schema: Schema,
        planner: Planner,
        sampler: KindSampler,
        stats: Stats,
        draft_tokens: int,
        pipelined: bool,
    ) -> None:
        self._schema = schema
        self._geometry = geometry = schema.geometry
        self._planner = planner
        self._sampler = sampler
        self._stats = stats
        self._draft_tokens = draft_tokens
        self._has_states = any(group.is_recurrent for group in geometry.groups)
        freed = [group for group in geometry.groups if not group.in_chunks]
        block_tokens = max(group.tokens_per_block for group in freed or geometry.groups)
        self._block_tokens = math.lcm(block_tokens, geometry.position_step_tokens)
        # Earlier pipeline stages learn late which drafts were accepted. If the request has ended by
        # then, they never move the state to a boundary that its last step crossed.
        self._last_step_tokens = 1 + draft_tokens if pipelined and draft_tokens else 0
        # A step may accept drafts past the stop token, and a key needs its lookahead.
        self._unsure_tokens = (
            draft_tokens + planner.limits.lookahead_tokens + self._last_step_tokens
        )

    def position_to_keep(self, processed_tokens: int, prompt_tokens: int) -> int:
        """vLLM must not free what continuing here needs, since the reply may end at any step."""
        if processed_tokens <= prompt_tokens:
            return processed_tokens
        return max(self._last_boundary(processed_tokens - self._unsure_tokens), prompt_tokens)

    def at_end(self, admission: Admission, tables: Tables) -> Store | None:
        """A step that is still in flight lands before the store runs."""
        position = self._end_position(admission)
        position -= position % self._geometry.position_step_tokens
        if not 0 < position <= self._planner.limits.capacity_tokens:
            return None
        snapshot = None
        if self._planner.allows(position, PointKind.END) and self._is_wanted(admission):
            snapshot = snapshot_at(self._schema, admission, position, PointKind.END, tables, {})
        if snapshot is None and self._geometry.needs_point:
            return None
        # From the root: the pool may have evicted the prompt's chunks during a long reply.
        return store_up_to(admission, position, 0, tables, [snapshot])

    def _end_position(self, admission: Admission) -> int:
        """The deepest position whose rows and state are proven; 0 if the reply has none."""
        request, last_keyed = admission.request, admission.chain.last_position
        if not admission.is_prefilled or request.status is RequestStatus.FINISHED_ERROR:
            return 0
        computed: int = request.num_computed_tokens
        settled: int = computed - request.num_in_flight_tokens
        if request.status in _COMPLETED:
            if not self._has_states:
                # The last of a drafter's rows may be those of a rejected draft.
                return (
                    min(settled, last_keyed - 1)
                    if self._draft_tokens
                    else min(computed, last_keyed)
                )
            on_a_row = computed % self._geometry.position_step_tokens == 0
            if not self._draft_tokens and computed <= last_keyed and on_a_row:
                return computed
        boundary = self._last_boundary(
            min(settled - self._last_step_tokens, last_keyed - bool(self._draft_tokens))
        )
        # A prefill step may have passed a boundary with no stop, and so left no state there.
        return boundary if boundary >= admission.prefill_tokens else 0

    def _is_wanted(self, admission: Admission) -> bool:
        # A request for one token is a prefill for another engine, whose hits we never see.
        if not self._geometry.needs_point or admission.request.max_tokens == 1:
            return True
        if not (admitted := self._sampler.admits(PointKind.END)):
            self._stats.skipped(PointKind.END, "never_hits")
        return admitted

    def _last_boundary(self, position: int) -> int:
        return position - position % self._block_tokens
