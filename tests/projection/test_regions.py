import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.caches import UNUSED, RandomCache
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Projector, Region, Span

K3_ATTENTION = FullAttention(12_288, dcp=8)
K3_STATE = RecurrentState(1_536)
seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def projector(group, rank=0, rows_per_page=None):
    rows = rows_per_page or group.rows_per_block
    return Projector(group, PageLayout("test", (Plane(0, 0, rows, 1),), rows, 1_000), rank)


def addresses(layout, region):
    """Where each byte of the slot lies, by the documented meaning of `Plane` and `Span`."""
    lanes = []
    for plane in layout.planes:
        for lane in range(plane.lanes):
            slot = np.full((region.slot_rows, plane.row_bytes), UNUSED)
            for page, page_row, slot_row, rows in region.spans:
                first = plane.offset_bytes + page * plane.page_stride_bytes
                first += lane * plane.lane_stride_bytes + page_row * plane.row_bytes
                slot[slot_row : slot_row + rows].flat = first + np.arange(rows * plane.row_bytes)
            lanes.append(slot.ravel())
    return np.concatenate(lanes)


@seeded
@given(st.randoms(use_true_random=True))
def test_every_token_is_projected_to_where_the_engine_put_it(rng):
    cache = RandomCache(rng)
    stored, only = cache.random_ranges()
    region = cache.projector.project(cache.table, stored, only)
    assert np.array_equal(addresses(cache.layout, region), cache.slot_addresses(stored, only))


@seeded
@given(st.randoms(use_true_random=True))
def test_chunks_are_projected_together_as_they_are_one_by_one(rng):
    while not (cache := RandomCache(rng)).group.in_chunks:
        pass
    size = Geometry.of([cache.group], None, rng.randint(1, cache.tokens // 3 + 1)).chunk_tokens
    first, stop = sorted(rng.randint(0, cache.tokens // size) for _ in range(2))
    chunks, (_, only) = range(first * size, stop * size, size), cache.random_ranges()
    together = cache.projector.project_chunks(cache.table, chunks, only)
    assert [Region(tuple(map(Span._make, r.spans)), r.slot_rows) for r in together] == [
        cache.projector.project(cache.table, range(start, start + size), only) for start in chunks
    ]


@seeded
@given(st.randoms(use_true_random=True))
def test_the_rest_of_a_block_is_the_rows_of_its_later_tokens(rng):
    cache = RandomCache(rng)
    position = cache.random_ranges()[0].stop
    spans = cache.projector.rest_of_block(cache.table, position)
    found = addresses(cache.layout, Region(spans, sum(span.rows for span in spans)))
    assert np.array_equal(found, cache.rest_of_block_addresses(position))


@pytest.mark.parametrize("rank", range(8))
def test_k3_chunks_are_192_rows_of_one_block(rank):
    attention, table = projector(K3_ATTENTION, rank), [10, 11, 12, 13]
    assert attention.project(table, range(36_864, 43_008)) == Region((Span(13, 0, 0, 768),), 768)
    geometry = Geometry.of([K3_ATTENTION, K3_STATE], 1_536)
    assert [attention.project(table, geometry.chunk_span(depth)) for depth in range(25, 29)] == [
        Region((Span(13, row, 0, 192),), 192) for row in (0, 192, 384, 576)
    ]


def test_a_states_span_is_not_scaled_by_dcp():
    tokens = Geometry.of([K3_ATTENTION, K3_STATE], 1_536).point_span(K3_STATE, 43_008)
    table = [0] * 27 + [77]
    assert projector(K3_STATE).project(table, tokens) == Region((Span(77, 0, 0, 1),), 1)


def test_a_chunk_equal_to_the_block_is_the_engines_own_blocks_whole():
    geometry, table = Geometry.of([K3_ATTENTION], 12_288), [12, 10, 11]
    regions = [projector(K3_ATTENTION).project(table, geometry.chunk_span(d)) for d in (1, 2, 3)]
    assert regions == [Region((Span(block, 0, 0, 1_536),), 1_536) for block in table]


def test_nothing_past_the_admitted_tokens_is_written():
    region = projector(FullAttention(16)).project([4, 3, 2, 1], range(192), only=range(64))
    assert region == Region(tuple(Span(4 - n, 0, 16 * n, 16) for n in range(4)), 192)


def test_nothing_below_a_local_hit_is_written():
    table = [0] * 926 + [5, 6]
    only = range(14_816, 20_000)
    region = projector(FullAttention(16)).project(table, range(14_592, 14_848), only)
    assert region == Region((Span(5, 0, 224, 16), Span(6, 0, 240, 16)), 256)


def test_a_block_covers_all_of_its_kernel_blocks():
    region = projector(FullAttention(544), rows_per_page=32).project([2], range(544))
    assert region.spans == tuple(Span(34 + n, 0, 32 * n, 32) for n in range(17))


def test_a_short_table_is_refused():
    with pytest.raises(GeometryError, match="short"):
        projector(K3_ATTENTION).project([10, 11, 12], range(36_864, 38_400))


@pytest.mark.parametrize("block", [0, -1, 1_000])
def test_a_null_or_unknown_block_is_refused(block):
    with pytest.raises(GeometryError, match=f"block {block}"):
        projector(K3_ATTENTION).project([10, block], range(12_000, 13_000))


@pytest.mark.parametrize("only", [None, range(3_072)])
@pytest.mark.parametrize("tokens", [range(-1_536, 1_536), range(3_072, 1_536)])
def test_a_negative_or_reversed_range_is_refused(tokens, only):
    with pytest.raises(GeometryError, match="not a range"):
        projector(K3_ATTENTION).project([10, 11], tokens, only)


@pytest.mark.parametrize(
    ("stored", "only"), [(range(6), None), (range(2, 8), range(4, 8)), (range(8), range(2, 8))]
)
def test_a_range_that_splits_a_compressed_row_is_refused(stored, only):
    with pytest.raises(GeometryError, match="split a row"):
        projector(FullAttention(16, tokens_per_row=4)).project([1], stored, only)


def test_two_states_cannot_share_a_slot():
    with pytest.raises(GeometryError, match="one state"):
        projector(K3_STATE).project([1, 2], range(1_535, 1_537))


@pytest.mark.parametrize(("rank", "rows_per_page"), [(8, 1_536), (-1, 1_536), (0, 1_000)])
def test_a_rank_or_page_that_does_not_fit_the_group_is_refused(rank, rows_per_page):
    with pytest.raises(GeometryError):
        projector(K3_ATTENTION, rank, rows_per_page)
