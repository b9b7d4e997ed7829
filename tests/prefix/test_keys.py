import struct

import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_kvplug.prefix.keys import Chain, Extra, derive_key

ROOT = derive_key("model", {"tp": 2, "dtype": "bf16"})
TOKENS = [0, 1, 255, 256, 65_536, 2**32 - 1, 7, 8, 9, 10]
IMAGE = Extra(range(5, 9), derive_key("image"))


def test_keys_are_a_stored_format():
    """If this fails, everything in users' storage tiers has become a miss."""
    plain, rich = Chain(ROOT, TOKENS, 4), Chain(ROOT, TOKENS, 4, [IMAGE], lookahead_tokens=1)
    keys = *plain.keys(10), plain.point_key(8), plain.point_key(10), rich.point_key(9)
    assert [key.hex() for key in keys] == [
        "7acef51db1c87da1a5ab438e7b29d9eb7c1f71700413f644dc82ee02b564ccea",
        "8dd172ae6528440b90c12b9759220c1b911a07c2bf0a01aa07cec48013af4f90",
        "873d553e3964507216aab590264af34bc04bfc98a804bd1ca21a440cac8bd3cc",
        "8f51fac8e7b3c4929af9679c9bd6e80f87e7d4c8fdbc5add65c864294ddeebac",
        "9f0590efd4a451d0cd93bcabe836bf03e706a9d29dee1cf966af6d25c540b718",
        "6bf5bfe2eb94cfdafd295711d9c70b588f7e8f2bdac439c802e0017f39b4da34",
    ]


def test_keys_follow_the_documented_derivation():
    assert blake3(b'["kvplug/1","model",{"dtype":"bf16","tp":2}]').digest() == ROOT
    chunk = blake3(ROOT + b"chunk" + struct.pack("<6I", 5, *TOKENS[:5])).digest()
    tail = struct.pack("<4IQ", 3, *TOKENS[4:7], 5) + IMAGE.digest
    chain = Chain(ROOT, TOKENS, 4, [IMAGE], lookahead_tokens=1)
    assert chain.keys(6) == [ROOT, chunk]
    assert chain.point_key(6) == blake3(chunk + b"point" + tail).digest()


def test_different_facts_give_different_keys():
    facts = [(), ("ab",), ("a", "b"), (["a", "b"],), (1,), ("1",), (True,), (None,), ("\ud800",)]
    assert len({derive_key(*each) for each in facts}) == len(facts)


def test_no_two_positions_or_roles_share_a_key():
    chain = Chain(ROOT, [0] * 12, 4)
    assert len({*chain.keys(12), *(chain.point_key(position) for position in range(13))}) == 17


def changed_positions(one, other):
    positions = range(one.last_position + 1)
    points = [p for p in positions if one.point_key(p) != other.point_key(p)]
    chunks = [p for p in positions[::4] if one.keys(p)[-1] != other.keys(p)[-1]]
    assert chunks == [p for p in points if p % 4 == 0]
    return points


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("index", range(1, 10))
def test_another_token_changes_just_the_keys_that_depend_on_it(index, lookahead):
    other = [*TOKENS[:index], 99, *TOKENS[index + 1 :]]
    chains = (Chain(ROOT, tokens, 4, lookahead_tokens=lookahead) for tokens in (TOKENS, other))
    assert changed_positions(*chains) == list(range(index + 1 - lookahead, 11 - lookahead))


@pytest.mark.parametrize("extras", [[], [Extra(IMAGE.tokens, IMAGE.digest[:-1] + b"!")]])
def test_another_image_shares_no_key_past_its_first_token(extras):
    one, other = Chain(ROOT, TOKENS, 4, [IMAGE]), Chain(ROOT, TOKENS, 4, extras)
    assert changed_positions(one, other) == [6, 7, 8, 9, 10]


def test_another_root_shares_no_key():
    other = Chain(derive_key("another model"), TOKENS, 4)
    assert changed_positions(Chain(ROOT, TOKENS, 4), other) == list(range(11))


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.randoms(use_true_random=True), st.integers(1, 9), st.integers(0, 2))
def test_a_growing_chain_asked_in_any_order_agrees_with_a_fresh_one(rng, chunk_tokens, lookahead):
    tokens = [1, 2]
    chain = Chain(ROOT, tokens, chunk_tokens, [IMAGE], lookahead)
    for _ in range(20):
        tokens += [rng.randrange(2**32) for _ in range(rng.randrange(3))]
        position = rng.randint(0, chain.last_position)
        fresh = Chain(ROOT, tokens[: position + lookahead], chunk_tokens, [IMAGE], lookahead)
        assert chain.point_key(position) == fresh.point_key(position)
        assert chain.keys(position) == fresh.keys(position)


def test_a_repeated_lookup_reads_no_token_again():
    tokens = list(TOKENS)
    chain = Chain(ROOT, tokens, 4)
    keys = chain.keys(10)
    tokens[:] = [None] * 10
    assert chain.keys(10) == keys


def test_a_position_whose_tokens_are_not_all_known_has_no_key():
    chain = Chain(ROOT, TOKENS[:8], 4, lookahead_tokens=1)
    for key_at in (chain.keys, chain.point_key):
        with pytest.raises(ValueError, match="past the known tokens"):
            key_at(8)
