import random
import time
import zlib
from unittest import mock

import pytest

from vllm_kvplug.prefix.entries import MAX_ADVERTS, Advert, Scope
from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.shm.directory import (
    LIFETIME_S,
    MAX_DIRECTORY_BYTES,
    MAX_MODELS,
    RENEWAL_S,
    Directory,
)

MODEL = derive_key("model")


def advert(name, tiling=b""):
    return Advert(derive_key(name), Scope(str(name), 16, (), False), tiling)


def directory_of(*names):
    directory = Directory()
    for name in names:
        directory.announce(MODEL, advert(name))
    return directory


def names_in(directory):
    return [each.scope.model for each in directory.adverts(MODEL)]


def later(seconds):
    return mock.patch("time.time", return_value=time.time() + seconds)


def test_two_directories_become_equal_and_then_have_nothing_to_tell():
    one, other = directory_of("a", "b"), directory_of("c", "a")
    assert one.merge(MODEL, other.encode(MODEL).ljust(MAX_DIRECTORY_BYTES, b"\0"))
    assert not other.merge(MODEL, one.encode(MODEL))
    assert sorted(names_in(one)) == ["a", "b", "c"]
    assert one.encode(MODEL) == other.encode(MODEL)
    assert not one.merge(MODEL, other.encode(MODEL).ljust(MAX_DIRECTORY_BYTES, b"\0"))


def test_the_version_changes_only_with_the_set_of_adverts():
    directory = directory_of("a")
    version, encoded = directory.version, directory.encode(MODEL)
    directory.announce(MODEL, advert("a"))
    assert directory.encode(MODEL) == encoded
    with later(RENEWAL_S + 2):
        directory.announce(MODEL, advert("a"))
    assert (directory.version, directory.encode(MODEL) != encoded) == (version, True)
    directory.announce(MODEL, advert("b"))
    assert directory.version != version


def test_an_advert_that_is_not_renewed_expires():
    directory = directory_of("old", "renewed")
    with later(LIFETIME_S + 5):
        directory.announce(MODEL, advert("renewed"))
    assert names_in(directory) == ["renewed"]
    assert list(directory.scopes) == [derive_key("renewed")]


def test_the_latest_adverts_are_kept_within_both_limits():
    directory = directory_of(*range(MAX_ADVERTS + 4))
    assert names_in(directory) == [str(name) for name in range(MAX_ADVERTS + 3, 3, -1)]
    for name in "xyz":
        directory.announce(MODEL, advert(name, random.Random(name).randbytes(15_000)))
    assert names_in(directory) == ["z", "y"]
    assert len(directory.encode(MODEL)) <= MAX_DIRECTORY_BYTES


def test_an_engine_that_only_follows_a_change_displaces_nobody():
    directory = directory_of(*range(MAX_ADVERTS + 1))
    version = directory.version
    directory.announce(MODEL, advert(0), may_displace=False)
    assert (directory.version, "0" in names_in(directory)) == (version, False)
    (empty := Directory()).announce(MODEL, advert(0), may_displace=False)
    assert names_in(empty) == ["0"]


def test_an_advert_from_the_far_future_is_dropped():
    with later(2**63):
        encoded = directory_of("future").encode(MODEL)
    directory = directory_of("a")
    directory.merge(MODEL, encoded)
    directory.announce(MODEL, advert("b"))
    assert names_in(directory) == ["b", "a"]


def test_an_advert_too_large_for_a_directory_displaces_no_other():
    directory = directory_of("a")
    directory.announce(MODEL, advert("huge", random.Random(0).randbytes(MAX_DIRECTORY_BYTES)))
    assert names_in(directory) == ["a"]


def test_only_the_models_of_its_own_engines_are_kept():
    directory = Directory()
    directory.merge(MODEL, directory_of("a").encode(MODEL))
    assert not directory.scopes
    for number in range(MAX_MODELS + 1):
        directory.announce(derive_key(number), advert(number))
    assert len(directory.models) == len(directory.scopes) == MAX_MODELS
    assert not directory.adverts(derive_key(0))


@pytest.mark.parametrize(
    "encoded", [b"", b"junk", zlib.compress(b"\x91\x01"), zlib.compress(bytes(20 << 20))], ids=len
)
def test_a_damaged_directory_counts_as_empty(encoded):
    directory = directory_of("a")
    assert directory.merge(MODEL, encoded)
    assert names_in(directory) == ["a"]
