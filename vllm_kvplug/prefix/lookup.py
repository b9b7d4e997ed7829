"""The deepest position that every group can restore on every host.

A lookup does no I/O: it yields queries, and is sent one answer from each host's pool.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.queries import Fetch, Fetched, Find, Found, Match, Matched, Query
from vllm_kvplug.prefix.shards import Schema

MAX_CANDIDATES = 8192
MAX_POINT_FETCHES = 3


class Candidate(NamedTuple):
    """A stored resume point that lies on the prompt."""

    key: Key
    position: int
    kind: PointKind


@dataclass(frozen=True, slots=True)
class Hit:
    position: int = 0
    """Where the request can continue; 0 is a miss."""
    point: Candidate | None = None
    """None where chunks alone reach `position`."""
    tier: str | None = None
    """Where the pool had to fetch it from."""
    resident_chunks: int = 0
    matched_tokens: int = 0
    """How far the prompt follows stored chunks, with or without a resume point."""

    def shortfall_tokens(self, prompt_tokens: int, local_tokens: int = 0) -> int:
        """What a model that needs resume points must compute again, though chunks hold it."""
        reusable_tokens = min(self.matched_tokens, prompt_tokens - 1)
        return max(reusable_tokens - max(self.position, local_tokens), 0)


Lookup = Generator[Query, Sequence[Any], Hit]


def look_up(chain: Chain, schema: Schema, above: int, limit: int) -> Lookup:
    """Find the deepest position `p`, `above < p <= limit`, and make what it needs resident."""
    geometry, size = schema.geometry, chain.chunk_tokens
    limit = min(limit, chain.last_position)
    keys = chain.keys(chain.last_position)
    matches: Sequence[Matched] = yield Match(keys)
    resident = min(match.resident_chunks for match in matches)
    stored = min(match.stored_chunks for match in matches)
    matched_tokens = stored * size
    tier = None

    def reach(chunks: int) -> int:
        """How far chunks get with no resume point. The last may be loaded in part."""
        position = 0 if geometry.needs_point else min(chunks * size, limit)
        return position - position % geometry.position_step_tokens

    floor = max(above, reach(stored))
    ceiling = min(limit, matched_tokens + size - 1)
    positions = [p for p in _in_all(m.positions for m in matches) if floor < p <= ceiling]
    candidates = yield from _find(chain, sorted(positions, reverse=True)[:MAX_CANDIDATES])

    fetches = 0
    for point, point_resident in candidates:
        depth = point.position // size
        if depth > stored:
            continue
        if (depth > resident or not point_resident) and fetches < MAX_POINT_FETCHES:
            fetches += 1
            fetched: Sequence[Fetched] = yield Fetch(keys[: depth + 1], schema.point(*point))
            point_resident = all(answer.point_resident for answer in fetched)
            chunks, tier = _chunks_and_tier(fetched, tier)
            if chunks < depth:
                resident = stored = chunks
            resident = max(resident, chunks)
        if depth <= resident and point_resident:
            return Hit(point.position, point, tier, resident, matched_tokens)

    if reach(stored) > max(above, reach(resident)):
        fetched = yield Fetch(keys[: stored + 1], None)
        resident, tier = _chunks_and_tier(fetched, tier)
    position = reach(resident)
    return Hit(position if position > above else 0, None, tier, resident, matched_tokens)


def run(lookup: Lookup, ask: Callable[[Query], Any]) -> Hit:
    """Run a lookup to its end against one pool."""
    try:
        query = next(lookup)
        while True:
            query = lookup.send([ask(query)])
    except StopIteration as end:
        hit: Hit = end.value
        return hit


def _find(
    chain: Chain, positions: Sequence[int]
) -> Generator[Query, Sequence[Found], list[tuple[Candidate, bool]]]:
    """The stored points at `positions`, and whether each is resident."""
    if not positions:
        return []
    keys = [chain.point_key(position) for position in positions]
    answers = yield Find(keys)
    kinds = dict(zip(answers[0].stored, answers[0].kinds, strict=True))
    resident = _in_all(answer.resident for answer in answers)
    return [
        (Candidate(keys[index], positions[index], kinds[index]), index in resident)
        for index in sorted(_in_all(answer.stored for answer in answers))
    ]


def _chunks_and_tier(answers: Sequence[Fetched], tier: str | None) -> tuple[int, str | None]:
    chunks = min(answer.resident_chunks for answer in answers)
    return chunks, next((answer.tier for answer in answers if answer.tier), tier)


def _in_all(lists: Iterable[Iterable[int]]) -> set[int]:
    return set.intersection(*map(set, lists))
