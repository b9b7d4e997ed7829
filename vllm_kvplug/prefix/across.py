"""One lookup under our own keys and under each sibling's.

The searches advance in step and share each round trip. A sibling's keys are hashed only as far as
something is stored under them. Of the searches that find a prefix in a tier, only the deepest reads
it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.lookup import Hit, Search, Steps, TierCosts
from vllm_kvplug.prefix.queries import (
    OWN,
    Across,
    Answers,
    ChunksFound,
    Fetch,
    Match,
    Matched,
    ScopedQuery,
    SearchCells,
    SearchPoints,
)
from vllm_kvplug.prefix.siblings import Sibling, SiblingEntries

_MATCH_GROWTH = 32


class SiblingSearch(Search):
    def __init__(self, sibling: Sibling, chain: Chain, above: int, limit: int) -> None:
        self.namespace, self.sibling, self._our_limit = sibling.advert.namespace, sibling, limit
        if not sibling.schema.geometry.needs_point:
            limit += sibling.step_tokens  # A point just past our limit can be loaded in part.
        super().__init__(chain, sibling.schema, above, limit)

    @property
    def position(self) -> int:
        position = min(super().position, self._our_limit)
        return position - position % self.sibling.step_tokens

    def entries(self) -> SiblingEntries:
        point = self.hit().point
        reached = point.position if point else self.position + self._size - 1
        return SiblingEntries(self.sibling.advert, self._chain.keys(reached), point)

    def _search_chunks(
        self, known: int, last: int, costs: TierCosts
    ) -> Steps[Sequence[ChunksFound]]:
        if last > known + 1:
            answers = yield from super()._search_chunks(known, known + 1, costs)
            if min(answer.stored_chunks for answer in answers) <= known:
                return answers
        return (yield from super()._search_chunks(known, last, costs))

    def _match(self) -> Steps[Sequence[Matched]]:
        depth, last = 1, self._chain.last_position // self._size
        while True:
            matches: Sequence[Matched] = yield Match(
                self._chain.keys(min(depth, last) * self._size)
            )
            if depth >= last or min(match.resident_chunks for match in matches) < depth:
                return matches
            depth *= _MATCH_GROWTH

    def _search_cells(self, keys: list[Key], depths: Sequence[int]) -> SearchCells:
        return SearchCells(keys, {})  # The first release's markers would double a miss's questions.

    def _search_points(self, keys: list[Key], depths: Sequence[int]) -> SearchPoints:
        return SearchPoints(keys, may_be_spread=True)

    def _is_usable(self, position: int) -> bool:
        return self.sibling.can_resume_at(position)


def in_memory(searches: Sequence[Search]) -> Steps[None]:
    yield from _in_step({search.namespace: search.in_memory() for search in searches})


def in_tiers(searches: Sequence[Search], costs: TierCosts) -> Steps[None]:
    """Our own search is the first, and so wins a tie."""
    _compare(searches)
    steps = {search.namespace: search.in_tiers(costs) for search in searches}
    fetches = yield from _in_step(steps)
    reach = {s: s.reach_of(fetches[s.namespace]) for s in searches if s.namespace in fetches}
    for search in sorted(reach, key=lambda search: -reach[search]):
        if reach[search] > _compare(searches):
            name = search.namespace
            query: ScopedQuery | None = fetches[name]
            while query:
                query = _resume(steps[name], (yield from ask({name: query}))[name])


def deepest(own: Hit, siblings: Sequence[SiblingSearch], above: int) -> Hit:
    """`own`, or a sibling's hit if that is deeper. Its `resident_chunks` are always our own."""
    hits = [own, *(search.hit() for search in siblings)]
    hit = replace(own, matched_tokens=max(each.matched_tokens for each in hits))
    best = max(siblings, key=lambda search: search.position)
    if best.position <= max(own.position, above):
        return replace(hit, is_cut_short=any(each.is_cut_short for each in hits))
    return replace(
        best.hit(),
        position=best.position,
        point=None,
        resident_chunks=own.resident_chunks,
        matched_tokens=hit.matched_tokens,
        sibling=best.entries(),
    )


def ask(queries: Mapping[Key, ScopedQuery]) -> Steps[dict[Key, Sequence[Any]]]:
    """Each namespace's answers from every host, in one round trip."""
    if list(queries) == [OWN]:
        return {OWN: (yield queries[OWN])}
    hosts: Sequence[Answers] = yield Across(list(queries), list(queries.values()))
    return {name: [host.answers[index] for host in hosts] for index, name in enumerate(queries)}


def _in_step(steps: Mapping[Key, Steps[None]]) -> Steps[dict[Key, Fetch]]:
    """Advance each until it ends, or wants to fetch. Returns those fetches."""
    fetches = {}
    answers: Mapping[Key, Sequence[Any] | None] = dict.fromkeys(steps)
    while answers:
        queries = {}
        for name, its_answers in answers.items():
            query = _resume(steps[name], its_answers)
            if isinstance(query, Fetch):
                fetches[name] = query
            elif query:
                queries[name] = query
        answers = (yield from ask(queries)) if queries else {}
    return fetches


def _resume(steps: Steps[None], answers: Any) -> Any:
    try:
        return steps.send(answers)
    except StopIteration:
        return None


def _compare(searches: Sequence[Search]) -> int:
    """Tell each search how deep the best of them is, which a tier has to beat."""
    best = max(search.position for search in searches)
    for search in searches:
        search.rival_position = best
    return best
