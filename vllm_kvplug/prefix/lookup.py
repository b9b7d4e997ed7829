"""Finds the deepest position that every group can restore on every host.

A lookup does no I/O: it yields queries, and is sent one answer from each host's pool. Memory
answers first. Tiers are searched only if they could add enough tokens, from coarse to fine: chunks,
then the cells that follow a chunk, then the positions in a cell. Every key comes from this prompt's
own tokens, so the number of queries does not depend on what others have stored.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vllm_kvplug.prefix.entries import Point, PointKind
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.queries import (
    OWN,
    CellsFound,
    ChunksFound,
    Fetch,
    Fetched,
    Find,
    Found,
    Match,
    Matched,
    Query,
    SearchCells,
    SearchChunks,
    SearchPoints,
)
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.prefix.siblings import SiblingEntries

MAX_CANDIDATES = 8192
MAX_POINT_FETCHES = 3
DEPTHS_PER_SEARCH = (2, 4, 8)
"""Each search looks under this many more chunks that have resume points in a tier. Those points
may be other prompts', which branch off there."""
CELLS_PER_SEARCH = 4


@dataclass(frozen=True, slots=True)
class Hit:
    position: int = 0
    """Where the request can continue; 0 is a miss."""
    point: Point | None = None
    """None where chunks alone reach `position`."""
    tier: str | None = None
    """The tier that the pool had to fetch it from."""
    resident_chunks: int = 0
    matched_tokens: int = 0
    """How far the prompt follows stored chunks, with or without a resume point."""
    is_cut_short: bool = False
    """Whether a tier claimed more, which did not arrive in time or at all."""
    shared_chunk: Key | None = None
    """The key of the hit's last chunk, if that is a `SharedChunk`."""
    sibling: SiblingEntries | None = None
    """Set if the hit lies in another deployment's entries. `point` is then None."""

    @property
    def kind(self) -> PointKind | None:
        """That of its resume point, whoever stored it."""
        point = self.sibling.point if self.sibling else self.point
        return point.kind if point else None

    def following(self, earlier: "Hit") -> "Hit":
        """This hit from memory alone, with what an `earlier` lookup learned from the tiers."""
        return replace(
            self,
            tier=earlier.tier,
            matched_tokens=max(self.matched_tokens, earlier.matched_tokens),
            is_cut_short=earlier.is_cut_short and self.point == earlier.point,
        )

    def shortfall_tokens(self, prompt_tokens: int, local_tokens: int = 0) -> int:
        """Tokens that chunks hold, but that are recomputed because no resume point is there."""
        reusable_tokens = min(self.matched_tokens, prompt_tokens - 1)
        return max(reusable_tokens - max(self.position, local_tokens), 0)


class SharedChunk(NamedTuple):
    """Another prompt's chunk, whose KV is also this prompt's up to `position`. The prompt's own
    keys cannot find it, since a key covers a whole chunk. Of use only with full attention alone."""

    key: Key
    position: int


@dataclass(frozen=True, slots=True)
class TierCosts:
    """When a tier is worth waiting for."""

    min_gain_tokens: int = 128
    prefill_tokens_per_s: float = 10_000.0

    def recompute_s(self, tokens: int) -> float:
        return min(tokens / self.prefill_tokens_per_s, 3600)


Result = TypeVar("Result")
Steps = Generator[Query, Sequence[Any], Result]
Lookup = Steps[Hit]


def look_up(
    chain: Chain,
    schema: Schema,
    above: int,
    limit: int,
    costs: TierCosts | None = None,
    shared: SharedChunk | None = None,
) -> Lookup:
    """Find the deepest position `p`, `above < p <= limit`, and make what it needs resident.

    `above` is the hit in the engine's own cache. With no `costs`, only memory is asked.
    """
    search = Search(chain, schema, above, limit)
    yield from search.in_memory()
    if costs:
        yield from search.in_tiers(costs)
    return (yield from search.into_shared_chunk(shared))


def run(lookup: Lookup, ask: Callable[[Any], Any]) -> Hit:
    """Run a lookup to its end against one pool."""
    try:
        query = next(lookup)
        while True:
            query = lookup.send([ask(query)])
    except StopIteration as end:
        hit: Hit = end.value
        return hit


