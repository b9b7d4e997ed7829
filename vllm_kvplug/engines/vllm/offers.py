"""Decides what a request offers to the pool, and when.

A state is offered only where its position is proven: a miss costs time, a wrong hit costs trust.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from vllm_kvplug.engines.vllm.admission import Admission
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.engines.vllm.messages import Deployment
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.points import boundary_position, branch_position, is_worth_a_point
from vllm_kvplug.projection.geometry import GroupKind
from vllm_kvplug.projection.regions import NULL_BLOCK
from vllm_kvplug.transfer.jobs import Snapshot, Store, Tables

Checkpoint = tuple[int, int, int]
"""A state that vLLM retains: its group, block and position."""


class Offers:
    def __init__(
        self,
        deployment: Deployment,
        groups: Sequence[EngineGroup],
        kinds: frozenset[PointKind],
        state_step_tokens: int,
        speculates: bool,
    ) -> None:
        """`state_step_tokens` is the grid on which vLLM can be asked to retain a state."""
        self._schema = deployment.schema
        self._geometry = geometry = deployment.schema.geometry
        self._capacity_tokens = deployment.capacity_tokens
        self._groups = groups
        self._kinds = kinds
        self._speculates = speculates
        self._states = [index for index, g in enumerate(groups) if g.kind is GroupKind.STATE]
        if self._states:
            self._step_tokens = state_step_tokens
        elif geometry.needs_point:
            # Any position would do; this one also serves prompts that differ in their tails.
            self._step_tokens = geometry.chunk_tokens
        else:
            self._step_tokens = geometry.position_step_tokens

    def plan(self, admission: Admission, hit: Hit) -> None:
        """After each of the engine's lookups: choose the prompt's resume points."""
        request = admission.request
        limit = min(request.num_tokens - 1, admission.chain.last_position, self._capacity_tokens)
        reused_tokens = max(hit.position, admission.local_tokens)
        branch = branch_position(self._geometry, hit, reused_tokens, self._step_tokens)
        boundary = boundary_position(self._geometry, limit, self._step_tokens)
        wanted = {branch: PointKind.BRANCH} if 0 < branch <= limit else {}
        if limit == self._capacity_tokens and boundary > reused_tokens:
            wanted = {boundary: PointKind.BRANCH}  # The prompt's own boundary would not fit.
        if self._states and PointKind.BRANCH in self._kinds:
            # vLLM ends a step there and retains the state. Its own lookup may have done so too.
            junction = max([request.shared_prefix_boundary, *wanted])
            request.shared_prefix_boundary = junction
            wanted[junction - junction % self._step_tokens] = PointKind.BRANCH
        if boundary > hit.position:
            wanted[boundary] = PointKind.BOUNDARY
        admission.wanted_points = wanted
        admission.offered_chunks = hit.resident_chunks
        admission.prefill_tokens = request.num_tokens

    def after_step(
        self, admission: Admission, step: range, tables: Tables, checkpoints: Iterable[Checkpoint]
    ) -> Store | None:
        """What can be stored once the prefill step that computes the tokens `step` has run."""
        reached = min(step.stop, admission.prefill_tokens, admission.chain.last_position)
        reached = min(reached, self._capacity_tokens)
        admission.step_ends.add(step.stop)
        wanted = admission.wanted_points
        if self._states:
            points = self._proven_states(admission, step, tables, checkpoints)
        else:
            points = {position: {} for position in wanted}
        snapshots = [
            self._snapshot(admission, at, wanted.pop(at, PointKind.BOUNDARY), tables, states)
            for at, states in points.items()
            # A state after the whole prompt serves no resend, and the request's end is deeper.
            if at <= reached and at < admission.prefill_tokens
        ]
        return self._store(admission, admission.offered_chunks, reached, tables, snapshots)

    def at_end(self, admission: Admission, tables: Tables) -> Store | None:
        """What a finished request leaves. A step still in flight lands before the store runs."""
        request = admission.request
        finished = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
        if request.status not in finished or not admission.allocated:
            return None
        computed: int = request.num_computed_tokens
        if self._speculates:
            # Rejected drafts leave their mark on a state, and on the last rows.
            settled = computed - request.num_in_flight_tokens
            position = min(settled, admission.chain.last_position - 1)
        else:
            position = min(computed, admission.chain.last_position)
        if self._states and (self._speculates or position != computed):
            return None
        if not 0 < position <= self._capacity_tokens:
            return None
        position -= position % self._geometry.position_step_tokens
        snapshot = None
        if position == computed or not self._states:
            snapshot = self._snapshot(admission, position, PointKind.END, tables, {})
        if snapshot is None and self._geometry.needs_point:
            return None
        # From the root: the pool may have evicted the prompt's chunks during a long reply.
        return self._store(admission, 0, position, tables, [snapshot])

    def _proven_states(
        self, admission: Admission, step: range, tables: Tables, checkpoints: Iterable[Checkpoint]
    ) -> dict[int, dict[int, int]]:
        """By position, the block of every state group."""
        states: dict[int, dict[int, int]] = defaultdict(dict)
        for index, block, position in checkpoints:
            # A kernel leaves its checkpoint in the column before the step's last.
            column = self._geometry.groups[index].columns(step).stop - 2
            from_kernel = (
                self._groups[index].checkpoints_in_kernel
                and step.start < position < step.stop
                and column >= 0
                and tables[index][column] == block
            )
            if from_kernel or position in admission.step_ends:
                states[position][index] = block
        return {at: blocks for at, blocks in states.items() if len(blocks) == len(self._states)}

    def _snapshot(
        self,
        admission: Admission,
        position: int,
        kind: PointKind,
        tables: Tables,
        state_blocks: Mapping[int, int],
    ) -> Snapshot | None:
        if kind not in self._kinds or not is_worth_a_point(self._geometry, position):
            return None
        tables = list(tables)
        for index, block in state_blocks.items():
            column = (position - 1) // self._geometry.groups[index].tokens_per_block
            tables[index] = [NULL_BLOCK] * column + [block]
        point = self._schema.point(admission.chain.point_key(position), position, kind)
        snapshot = Snapshot(point, tables)
        for index, table, tokens in snapshot.reads(self._geometry):
            columns = self._geometry.groups[index].columns(tokens)
            if columns.stop > len(table) or NULL_BLOCK in table[columns.start : columns.stop]:
                return None  # The engine has let go of part of a window.
        return snapshot

    def _store(
        self,
        admission: Admission,
        skip_chunks: int,
        position: int,
        tables: Tables,
        snapshots: Iterable[Snapshot | None],
    ) -> Store | None:
        kept = [snapshot for snapshot in snapshots if snapshot]
        depth = position // self._geometry.chunk_tokens
        if depth <= skip_chunks and not kept:
            return None
        admission.offered_chunks = max(admission.offered_chunks, depth)
        return Store(admission.chain.keys(position), min(skip_chunks, depth), tables, kept)


def state_step_tokens(kv_cache_manager: Any, groups: Sequence[EngineGroup]) -> int:
    """The grid on which vLLM retains a state at a shared prefix's end."""
    if kv_cache_manager.mamba_shared_prefix_checkpoint:
        return int(kv_cache_manager.block_pool.hash_block_size)
    return max((g.block_size for g in groups if g.kind is GroupKind.STATE), default=1)
