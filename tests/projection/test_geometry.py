import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.caches import random_group
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import (
    ChunkedLocalAttention,
    FullAttention,
    RecurrentState,
    ReplayedWindow,
    RingBuffer,
    SlidingWindow,
)

ATTENTION = FullAttention(12_288, dcp=8)
STATE = RecurrentState(1_536)


@pytest.mark.parametrize("chunk_tokens", [0, -1_536, 1_540, 1 << 40])
def test_a_chunk_that_does_not_fit_is_refused(chunk_tokens):
    with pytest.raises(GeometryError, match=f"chunk_tokens={chunk_tokens} "):
        Geometry.of([ATTENTION, STATE], chunk_tokens)


def test_a_chunk_must_hold_whole_rounds_of_the_interleave():
    with pytest.raises(GeometryError, match=r"group 0 .* not a multiple of 512.*=1024 works"):
        Geometry.of([replace(ATTENTION, interleave=64), STATE], 768)


def test_an_opaque_block_is_never_split():
    opaque = FullAttention(544, opaque=True)
    assert Geometry.of([opaque]).chunk_tokens == 544
    with pytest.raises(GeometryError, match="opaque"):
        Geometry.of([opaque], 272)


@pytest.mark.parametrize(
    "groups",
    [
        [],
        [replace(ATTENTION, tokens_per_block=0), STATE],
        [ATTENTION, replace(STATE, tokens_per_block=0)],
        [ATTENTION, replace(STATE, dcp=8)],
        [replace(ATTENTION, dcp=7)],
        [SlidingWindow(16)],
    ],
)
@pytest.mark.parametrize("chunk_tokens", [None, 1_536])
def test_impossible_groups_are_refused(groups, chunk_tokens):
    with pytest.raises(GeometryError, match="group"):
        Geometry.of(groups, chunk_tokens)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.randoms(use_true_random=True), st.integers(-10, 70_000))
def test_a_chunk_is_the_same_rows_on_every_rank_or_is_refused_with_one_that_is(rng, chunk_tokens):
    groups = [random_group(rng) for _ in range(2)]
    try:
        geometry = Geometry.of(groups, chunk_tokens)
    except GeometryError as error:
        geometry = Geometry.of(groups, int(re.search(r"=(\d+) works", str(error))[1]))
    for group in groups:
        if group.in_chunks:
            spans = [geometry.chunk_span(depth) for depth in (1, 2, 3)]
            rows = {len(group.rows(span, rank)) for span in spans for rank in range(group.dcp)}
            assert len(rows) == 1


@pytest.mark.parametrize(
    ("group", "position", "tokens"),
    [
        (FullAttention(640), 3_019, range(2_816, 3_019)),
        (FullAttention(640), 3_072, range(0)),
        (SlidingWindow(16, window_tokens=100), 3_019, range(2_912, 3_019)),
        (SlidingWindow(16, window_tokens=100), 40, range(40)),
        (RecurrentState(640), 1_280, range(1_279, 1_280)),
    ],
)
def test_a_resume_point_holds_the_tail_whole_window_blocks_and_the_state(group, position, tokens):
    assert Geometry.of([group], 256).point_span(group, position) == tokens


@pytest.mark.parametrize(
    ("position", "first"), [(1, 0), (8_191, 0), (8_192, 8_192), (9_000, 8_192)]
)
def test_a_point_of_chunked_local_attention_holds_the_open_run(position, first):
    local = ChunkedLocalAttention(16, window_tokens=8_192)
    geometry = Geometry.of([FullAttention(16), local])
    assert geometry.needs_point
    assert geometry.point_span(local, position) == range(first, position)


@pytest.mark.parametrize("kind", [RingBuffer, ReplayedWindow])
def test_a_cache_that_is_not_stored_only_limits_positions(kind):
    unstored = kind(8, step_tokens=64)
    geometry = Geometry.of([FullAttention(64), unstored])
    assert (geometry.needs_point, geometry.position_step_tokens) == (False, 64)
    assert not geometry.point_span(unstored, 320)