class Search:
    """Under one deployment's keys."""

    namespace = OWN

    def __init__(self, chain: Chain, schema: Schema, above: int, limit: int) -> None:
        self._chain, self._schema, self._geometry = chain, schema, schema.geometry
        self._size, self._above = chain.chunk_tokens, above
        self._needs_point = schema.geometry.needs_point
        self._step_tokens = schema.geometry.position_step_tokens
        self.limit = min(limit, chain.last_position)
        self.rival_position = 0
        """What a search under other keys has reached."""
        self.matches: Sequence[Matched] = ()
        self._resident_chunks = self._stored_chunks = self._matched_chunks = 0
        self._point: Point | None = None
        self._tier: str | None = None
        self._point_fetches, self._is_cut_short = 0, False

    @property
    def position(self) -> int:
        """The deepest that it has found in the pool's memory so far."""
        return self._resident_position

    @property
    def best_position(self) -> int:
        """The deepest position that the engine, or the pool's memory, has so far."""
        return max(self._above, self.rival_position, self._resident_position)

    @property
    def _resident_position(self) -> int:
        point, position = self._point, self._chunk_position(self._resident_chunks)
        # A fetch can show that chunks under the point were evicted while the lookup waited.
        if point and point.position // self._size <= self._resident_chunks:
            return max(point.position, position)
        return position

    def hit(self) -> Hit:
        position = self._resident_position if self._resident_position > self._above else 0
        point = self._point if self._point and self._point.position == position else None
        matched_tokens = self._matched_chunks * self._size
        return Hit(
            position, point, self._tier, self._resident_chunks, matched_tokens, self._is_cut_short
        )

    def into_shared_chunk(self, shared: SharedChunk | None) -> Steps[Hit]:
        """The hit, continued into `shared` if that is resident and adds tokens."""
        if shared is None:
            return self.hit()
        position, depth = min(shared.position, self.limit), (shared.position - 1) // self._size
        position -= position % self._step_tokens
        adds_tokens = position > max(self.best_position, depth * self._size)
        if adds_tokens and depth == self._resident_chunks:
            matches: Sequence[Matched] = yield Match([*self._keys(depth), shared.key])
            if all(match.resident_chunks > depth for match in matches):
                return replace(self.hit(), position=position, point=None, shared_chunk=shared.key)
        return self.hit()

    def in_memory(self) -> Steps[None]:
        self.matches = matches = yield from self._match()
        chunks = min(match.resident_chunks for match in matches)
        self._resident_chunks = self._stored_chunks = self._matched_chunks = chunks
        positions = _in_all(match.positions for match in matches)
        self._point = next((point for point, _ in (yield from self._find(Find, positions))), None)

    def may_gain(self, costs: TierCosts) -> bool:
        """Whether a tier could add enough tokens to be worth asking."""
        has_tiers = any(match.has_tiers for match in self.matches)
        return has_tiers and self.limit - self.best_position >= costs.min_gain_tokens

    def reach_of(self, fetch: Fetch) -> int:
        """The position that it has if `fetch` succeeds."""
        return fetch.point.position if fetch.point else self._chunk_position(len(fetch.chain) - 1)

    def in_tiers(self, costs: TierCosts) -> Steps[None]:
        if not self.may_gain(costs):
            return
        # One host may have a point in memory that another has only in a tier.
        matches = self.matches
        in_memory = _in_any(match.positions for match in matches) if len(matches) > 1 else set()
        known, last = self._resident_chunks, -(-self.limit // self._size)
        for search, most_depths in enumerate(DEPTHS_PER_SEARCH):
            answers = yield from self._search_chunks(known, last, costs)
            stored = min(answer.stored_chunks for answer in answers)
            if not search:
                self._stored_chunks = stored
                self._matched_chunks = max(self._matched_chunks, stored)
            marked = _in_any(answer.depths for answer in answers)
            depths = sorted(depth for depth in marked if depth <= stored)[-most_depths:]
            if depths:
                positions = yield from self._positions_under(depths, costs)
                positions.update(p for p in in_memory if p >= depths[0] * self._size)
                if (yield from self._fetch_point(positions, depths, costs)):
                    return
            known = last = min(depths[0] - 1 if depths else stored, self._stored_chunks)
            if not marked or last < self._min_point_position // self._size:
                break
        if self._chunk_position(self._stored_chunks) > self.best_position:
            yield from self._fetch(self._stored_chunks, None, costs)
        if (point := self._point) and self._point_fetches:  # Those loads may have evicted it.
            found: Sequence[Found] = yield Find([point.key])
            self._point = point if all(answer.resident for answer in found) else None

    def _match(self) -> Steps[Sequence[Matched]]:
        matches: Sequence[Matched] = yield Match(self._chain.keys(self._chain.last_position))
        return matches

    def _search_chunks(
        self, known: int, last: int, costs: TierCosts
    ) -> Steps[Sequence[ChunksFound]]:
        recompute_s = costs.recompute_s(self.limit - self.best_position)
        answers: Sequence[ChunksFound] = yield SearchChunks(
            self._keys(last), known, self._min_point_position // self._size, recompute_s
        )
        return answers

    def _search_cells(self, keys: list[Key], depths: Sequence[int]) -> SearchCells:
        chunks = self._keys(max(depths))
        return SearchCells(keys, {depth: chunks[depth] for depth in depths})

    def _search_points(self, keys: list[Key], depths: Sequence[int]) -> SearchPoints:
        chunks = self._keys(max(depths))
        return SearchPoints(keys, [chunks[depth] for depth in depths])

    def _is_usable(self, position: int) -> bool:
        """Whether the engine can resume from a point at `position`."""
        return True

    def _keys(self, depth: int) -> list[Key]:
        """The root, and the chunks up to `depth` that the prompt has whole."""
        return self._chain.keys(min(depth * self._size, self._chain.last_position))

    @property
    def _min_point_position(self) -> int:
        """A resume point is of use only past this position."""
        return max(self.best_position, self._chunk_position(self._stored_chunks))

    def _chunk_position(self, chunks: int) -> int:
        """How far chunks get with no resume point. The last may be loaded in part."""
        if self._needs_point:
            return 0
        position = min(chunks * self._size, self.limit)
        return position - position % self._step_tokens

    def _positions_under(self, depths: Sequence[int], costs: TierCosts) -> Steps[set[int]]:
        """Where this prompt may have resume points after the chunks at `depths`."""
        step, cells = self._step_tokens, list[range]()
        for depth in reversed(depths):
            first, stop = depth * self._size, min((depth + 1) * self._size, self.limit + 1)
            starts = range(first + -first % step, stop, self._geometry.cell_tokens)
            # Other prompts often mark the cell of `best_position`, so skip it if it adds little.
            floor = self.best_position + min(costs.min_gain_tokens + step - starts.step, 1)
            useful = (start for start in reversed(starts) if start >= floor)
            cells += (range(start, min(start + starts.step, stop), step) for start in useful)
        keys = [self._chain.cell_key(cell.start) for cell in cells]
        answers: Sequence[CellsFound] = yield self._search_cells(keys, depths)
        marked = sorted(_in_any(answer.cells for answer in answers))[:CELLS_PER_SEARCH]
        return _in_any([*(cells[i] for i in marked), *(answer.positions for answer in answers)])

    def _find(
        self, query: Callable[..., Query], positions: Iterable[int]
    ) -> Steps[Iterable[tuple[Point, bool]]]:
        """The stored points at useful `positions`, deepest first, and whether each is resident."""
        floor, stop = (
            self._min_point_position,
            min(self.limit + 1, (self._stored_chunks + 1) * self._size),
        )
        usable = (p for p in positions if floor < p < stop and self._is_usable(p))
        useful = sorted(usable, reverse=True)[:MAX_CANDIDATES]
        if not useful:
            return ()
        answers: Sequence[Found] = yield query([self._chain.point_key(p) for p in useful])
        kinds = dict(zip(answers[0].stored, answers[0].kinds, strict=True))
        resident = _in_all(answer.resident for answer in answers)
        return (
            (self._schema.point(self._chain, useful[index], kinds[index]), index in resident)
            for index in sorted(_in_all(answer.stored for answer in answers))
        )

    def _fetch_point(
        self, positions: Iterable[int], depths: Sequence[int], costs: TierCosts
    ) -> Steps[bool]:
        """Load the deepest point at `positions` that a tier really has. False if none does."""
        query = partial(self._search_points, depths=depths)
        for point, is_resident in (yield from self._find(query, positions)):
            depth = point.position // self._size
            if depth > self._stored_chunks:
                continue
            if not is_resident or depth > self._resident_chunks:
                if self._point_fetches == MAX_POINT_FETCHES:
                    return False
                self._point_fetches += 1
            if self._point_fetches:
                is_resident = yield from self._fetch(depth, point, costs)
            if is_resident and depth <= self._resident_chunks:
                self._point = point
                return True
        return False

    def _fetch(self, depth: int, point: Point | None, costs: TierCosts) -> Steps[bool]:
        """Whether the point arrived. Chunks that did not arrive no longer count as stored."""
        gain_tokens = (
            point.position if point else self._chunk_position(depth)
        ) - self.best_position
        query = Fetch(self._keys(depth), point, recompute_s=costs.recompute_s(gain_tokens))
        answers: Sequence[Fetched] = yield query
        chunks = min(answer.resident_chunks for answer in answers)
        self._tier = next((answer.tier for answer in answers if answer.tier), self._tier)
        if chunks < depth:
            self._resident_chunks = self._stored_chunks = chunks
        self._resident_chunks = max(self._resident_chunks, chunks)
        has_point = all(answer.point_resident for answer in answers)
        self._is_cut_short |= chunks < depth or (point is not None and not has_point)
        return has_point


def _in_all(lists: Iterable[Iterable[int]]) -> set[int]:
    return set.intersection(*map(set, lists))


def _in_any(lists: Iterable[Iterable[int]]) -> set[int]:
    return set().union(*lists)
