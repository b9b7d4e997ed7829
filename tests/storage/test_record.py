"""The record format."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_digest

from tests.support.records import Shelf, record_id
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage.record import MAGIC, Verdict, check, seal

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def verdict_on(data, like, pieces=1):
    """What a reader that wants the record `like` makes of `data`."""
    shelf = Shelf(1 << 20)
    place = shelf.blank(like, pieces)
    shelf.write(place, data[: place.size_bytes].ljust(place.size_bytes, b"\0"))
    return check(shelf.memory.view, place)


def sealed(payload_bytes, pieces=1):
    shelf = Shelf(1 << 20)
    record = shelf.sealed("a record", payload_bytes, pieces)
    return record, shelf.read(record)


@seeded
@given(st.integers(1, 40_000), st.integers(1, 5), st.integers(1, 5))
def test_a_record_is_valid_however_its_memory_is_split(payload_bytes, pieces_out, pieces_in):
    record, data = sealed(payload_bytes, pieces_out)
    assert verdict_on(data, record, pieces_in) is Verdict.VALID


def test_every_flipped_bit_is_damage(shelf):
    record = shelf.sealed("a record", 64)
    view, start = shelf.memory.view, record.extents[0][0]
    for bit in range(8 * record.size_bytes):
        view[start + bit // 8] ^= 1 << bit % 8
        assert check(view, record) is Verdict.DAMAGED
        view[start + bit // 8] ^= 1 << bit % 8
    assert check(view, record) is Verdict.VALID


@seeded
@given(st.integers(0, 9000), st.binary(min_size=1, max_size=600), st.booleans())
def test_no_edit_passes_even_with_the_header_checksum_mended(at, junk, mended):
    record, data = sealed(9000)
    edited = (data[:at] + junk + data[at + len(junk) :])[: len(data)]
    if mended:
        edited = edited[:8] + xxh3_64_digest(edited[16:HEADER_BYTES]) + edited[16:]
    assert (verdict_on(edited, record, pieces=3) is Verdict.VALID) == (edited == data)


@seeded
@given(
    st.sampled_from([0, 1, 2, 3, 0xFFFFFFFF]),
    st.binary(max_size=700),
    st.booleans(),
    st.integers(1, 9000),
)
def test_junk_is_never_valid_and_never_an_error(version, junk, framed, payload_bytes):
    like = Shelf(1 << 20).place(record_id("a record"), payload_bytes)
    if framed:
        junk = version.to_bytes(4, "little") + junk.ljust(HEADER_BYTES, b"\0")
        junk = MAGIC + xxh3_64_digest(junk[: HEADER_BYTES - 16]) + junk
    expected = Verdict.NEWER if framed and version > 2 else Verdict.DAMAGED
    assert verdict_on(junk, like, pieces=2) is expected


def test_a_short_or_misplaced_record_is_damage(shelf):
    record, data = sealed(5000)
    assert verdict_on(data[:-100], record) is Verdict.DAMAGED
    for id, payload_bytes in [
        (record_id("another key"), 5000),
        (record.id._replace(label="another shard"), 5000),
        (record.id, 4999),
    ]:
        assert verdict_on(data, shelf.place(id, payload_bytes)) is Verdict.DAMAGED


def test_a_later_version_is_not_damage():
    record, data = sealed(100)
    fields = (3).to_bytes(4, "little") + b"anything".ljust(HEADER_BYTES - 20)
    assert verdict_on(data[:8] + xxh3_64_digest(fields) + fields, record) is Verdict.NEWER


def test_a_label_has_room_for_400_bytes(shelf):
    longest = shelf.place(record_id("key")._replace(label="é" * 200), 1)
    seal(shelf.memory.view, longest)
    assert check(shelf.memory.view, longest) is Verdict.VALID
    with pytest.raises(ValueError, match="401 bytes"):
        seal(shelf.memory.view, shelf.place(longest.id._replace(label="é" * 200 + "!"), 1))
