"""A lookup against hosts that hold random things, beside a search of every position."""

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.lookup import MAX_POINT_FETCHES, TierCosts, look_up
from vllm_kvplug.prefix.queries import (
    CellsFound,
    ChunksFound,
    Fetched,
    Find,
    Found,
    Match,
    Matched,
    SearchCells,
    SearchChunks,
    SearchPoints,
)
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState

CHUNK = 16
ATTENTION, STATE = FullAttention(32), RecurrentState(32)


def schema_of(*groups):
    shards = [Shard(f"shard {index}", index, group, 8) for index, group in enumerate(groups)]
    return Schema.of(Geometry(groups, CHUNK), shards)


DENSE, HYBRID = schema_of(ATTENTION), schema_of(ATTENTION, STATE)


def chain_of(length):
    return Chain(derive_key(), range(length), CHUNK)


class Host:
    """A pool with some chunks and resume points in memory, and more in a tier."""

    def __init__(self, chunks, points, tier_chunks=0, tier_points=(), tier_works=True):
        self.chunks, self.points = chunks, set(points)
        self.stored_chunks, self.stored = max(chunks, tier_chunks), {*points, *tier_points}
        self.tier_works = tier_works

    def answer(self, query):
        if isinstance(query, Match):
            strangers = [7, 23]  # Where other prompts' tails hang off the same chunks.
            chunks = min(self.chunks, len(query.chain) - 1)
            return Matched(chunks, [*self.points, *strangers], has_tiers=True)
        if isinstance(query, Find | SearchPoints):
            held = self.stored if isinstance(query, SearchPoints) else self.points
            resident, stored = (self._indices(query.keys, p) for p in (self.points, held))
            return Found(resident, stored, [PointKind.END] * len(stored))
        if isinstance(query, SearchChunks):
            chunks = min(self.stored_chunks, len(query.chain) - 1)
            depths = {position // CHUNK for position in self.stored}
            return ChunksFound(chunks, [d for d in depths if query.first_depth <= d <= chunks])
        if isinstance(query, SearchCells):
            marked = {chain_of(200).cell_key(DENSE.geometry.cell_start(p)) for p in self.stored}
            return CellsFound([i for i, key in enumerate(query.cells) if key in marked], [])
        depth, position = len(query.chain) - 1, query.point and query.point.position
        if self.tier_works:
            self.chunks = max(self.chunks, min(depth, self.stored_chunks))
            self.points |= {position} & self.stored
        return Fetched(min(self.chunks, depth), position in self.points, "tier")

    def can_restore(self, schema, position, length):
        if position in self.points and position // CHUNK <= self.chunks:
            return True
        return schema is DENSE and position <= min(self.chunks, length // CHUNK) * CHUNK

    def _indices(self, keys, positions):
        held = {chain_of(200).point_key(position) for position in positions}
        return [index for index, key in enumerate(keys) if key in held]


def hit_of(schema, hosts, length, above=0):
    lookup, answers = (
        look_up(chain_of(length), schema, above, length - 1, TierCosts(min_gain_tokens=1)),
        None,
    )
    try:
        while True:
            query = lookup.send(answers)
            answers = [host.answer(query) for host in hosts]
    except StopIteration as end:
        return end.value


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.randoms(use_true_random=False), st.sampled_from([DENSE, HYBRID]))
def test_a_hit_is_the_deepest_position_that_every_host_can_restore(rng, schema):
    positions = rng.sample(range(1, 120), MAX_POINT_FETCHES)

    def some():
        return [position for position in positions if rng.randrange(4)]

    held = [
        (rng.randint(0, 7), some(), rng.randint(0, 7), some(), rng.randrange(4) > 0)
        for _ in range(rng.randint(1, 3))
    ]
    hosts, length = [Host(*each) for each in held], rng.randint(1, 130)
    above = rng.choice([0, rng.randrange(length)])
    hit = hit_of(schema, hosts, length, above)

    def deepest(hosts):
        reachable = range(above + 1, length)
        restorable = (p for p in reachable if all(h.can_restore(schema, p, length) for h in hosts))
        return max(restorable, default=0)

    assert hit.position == 0 or above < hit.position < length
    assert hit.position == 0 or all(h.can_restore(schema, hit.position, length) for h in hosts)
    in_memory = [Host(chunks, points) for chunks, points, *_ in held]
    # When a tier breaks its word, a dense model falls back to whole chunks.
    assert hit.position >= deepest(in_memory) - (CHUNK - 1 if schema is DENSE else 0)
    if all(host.tier_works for host in hosts):
        assert hit.position == deepest([Host(h.stored_chunks, h.stored) for h in hosts])


def test_a_state_at_the_prompts_last_token_is_not_used():
    assert hit_of(HYBRID, [Host(3, [48])], 48).position == 0
    assert hit_of(HYBRID, [Host(3, [48])], 49).position == 48


def test_a_state_counts_only_if_the_rows_before_it_can_be_read():
    assert hit_of(HYBRID, [Host(4, [32, 48])], 70).position == 48
    assert hit_of(HYBRID, [Host(2, [32, 48])], 70).position == 32


def test_attention_with_no_state_is_a_miss_that_says_how_far_it_matched():
    hit = hit_of(HYBRID, [Host(4, [])], 70)
    assert (hit.position, hit.matched_tokens) == (0, 64)


def test_a_partial_chunk_is_never_counted_as_whole():
    assert hit_of(DENSE, [Host(3, [])], 40).position == 32


def test_a_tier_is_searched_for_the_rest_of_a_cell_if_that_adds_enough():
    assert HYBRID.geometry.cell_start(35) == 32
    assert hit_of(HYBRID, [Host(2, [32], 2, [35])], 70).position == 35
