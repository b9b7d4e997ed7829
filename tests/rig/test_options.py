"""A request can opt out of the cache, and ask why it missed."""

import pytest

from tests.support.pools import wait_until
from tests.support.rig.blueprint import DENSE, HYBRID, tokens

pytestmark = pytest.mark.rig


def with_params(params):
    return {"sampling": {"extra_args": {"kv_transfer_params": params}}}


def explained(engine, prompt, **ours):
    job = engine.run(prompt, **with_params({"kvplug": {"explain": True, **ours}}))
    told = job.kv_transfer_params["kvplug"]
    assert (told["prompt_tokens"], told["resumed_tokens"]) == (len(prompt), job.reused)
    return told["matched_tokens"], told["resumed_tokens"], told["tier"], told["kind"], told["cause"]


@pytest.mark.parametrize("model", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_request_that_opts_out_stores_nothing_but_still_loads(start, model):
    engine = start(model)
    first = engine.run(tokens(200), max_tokens=5)
    entries = engine.pools[0].stats().entries
    opt_outs = [
        {"kvplug": {"store": False}},
        {"lmcache.skip_save": True},
        {"max_offload_tokens": 0},
    ]
    for params in opt_outs:
        job = engine.run(first.text + tokens(100, seed=1), max_tokens=40, **with_params(params))
        assert job.reused == 204
    assert engine.pools[0].stats().entries == entries
    engine.run(job.prompt)
    assert engine.pools[0].stats().entries > entries


@pytest.mark.parametrize("model", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_nothing_past_max_offload_tokens_is_stored(start, model):
    engine = start(model)
    first = engine.run(tokens(400), max_tokens=5, **with_params({"max_offload_tokens": 200}))
    assert 0 < explained(engine, first.text)[0] <= 200


def test_a_request_can_load_nothing_or_only_so_much(start):
    engine = start(DENSE)
    prompt = engine.run(tokens(200)).prompt
    assert engine.run(prompt, **with_params({"kvplug": {"load": False}})).reused == 0
    assert engine.run(prompt, **with_params({"max_load_tokens": 100})).reused == 100
    assert engine.run(prompt).reused == 199


def test_a_reply_says_why_it_missed_and_the_pool_adds_them_up(own_pool, start):
    engine = start(HYBRID, own_pool())
    assert explained(engine, tokens(200)) == (0, 0, None, None, "not_stored")
    assert explained(engine, tokens(200) + tokens(9, seed=1)) == (
        200,
        200,
        "pool",
        "end",
        "not_stored",
    )
    assert explained(engine, tokens(100) + tokens(30, seed=1)) == (
        96,
        0,
        None,
        None,
        "no_resume_point",
    )
    assert explained(engine, tokens(200), load=False)[1:] == (0, None, None, "not_allowed")
    engine.copiers[0].loads_to_fail = 1
    assert explained(engine, tokens(200)) == (192, 0, None, None, "load_failed")
    assert engine.run(tokens(50, seed=2)).kv_transfer_params is None

    wait_until(lambda: engine.pools[0].stats().counters.prompt_tokens == 989)
    counters = engine.pools[0].stats().counters
    assert (counters.engine_tokens, counters.loaded_tokens) == (0, 200)
    assert {cause: n for cause, n in counters.computed_tokens.items() if n} == {
        "not_stored": 200 + 9 + 34 + 8 + 50,
        "no_resume_point": 96,
        "not_allowed": 200,
        "load_failed": 192,
    }
    engine.pools[0].kill()
    assert explained(engine, tokens(200))[1:] == (0, None, None, "pool_unavailable")
    engine.pools[0].start()


def test_an_engine_that_turns_private_says_so(own_pool, start, warnings):
    engine = start(DENSE, own_pool())
    engine.run(tokens(100))
    assert engine.pools[0].stats().private_engines == 0
    assert engine.core.reset_prefix_cache(reset_connector=True)
    wait_until(lambda: engine.pools[0].stats().private_engines == 1)
    assert "private namespace" in warnings()[-1]
