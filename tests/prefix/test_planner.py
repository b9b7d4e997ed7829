import random

import pytest

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.marks import ChatMarks, Mark
from vllm_kvplug.prefix.planner import EngineLimits, Planner, Prompt
from vllm_kvplug.prefix.requested import RequestOptions, read_options, read_requested
from vllm_kvplug.prefix.sampling import GIVE_UP_AFTER, SAMPLE_EVERY, KindSampler
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState

FULL, STATE = FullAttention(768), RecurrentState(768)
DENSE, HYBRID = Geometry((FULL,), 256), Geometry((STATE, FULL), 256)
USER, REPLY = 1, 2
MARKS = ChatMarks(Mark((REPLY,), 2), Mark((USER,), 2))
BOUNDARY, BRANCH, END, MESSAGE, REQUESTED = PointKind


def plain(length, **fields):
    return Prompt([0] * length, length, **fields)


def chat(length, system_end, **fields):
    prompt = plain(length, **fields)
    prompt.tokens[system_end], prompt.tokens[length - 3] = USER, REPLY
    return prompt


@pytest.mark.parametrize(
    ("prompt", "hit", "points"),
    [
        (chat(700, 500), Hit(), {500: MESSAGE, 697: MESSAGE}),
        (chat(700, 20), Hit(), {697: MESSAGE}),
        (chat(100, 20), Hit(), {}),
        (chat(900, 500), Hit(697, matched_tokens=768), {897: MESSAGE}),
        (chat(700, 500), Hit(697, matched_tokens=512), {}),
        (chat(2000, 20), Hit(matched_tokens=1536), {1536: BRANCH, 1997: MESSAGE}),
        (plain(500), Hit(), {256: BOUNDARY}),
        (plain(512), Hit(256, matched_tokens=512), {}),
        (plain(1000), Hit(matched_tokens=512), {512: BRANCH, 768: BOUNDARY}),
        (plain(600, requested=[300, 512]), Hit(), {300: REQUESTED, 512: REQUESTED}),
        (plain(600, media=[range(500, 550)]), Hit(), {550: BOUNDARY}),
        (plain(600, media=[range(500, 600)]), Hit(), {500: BOUNDARY}),
    ],
)
def test_a_hybrids_points(prompt, hit, points):
    assert Planner(HYBRID, marks=MARKS).plan(prompt, hit) == points


def test_a_dense_model_gets_exact_points_at_any_length_and_no_branch():
    planner = Planner(DENSE, marks=MARKS)
    assert planner.plan(plain(1000), Hit(matched_tokens=512)) == {999: BOUNDARY}
    assert planner.plan(chat(100, 20), Hit()) == {20: MESSAGE, 97: MESSAGE}


def test_no_branch_is_planned_where_the_engines_own_cache_reaches():
    assert Planner(HYBRID).plan(plain(1300), Hit(matched_tokens=768), 768) == {1280: BOUNDARY}


def test_a_chat_past_the_pools_capacity_gets_the_deepest_point_that_fits():
    planner = Planner(HYBRID, EngineLimits(capacity_tokens=1024), MARKS)
    assert planner.plan(chat(3000, 1500), Hit()) == {1024: BOUNDARY}


def test_every_point_is_one_that_the_engine_can_leave():
    rng = random.Random(0)
    for _ in range(2000):
        step, lookahead = rng.choice([1, 64, 768]), rng.choice([0, 1, 3])
        limits = EngineLimits(step, None, lookahead, rng.choice([1024, 1 << 30]))
        length = rng.randrange(10, 3000)
        image = range(*sorted(rng.sample(range(length + 1), 2)))
        named = [rng.randrange(1, length - lookahead)]
        prompt = chat(length, rng.randrange(length - 3), requested=named, media=[image])
        hit = Hit(rng.randrange(length), matched_tokens=rng.randrange(length) // 256 * 256)
        for position in Planner(HYBRID, limits, MARKS).plan(prompt, hit):
            assert max(hit.position, 127) < position <= length - lookahead
            assert position % step == 0
            assert position <= limits.capacity_tokens
            assert position not in image[1:]


@pytest.mark.parametrize(
    ("ours", "positions", "ignored"),
    [
        (None, [], 0),
        ({}, [], 0),
        ({"checkpoints": [200, 128, 999]}, [200, 128, 999], 0),
        ({"checkpoints": [127, 1000, -1, 1 << 99]}, [], 4),
        ({"checkpoints": [True, 200.0, "200", [200]]}, [], 4),
        ({"checkpoints": list(range(200, 100_000))}, [200, 201, 202, 203], 99_796),
        ({"checkpoints": 200}, [], 1),
        ({"checkpoints": "200"}, [], 1),
        ([200], [], 1),
    ],
)
def test_requested_positions(ours, positions, ignored):
    assert read_requested({"kvplug": ours}, range(128, 1000)) == (positions, ignored)


def test_other_connectors_parameters_are_no_fault():
    for parameters in (None, {"do_remote_decode": True}):
        assert read_requested(parameters, range(1000)) == ([], 0)


def written(sampler, kind, hit_keys):
    """How many points of `kind` are written, with one offered after each hit on a `branch`."""
    return sum(sampler.record_hit(BRANCH, key) or sampler.admits(kind) for key in hit_keys)


@pytest.mark.parametrize("kind", GIVE_UP_AFTER)
def test_a_kind_that_never_hits_is_sampled_until_it_does(kind):
    sampler = KindSampler()
    assert written(sampler, kind, range(GIVE_UP_AFTER[kind])) == GIVE_UP_AFTER[kind]
    assert written(sampler, kind, range(10 * SAMPLE_EVERY)) == 10
    sampler.record_hit(kind, b"")
    assert written(sampler, kind, range(GIVE_UP_AFTER[kind])) == GIVE_UP_AFTER[kind]


def test_first_turns_under_one_system_prompt_prove_nothing():
    assert written(KindSampler(), END, [b"system"] * 1000) == 1000


def test_a_requested_point_is_always_written():
    assert written(KindSampler(), REQUESTED, range(5000)) == 5000


@pytest.mark.parametrize(
    ("params", "options"),
    [
        *((junk, {}) for junk in (None, [], "x", {"kvplug": 7}, {"max_offload_tokens": "9"})),
        ({"kvplug": {"store": True, "load": None}, "lmcache.skip_save": False}, {}),
        *(({"kvplug": {"store": no}}, {"store_tokens": 0}) for no in (False, "false", 0, [], "no")),
        ({"lmcache.skip_save": "True", "max_offload_tokens": 9}, {"store_tokens": 0}),
        ({"max_offload_tokens": 9, "max_load_tokens": 5}, {"store_tokens": 9, "load_tokens": 5}),
        ({"kvplug": {"load": False, "explain": True}}, {"load_tokens": 0, "explain": True}),
    ],
)
def test_request_options(params, options):
    assert read_options(params) == RequestOptions(**options)
