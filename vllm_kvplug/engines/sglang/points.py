"""Follows each request's resume points from the planner's choice to SGLang's radix tree.

1. `record_lookup` notes how far the prompt follows stored chunks.
2. When the scheduler first sizes the request's prefill, the planner chooses its points.
3. `cut` ends a prefill step at a point that SGLang would otherwise run past.
4. `take_within` and `take_at` hand out the points as their tokens enter the tree.

Every rank runs these calls in the same order on the same values, and so makes the same choices.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.points import PointChooser, Points
from vllm_kvplug.engines.sglang.config import reads_prompt_positions
from vllm_kvplug.engines.sglang.interfaces import Req
from vllm_kvplug.engines.sglang.lookups import AgreedHit, RankLookup
from vllm_kvplug.engines.sglang.metrics import LinkerMetrics
from vllm_kvplug.engines.sglang.options import options_of
from vllm_kvplug.engines.sglang.paging import grid_tokens
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.planner import EngineLimits, Planner, Prompt
from vllm_kvplug.prefix.requested import read_requested
from vllm_kvplug.projection.geometry import Geometry

CHECKPOINTS_PARAM = "kvplug_checkpoints"
"""The key in a request's `custom_params`, where SGLang allows no list inside an object."""


@dataclass(slots=True)
class _RequestPoints:
    pending: Points
    """The prompt's points that have not been handed out, the shallowest first."""
    ended: bool = False
    """Whether the end of the reply has been considered."""


class PointTracker:
    def __init__(
        self, geometry: Geometry, settings: Settings, marks: ChatMarks | None, is_eagle: bool
    ) -> None:
        self._geometry, self.metrics = geometry, LinkerMetrics()
        self._has_state = geometry.has_states
        self._grid_tokens, self.sibling_grid_tokens = grid_tokens(geometry), 1
        # Under EAGLE a tree with no states keys each token together with the next. So a step's last
        # page enters the tree a step late, and a hit ends at least two tokens before the prompt.
        keys_pairs = is_eagle and not self._has_state
        self._lag_tokens = self._grid_tokens if keys_pairs else 0
        limits = EngineLimits(
            step_tokens=self._grid_tokens,
            checkpoint_tokens=self._grid_tokens,
            lookahead_tokens=2 if keys_pairs else 0,
        )
        self._planner = Planner(
            geometry, limits, marks, settings.resume_points, settings.min_resume_tokens
        )
        self.chooser = PointChooser(self._planner)
        self._matched_tokens = WeakKeyDictionary[Req, int]()
        self._plans = WeakKeyDictionary[Req, _RequestPoints]()

    def record_lookup(self, lookup: RankLookup, found: AgreedHit) -> None:
        self._matched_tokens[lookup.request] = found.matched_tokens
        if found.kind is not None:
            self.chooser.sampler.record_hit(found.kind, lookup.chain.point_key(found.position))
        if self._geometry.needs_point:
            reused_tokens = max(found.position, lookup.local_tokens)
            self.metrics.add("shortfall_tokens", max(found.matched_tokens - reused_tokens, 0))

    def cut(self, request: Req, step: range) -> int | None:
        """How many of the tokens `step` to prefill now; None for all."""
        if reads_prompt_positions(request) or not options_of(request).store_tokens:
            return None
        grid = self._grid_tokens
        last_state = step.start + len(step) // grid * grid
        kept = last_state if self._has_state else self._last_page(step.stop)
        first = step.start + grid - self._lag_tokens
        passed = [at for at in self._plan(request).pending if first <= at < kept]
        if not passed:
            return None
        # In a step that crosses its own branch, SGLang keeps that in place of the step's end.
        branch = _branch(request)
        point = branch if max(first, 1) <= branch < passed[0] else passed[0]
        return (point + self._lag_tokens - step.start) // grid * grid

    def take_within(self, request: Req, end: int) -> Points:
        """The points up to `end`, where a node ends. A model with states has none inside a node."""
        if self._has_state:
            return {}
        pending, kept = self._plan(request).pending, self._last_page(request.extend_end or end)
        # If the step could not be cut, the planned window is gone. Keep the one that is left.
        was_not_cut = self._geometry.needs_point and pending and max(pending) < kept
        if was_not_cut and self._planner.allows(kept, PointKind.BOUNDARY):
            pending[kept] = PointKind.BOUNDARY
        return _pop_before(pending, end + 1)

    def take_at(self, request: Req, end: int) -> Points:
        """The point, if any, for `end`, where the request's insert into the tree has ended."""
        plan, prompt_tokens = self._plan(request), len(request.origin_input_ids)
        kind = None
        if not self._has_state:
            kind = plan.pending.pop(end, None)
        elif end <= prompt_tokens:
            kind = self._kind_of_state(plan, request, end)
        if kind is not None and self._planner.allows(end, kind):
            return {end: kind}
        if request.finished() and end >= prompt_tokens and not plan.ended:
            plan.ended = True
            if self.chooser.wants_end(end):
                return {end: PointKind.END}
        return {}

    def _kind_of_state(self, plan: _RequestPoints, request: Req, position: int) -> PointKind | None:
        """Why to store the state at `position`, if at all. It replaces the planned points from
        there on that no later step can leave a state for."""
        due = _pop_before(plan.pending, (request.extend_end or position) + self._grid_tokens)
        served = [kind for at, kind in due.items() if at >= position]
        if served:
            return served[0]
        # The step could not be cut. Rather than no state in the whole prompt, keep this one.
        return PointKind.BOUNDARY if due and not plan.pending else None

    def _last_page(self, step_end: int) -> int:
        """Where a step's last page starts. After the step, SGLang frees all earlier windows."""
        return (step_end - 1) // self._grid_tokens * self._grid_tokens

    def _plan(self, request: Req) -> _RequestPoints:
        if request not in self._plans:
            # SGLang's own tree knows a branch to the page, and the pool only to the chunk.
            matched_tokens = max(self._matched_tokens.get(request, 0), _branch(request))
            hit = Hit(request.prefix_len, matched_tokens=matched_tokens)
            prompt, ignored = read_prompt(request)
            self.metrics.add("ignored_checkpoints", ignored)
            # A decode server leaves the prompt to the prefill server, if that has a linker.
            is_ours = not request.linker_offload_skip_prefix_len
            planned = (
                self.chooser.in_prompt(prompt, hit, 0, self.sibling_grid_tokens) if is_ours else {}
            )
            self._plans[request] = _RequestPoints(planned)
        return self._plans[request]


def read_prompt(request: Req) -> tuple[Prompt, int]:
    """The prompt, and how many of the positions that its client asked for are invalid."""
    tokens = request.origin_input_ids
    named = (request.sampling_params.custom_params or {}).get(CHECKPOINTS_PARAM)
    requested = read_requested({"kvplug": {"checkpoints": named}}, range(1, len(tokens) + 1))
    items = request.multimodal_inputs.mm_items if request.multimodal_inputs else ()
    spans = sorted(span for item in items for span in item.offsets or ())
    media = [range(first, last + 1) for first, last in spans]
    return Prompt(tokens, len(tokens), requested.positions, media), requested.ignored


def _branch(request: Req) -> int:
    """Where the prompt leaves a path of SGLang's tree that has no state or window there; or 0."""
    return request.mamba_branching_seqlen or request.swa_branching_seqlen or 0


def _pop_before(points: Points, stop: int) -> Points:
    return {at: points.pop(at) for at in list(points) if at < stop}
