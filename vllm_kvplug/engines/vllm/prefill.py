"""What a prefill leaves in the pool: its chunks, and a resume point at each planned position.

vLLM holds one running state per request, which is right only for the end of the last step. So a
step is cut at a planned position, and workers copy the state to spare blocks before the next step
overwrites it. A state is stored only if we know for certain which position it is from.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvplug.connector.jobs import BlockCopy, Snapshot, StoreJob, Tables, snapshot_at
from vllm_kvplug.connector.lookups import SchedulerContext
from vllm_kvplug.connector.request import RequestState
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.interfaces import VllmRequest
from vllm_kvplug.engines.vllm.metrics import ConnectorStats
from vllm_kvplug.engines.vllm.pending_stores import PendingStores
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.projection.regions import NULL_BLOCK

Checkpoint = tuple[int, int, int]
"""A state that vLLM's own cache retains: its group, block and position."""


class PrefillStores:
    def __init__(
        self,
        vllm_config: Any,
        context: SchedulerContext,
        groups: Sequence[compat.EngineGroup],
        pending: PendingStores,
        stats: ConnectorStats,
        cuts_steps: bool,
    ) -> None:
        """`cuts_steps` says whether vLLM calls `step_end`."""
        self._schema, self._geometry = context.schema, context.schema.geometry
        self._planner, self._limits = context.points.planner, context.points.planner.limits
        self._pending, self._stats, self._cuts_steps = pending, stats, cuts_steps
        self._retention_tokens: int | None = (
            vllm_config.cache_config.prefix_cache_retention_interval
        )
        self._decode_shaped_tokens = compat.step_tokens_taken_for_decoding(vllm_config)
        self._states = {i: group for i, group in enumerate(groups) if group.kind.is_recurrent}
        self._checkpoints_in_kernel = any(g.checkpoints_in_kernel for g in self._states.values())

    def choose_points(self, request: VllmRequest, state: RequestState) -> None:
        """Call after each of vLLM's own lookups, since they reset `shared_prefix_boundary`."""
        state.choose_points(request.shared_prefix_boundary)
        if self._states and not self._cuts_steps:
            # The fallback for one point: vLLM ends a step at this field, and retains the state.
            own = self._vllm_checkpoint(state)
            others = (position for position in state.wanted_points if position != own)
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, *others, 0)

    def step_end(
        self, state: RequestState | None, budgeted: range, kept: range, hash_tokens: int
    ) -> int:
        """Where a step ends. Of the `budgeted` tokens, vLLM `kept` what leaves a drafter its
        lookahead."""
        if budgeted and not kept and budgeted.stop % hash_tokens == 0:
            # Multi-module MTP: vLLM must stop at this checkpoint, but refuses to because the
            # prompt ends just after it. It would wait for ever, so stop there. The drafter then
            # guesses at its lookahead, which may cost accepted drafts: store none of those rows.
            if state:
                state.may_store = False
            return budgeted.stop
        stop = self._cut(state, kept) if state and state.may_store else kept.stop
        # The V1 runner would run a step of this length as a decode. A chat's last step is its
        # generation prompt, which has a fixed length, so every chat could be affected.
        if stop - kept.start == self._decode_shaped_tokens:
            stop -= max(self._limits.lookahead_tokens, 1)
        return stop

    def after_step(
        self, state: RequestState, step: range, tables: Tables, checkpoints: Iterable[Checkpoint]
    ) -> StoreJob | None:
        """What can be stored once the step that computes the tokens `step` has run."""
        reached = min(step.stop, state.prefill_tokens, state.chain.last_position)
        reached = min(reached, self._limits.capacity_tokens)
        if self._states:
            snapshots = self._state_snapshots(state, step, reached, tables, checkpoints)
        else:
            # vLLM frees a window's blocks only before the next step.
            wanted = state.wanted_points
            due = [position for position in wanted if position <= reached]
            snapshots = (
                snapshot_at(self._schema, state.chain, p, wanted.pop(p), tables) for p in due
            )
        return state.store(reached, state.stored_chunks, tables, snapshots)

    def _cut(self, state: RequestState, step: range) -> int:
        """Where `step` must end in order to leave a state at the next wanted point."""
        # With a drafter, the versions of vLLM differ in where they put their own checkpoint.
        in_kernel = self._checkpoints_in_kernel and not self._limits.lookahead_tokens
        uncut = self._vllm_checkpoint(state) if in_kernel else None
        cuts = (p for p in state.wanted_points if step.start < p < step.stop and p != uncut)
        if (cut := next(cuts, None)) is None:
            return step.stop
        if not self._checkpoints_in_kernel:
            return cut
        # vLLM left out its stops at block boundaries, since the kernel would checkpoint a whole
        # step. Without them its own cache gets no state, or a mid-block one under a block's hash.
        size = max(group.block_size for group in self._states.values())
        stops = step.start + -step.start % size, cut - cut % size, cut
        return min(stop for stop in stops if step.start < stop <= cut)

    def _vllm_checkpoint(self, state: RequestState) -> int | None:
        """The last position in the prefill at which vLLM retains a state for its own cache."""
        grid = self._limits.checkpoint_tokens
        last = state.prefill_tokens - max(self._limits.lookahead_tokens, 1)
        return last - last % grid if grid else None

    def _state_snapshots(
        self,
        state: RequestState,
        step: range,
        reached: int,
        tables: Tables,
        checkpoints: Iterable[Checkpoint],
    ) -> Iterator[Snapshot | None]:
        wanted = state.wanted_points
        if self._hands_over_its_hit(state, step):
            yield snapshot_at(self._schema, state.chain, step.start, wanted.pop(step.start), tables)
        for position, blocks in self._verified(state, step, tables, checkpoints).items():
            if position <= reached and (position in wanted or self._keeps(state, position)):
                kind = wanted.pop(position, PointKind.BOUNDARY)
                its_tables = self._with_states(tables, position, blocks)
                yield snapshot_at(self._schema, state.chain, position, kind, its_tables)
        if self._cuts_steps and step.stop in wanted and step.stop <= reached:
            yield self._running_state(state, step.stop, wanted.pop(step.stop), tables)

    def _hands_over_its_hit(self, state: RequestState, step: range) -> bool:
        """Whether vLLM's own cache gave the state to hand over, so that no step ends there.

        At a block boundary, the step runs in the next block and leaves that state as it is.
        """
        sizes = (self._geometry.groups[index].tokens_per_block for index in self._states)
        return (
            state.outgoing is not None
            and state.outgoing.position == step.start == state.local_tokens
            and step.start in state.wanted_points
            and all(step.start % size == 0 for size in sizes)
        )

    def _keeps(self, state: RequestState, position: int) -> bool:
        """Whether to store a checkpoint of vLLM's that the planner did not ask for."""
        interval = self._retention_tokens
        asked_for = interval is None or (interval > 0 and position % interval == 0)
        return (
            (asked_for or not self._cuts_steps)
            # A state after the whole prompt serves no resend, and the request's end is deeper.
            and position < state.prefill_tokens
            and self._planner.allows(position, PointKind.BOUNDARY)
        )

    def _running_state(
        self, state: RequestState, position: int, kind: PointKind, tables: Tables
    ) -> Snapshot | None:
        """The state at the end of this step, which the workers copy to spare blocks."""
        running = snapshot_at(self._schema, state.chain, position, kind, tables)
        if running is None:
            return None
        if (spares := self._pending.take_spare_blocks(len(self._states))) is None:
            if state.outgoing and state.outgoing.position == position:
                # Decode would redo the prefill, so waiting for the store is the lesser cost.
                return replace(running, is_running_state=True)
            self._stats.skipped(kind, "no_free_block")
            return None
        targets = dict(zip(self._states, spares, strict=True))
        copies = [
            BlockCopy(index, tables[index][self._column(index, position)], target)
            for index, target in targets.items()
        ]
        return Snapshot(running.point, self._with_states(tables, position, targets), copies)

    def _with_states(self, tables: Tables, position: int, blocks: Mapping[int, int]) -> Tables:
        """`tables`, but with each state group's state for `position` in its one of `blocks`."""
        return [
            [NULL_BLOCK] * self._column(i, position) + [blocks[i]] if i in blocks else table
            for i, table in enumerate(tables)
        ]

    def _column(self, group_index: int, position: int) -> int:
        return (position - 1) // self._geometry.groups[group_index].tokens_per_block

    def _verified(
        self, state: RequestState, step: range, tables: Tables, checkpoints: Iterable[Checkpoint]
    ) -> dict[int, dict[int, int]]:
        """The checkpoints whose position is certain, because a step ended or a kernel wrote one
        there. Maps each position to every state group's block."""
        states: dict[int, dict[int, int]] = defaultdict(dict)
        for index, block, position in checkpoints:
            # A kernel leaves its checkpoint in the column before the step's last.
            column = self._geometry.groups[index].columns(step).stop - 2
            from_kernel = (
                self._states[index].checkpoints_in_kernel
                and step.start < position < step.stop
                and column >= 0
                and tables[index][column] == block
            )
            if from_kernel or position in state.step_ends:
                states[position][index] = block
        return {at: blocks for at, blocks in states.items() if len(blocks) == len(self._states)}
