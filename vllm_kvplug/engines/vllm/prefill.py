"""What a prefill leaves in the pool: its chunks, and a resume point at each planned position.

vLLM holds one running state per request, which is right only for the end of the last step. So a
step is cut at a planned position, and workers copy the state to spare blocks before the next step
overwrites it. A state is stored only where its position is proven.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from vllm_kvplug.connector.jobs import BlockCopy, Snapshot, Store, Tables
from vllm_kvplug.engines.vllm.admission import Admission
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.engines.vllm.holds import Holds
from vllm_kvplug.engines.vllm.metrics import Stats
from vllm_kvplug.engines.vllm.offers import snapshot_at, store_up_to
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.planner import Planner, Prompt
from vllm_kvplug.prefix.requested import read_requested
from vllm_kvplug.prefix.sampling import KindSampler
from vllm_kvplug.prefix.shards import Schema

Checkpoint = tuple[int, int, int]
"""A state that vLLM's own cache retains: its group, block and position."""


class Prefills:
    def __init__(
        self,
        schema: Schema,
        groups: Sequence[EngineGroup],
        planner: Planner,
        sampler: KindSampler,
        holds: Holds,
        stats: Stats,
        cuts_steps: bool,
        retention_tokens: int | None,
    ) -> None:
        """`retention_tokens` is vLLM's `--prefix-cache-retention-interval`."""
        self._schema, self._geometry = schema, schema.geometry
        self._planner, self._limits = planner, planner.limits
        self._sampler = sampler
        self._holds = holds
        self._stats = stats
        self._cuts_steps = cuts_steps
        self._retention_tokens = retention_tokens
        self._states = {i: group for i, group in enumerate(groups) if group.kind.is_recurrent}
        self._checkpoints_in_kernel = any(g.checkpoints_in_kernel for g in self._states.values())

    def plan(self, admission: Admission, hit: Hit) -> None:
        """Choose the prompt's resume points. Call it after each of vLLM's own lookups."""
        request = admission.request
        if admission.planned_for != hit:
            admission.wanted_points = self._choose_points(admission, hit)
            admission.planned_for = hit
            admission.offered_chunks = hit.resident_chunks
        if self._states and not self._cuts_steps:
            # vLLM ends a step there and retains the state. Each of its lookups resets the field.
            own = self._own_checkpoint(admission)
            others = (position for position in admission.wanted_points if position != own)
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, *others, 0)

    def step_end(self, admission: Admission, step: range) -> int:
        """Where to end a step that vLLM would give the tokens `step`."""
        # With a drafter, the versions of vLLM differ in where they put their own checkpoint.
        in_kernel = self._checkpoints_in_kernel and not self._limits.lookahead_tokens
        uncut = self._own_checkpoint(admission) if in_kernel else None
        cuts = (p for p in admission.wanted_points if step.start < p < step.stop and p != uncut)
        if (cut := next(cuts, None)) is None:
            return step.stop
        if not self._checkpoints_in_kernel:
            return cut
        # vLLM left out its stops at block boundaries, since the kernel would checkpoint a whole
        # step. Without them its own cache gets no state, or a mid-block one under a block's hash.
        size = max(group.block_size for group in self._states.values())
        stops = step.start + -step.start % size, cut - cut % size, cut
        return min(stop for stop in stops if step.start < stop <= cut)

    def after_step(
        self, admission: Admission, step: range, tables: Tables, checkpoints: Iterable[Checkpoint]
    ) -> Store | None:
        """What can be stored once the step that computes the tokens `step` has run."""
        reached = min(step.stop, admission.prefill_tokens, admission.chain.last_position)
        reached = min(reached, self._limits.capacity_tokens)
        if self._states:
            snapshots = self._state_snapshots(admission, step, reached, tables, checkpoints)
        else:
            snapshots = self._row_snapshots(admission, reached, tables)
        return store_up_to(admission, reached, admission.offered_chunks, tables, snapshots)

    def _choose_points(self, admission: Admission, hit: Hit) -> dict[int, PointKind]:
        request = admission.request
        last = min(request.num_prompt_tokens, admission.chain.last_position)
        allowed = range(self._planner.first_position, last + 1)
        requested = read_requested(request.kv_transfer_params, allowed)
        if not admission.preemptions and admission.planned_for is None:
            self._stats.skipped(PointKind.REQUESTED, "invalid", requested.ignored)
        places = [item.mm_position for item in request.mm_features]
        media = [range(place.offset, place.offset + place.length) for place in places]
        prompt = Prompt(
            request.all_token_ids, request.num_prompt_tokens, requested.positions, media
        )
        # vLLM's own cache may know of a shared prefix whose chunks the pool has lost.
        hit = replace(hit, matched_tokens=max(hit.matched_tokens, request.shared_prefix_boundary))
        points = self._planner.plan(prompt, hit, admission.local_tokens)
        if not self._geometry.needs_point:
            return points

        if hit.point:
            self._sampler.record_hit(hit.point.kind, hit.point.key)
        for position, kind in list(points.items()):
            if not self._sampler.admits(kind):
                self._stats.skipped(points.pop(position), "never_hits")
        return points

    def _own_checkpoint(self, admission: Admission) -> int | None:
        """The last position in the prefill at which vLLM retains a state for its own cache."""
        grid = self._limits.checkpoint_tokens
        last = admission.prefill_tokens - max(self._limits.lookahead_tokens, 1)
        return last - last % grid if grid else None

    def _row_snapshots(
        self, admission: Admission, reached: int, tables: Tables
    ) -> Iterator[Snapshot | None]:
        """Rows need no cut: vLLM frees a window's blocks only before the next step."""
        wanted = admission.wanted_points
        for position in [each for each in wanted if each <= reached]:
            yield snapshot_at(self._schema, admission, position, wanted.pop(position), tables, {})

    def _state_snapshots(
        self,
        admission: Admission,
        step: range,
        reached: int,
        tables: Tables,
        checkpoints: Iterable[Checkpoint],
    ) -> Iterator[Snapshot | None]:
        wanted = admission.wanted_points
        for position, blocks in self._proven(admission, step, tables, checkpoints).items():
            if position <= reached and (position in wanted or self._keeps(admission, position)):
                kind = wanted.pop(position, PointKind.BOUNDARY)
                yield snapshot_at(self._schema, admission, position, kind, tables, blocks)
        if self._cuts_steps and step.stop in wanted and step.stop <= reached:
            yield self._running_state(admission, step.stop, wanted.pop(step.stop), tables)

    def _keeps(self, admission: Admission, position: int) -> bool:
        """Whether to store a checkpoint of vLLM's that the planner did not ask for."""
        interval = self._retention_tokens
        asked_for = interval is None or (interval > 0 and position % interval == 0)
        return (
            (asked_for or not self._cuts_steps)
            # A state after the whole prompt serves no resend, and the request's end is deeper.
            and position < admission.prefill_tokens
            and self._planner.allows(position, PointKind.BOUNDARY)
        )

    def _running_state(
        self, admission: Admission, position: int, kind: PointKind, tables: Tables
    ) -> Snapshot | None:
        """The state at the end of this step, by way of spare blocks."""
        running = snapshot_at(self._schema, admission, position, kind, tables, {})
        if running is None:
            return None
        if (spares := self._holds.take_spare_blocks(len(self._states))) is None:
            self._stats.skipped(kind, "no_free_block")
            return None
        tables, copies = list(tables), []
        for index, spare in zip(self._states, spares, strict=True):
            column = (position - 1) // self._geometry.groups[index].tokens_per_block
            copies.append(BlockCopy(index, tables[index][column], spare))
            tables[index] = [*tables[index][:column], spare]
        return Snapshot(running.point, tables, copies)

    def _proven(
        self, admission: Admission, step: range, tables: Tables, checkpoints: Iterable[Checkpoint]
    ) -> dict[int, dict[int, int]]:
        """The checkpoints that a step's end or a kernel left: by position, every group's block."""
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
            if from_kernel or position in admission.step_ends:
                states[position][index] = block
        return {at: blocks for at, blocks in states.items() if len(blocks) == len(self._states)}
