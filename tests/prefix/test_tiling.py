"""Which deployments may read each other. Their bytes are checked in `test_sibling_loads.py`."""

import hashlib
from operator import setitem
from pathlib import Path
from unittest import mock

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.support.tiled import PROVENANCE, Spec, TiledDeployment
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.page_keys import PageHashes
from vllm_kvplug.prefix.siblings import Sibling, grid_for, read_advert
from vllm_kvplug.projection.tiles import (
    Band,
    Lanes,
    StateShape,
    Stride,
    TpRank,
    conv_tiles,
    row_tile,
)
from vllm_kvplug.shm.directory import Directory

HYBRID = Spec(window=31, state=StateShape("gdn", 4, 4, 4, 4, 4))
RELEASED = Path(__file__).with_name("released_directory.hex")
"""A directory with the advert of `HYBRID` at TP2, as a tier holds it. Never renew it."""


def tiling_of(spec):
    return read_advert(TiledDeployment(spec).advert)[0]


def why_not(reader, writer):
    try:
        reader.sources_in(writer)
    except GeometryError as reason:
        return str(reason)
    return None


def test_a_stored_directory_still_describes_the_same_records():
    writer, directory = TiledDeployment(HYBRID.but(tp=2)), Directory()
    directory.follow(writer.model)
    with mock.patch("vllm_kvplug.shm.directory.LIFETIME_S", 1 << 62):
        directory.merge(writer.model, bytes.fromhex(RELEASED.read_text()))
    (advert,) = directory.adverts(writer.model)
    sibling = Sibling.of(advert, tiling_of(HYBRID))
    assert (sibling.tiling, sibling.schema) == (read_advert(writer.advert)[0], writer.schema)


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ({"facts": {"x": "1"}}, {}, "they differ in x"),
        ({"engine_facts": {"x": "1"}}, {"version": "2"}, "they differ in x"),
        ({"engine_facts": {"x": "1"}}, {"engine": "other"}, None),
        ({}, {"version_facts": {"x": "1"}}, "they differ in x"),
        ({}, {"version_facts": {"x": "1"}, "version": "2"}, None),
        ({"stays_in_version": "why", "stays_in_engine": "why"}, {}, None),
        ({"stays_in_version": "why"}, {"version": "2"}, "why"),
        ({}, {"stays_in_version": "why", "version": "2"}, "why"),
        ({"stays_in_engine": "why"}, {"engine": "other"}, "why"),
        ({}, {"stays_in_engine": "why", "engine": "other"}, "why"),
        ({}, {"drafter": "a"}, None),
        ({"drafter": "a"}, {"drafter": "a"}, None),
        ({"drafter": "a"}, {"drafter": "b"}, "the reader has draft layers that the writer lacks"),
    ],
)
def test_provenance(ours, theirs, reason):
    assert replace(PROVENANCE, **ours).why_not_from(replace(PROVENANCE, **theirs)) == reason


def test_a_state_is_widened_only_from_the_models_default():
    needs_float32 = replace(PROVENANCE, default_state_dtype="float32")
    wide = tiling_of(HYBRID.but(provenance=needs_float32))
    narrow = tiling_of(HYBRID.but(provenance=needs_float32, state_dtype="bfloat16"))
    assert why_not(narrow, wide) is None
    assert "is bfloat16 [4, 4, 4] in the writer, and float32" in why_not(wide, narrow)
    assert why_not(tiling_of(HYBRID), narrow) is None
    assert why_not(tiling_of(HYBRID.but(state_dtype="float16")), wide)


@pytest.mark.parametrize("change", [{"layers": 1}, {"heads": 2}, {"dim": 4}, {"window": 0}])
def test_a_writer_must_hold_every_cache_of_the_reader(change):
    assert why_not(tiling_of(HYBRID), tiling_of(HYBRID.but(**change)))


def test_a_window_can_be_cut_from_full_attention_but_not_the_reverse():
    windowed = tiling_of(HYBRID)
    full, window, state = windowed.groups
    unwindowed = replace(windowed, groups=(full, replace(window, kind=full.kind), state))
    assert why_not(windowed, unwindowed) is None
    assert "does not store all of the key of layer 1.0" in why_not(unwindowed, windowed)


def test_tiles_must_cover_each_cache_exactly_once():
    whole, (alone,) = tiling_of(Spec(tp=2)), tiling_of(Spec()).shards
    first, second = whole.shards
    twice = replace(first, bands=first.bands * 2)
    assert len(replace(whole, shards=(first, second, second)).caches()) == 4
    for shards in [
        (first,),
        (first, second, alone),
        (twice, second),
        (replace(alone, dcp_rank=1),),
    ]:
        with pytest.raises(GeometryError, match=r"exactly once|two caches"):
            replace(whole, shards=shards).caches()


def test_an_advert_that_would_take_long_or_has_no_keys_is_refused():
    advert = TiledDeployment(Spec()).advert

    def changed(change):
        change(fields := msgpack.decode(advert.tiling))
        return replace(advert, tiling=msgpack.encode(fields))

    def with_many_heads(fields):
        tile = fields["shards"][0][3][0][2][0]
        tile[2][0], tile[4], tile[7][0] = 1 << 22, 1 << 22, [0, 0]

    nested = b"\x81\xa1x" + b"\x91" * 5000 + b"\0"
    for odd, reason in (
        (changed(with_many_heads), "too many"),
        (changed(lambda fields: setitem(fields["groups"][0], 2, 1 << 22)), "too many"),
        (changed(lambda fields: setitem(fields["keying"], 0, 48)), "pages do not fit"),
        (replace(advert, tiling=nested), "damaged"),
    ):
        with pytest.raises(GeometryError, match=reason):
            read_advert(odd)


@pytest.mark.parametrize(("head_stride", "offset_bytes"), [(Stride(0, 16), 2), (Stride(1, 0), 0)])
def test_a_tile_cannot_reach_past_its_rows(head_stride, offset_bytes):
    tile = row_tile("key", "bfloat16", (2, 8), range(2), head_stride, 0, offset_bytes)
    with pytest.raises(GeometryError, match="outside"):
        Band(("0",), (Lanes(1, 32),), (tile,))


def test_a_conv_state_must_have_the_configs_shape():
    with pytest.raises(GeometryError, match=r"\(3, 48\) is not what the config describes"):
        conv_tiles(HYBRID.state, TpRank(0, 2), "bfloat16", (3, 48), channels_first=False)


@pytest.mark.parametrize(
    ("window", "reader_block", "step", "grid"),
    [(31, 16, 1, 1), (31, 8, 1, 1), (31, 32, 1, 32), (39, 32, 1, 1), (31, 16, 64, 64)],
)
def test_points_move_only_to_a_grid_that_helps(window, reader_block, step, grid):
    writer = Spec(window=window)
    reader = writer.but(block=reader_block, step_tokens=step)
    assert grid_for(tiling_of(reader), tiling_of(writer)) == grid


def test_pages_are_hashed_alike_in_any_order_and_a_reserved_salt_has_none():
    hashes, first = PageHashes(range(9), 2, None), hashlib.sha256(b"\0\0\0\0\1\0\0\0").hexdigest()
    assert [hashes[page] for page in (3, 0)] == [list(PageHashes(range(9), 2, None))[3], first]
    assert PageHashes(range(9), 2, "salt")[0] != first
    assert not PageHashes(range(9), 2, "sglang-mm-v1:x")
