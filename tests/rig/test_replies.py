"""Where the next turn resumes after a reply whose exact end is not proven."""

import random

import pytest

from tests.support.rig.blueprint import (
    ATTENTION,
    DENSE,
    DRAFT_TOKENS,
    HYBRID,
    MLA_HYBRID,
    STATE,
    WINDOW,
    WINDOWED,
    tokens,
)

pytestmark = pytest.mark.rig

ASYNC = {"async_scheduling": True}
DEPLOYMENTS = {
    "sync": HYBRID,
    "async": HYBRID.but(**ASYNC),
    "ngram": HYBRID.but(speculation="ngram"),
    "mtp-sync": HYBRID.but(speculation="mtp"),
    **{name: HYBRID.but(speculation=name, **ASYNC) for name in ("mtp", "eagle", "multi-mtp")},
    "mtp-checkpoint-in-kernel": HYBRID.but(speculation="mtp", checkpoint_alignment=16, **ASYNC),
    "pp2": HYBRID.but(pp=2, layers=(STATE, ATTENTION) * 2, **ASYNC),
    "dcp2-mtp": MLA_HYBRID.but(speculation="mtp", **ASYNC),
    "three-kinds-mtp": HYBRID.but(layers=(STATE, WINDOW, ATTENTION), speculation="mtp", **ASYNC),
    "window": WINDOWED.but(**ASYNC),
    "window-mtp": WINDOWED.but(speculation="mtp", **ASYNC),
    "dense": DENSE.but(**ASYNC),
    "dense-mtp": DENSE.but(speculation="mtp", **ASYNC),
}


@pytest.mark.parametrize("ending", ["stop token", "length", "abort"])
@pytest.mark.parametrize("blueprint", DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_the_next_turn_resumes_no_earlier_than_the_last_block_crossed(start, blueprint, ending):
    engine, rng = start(blueprint), random.Random(0)
    # The last token is sampled and never computed, and a key covers a drafter's lookahead.
    unsure_tokens = 1 + engine.model.lookahead
    for past_a_boundary in (-2, -1, 0, 1, 2, 3, 4, 5, 11):
        engine.forget()
        prompt = tokens(rng.randrange(60, 120), seed=past_a_boundary + 10)
        reply_tokens = 192 + past_a_boundary - len(prompt)
        if ending == "abort":
            job = engine.submit(prompt, 300)
            engine.step_until(lambda job=job, count=reply_tokens: len(job.reply) >= count)
            engine.abort(job)
        elif ending == "length":
            job = engine.submit(prompt, reply_tokens)
        else:
            job = engine.submit(prompt, 300, stop_after=reply_tokens)
        engine.drain()
        crossed = (len(job.text) - unsure_tokens) // blueprint.block
        reused = engine.run(job.text + tokens(20, seed=1), max_tokens=4).reused
        assert reused >= crossed * blueprint.block


def test_a_state_taken_from_the_column_of_the_accepted_draft_is_caught(start):
    """Only its temporal part lies there."""
    engine = start(HYBRID.but(speculation="mtp"))
    job = engine.submit(tokens(100), 30)
    engine.step_until(lambda: job.reply and engine.executor.runs[job.id].accepted)
    run, state = engine.executor.runs[job.id], engine.model.caches[0]
    blocks = run.tables[state.group][run.state_column :]
    digest = job.script.digests[run.computed - 1 :][:1] + engine.model.weights
    state.check_state(blocks, run.accepted, digest, run.computed)
    for block in blocks[: 1 + DRAFT_TOKENS]:
        with pytest.raises(AssertionError, match="wrong state"):
            state.check_state([block], 0, digest, run.computed)


def test_a_preemption_frees_the_state_that_was_kept_for_the_reply(start):
    engine = start(HYBRID.but(speculation="mtp"))
    job = engine.submit(tokens(60), max_tokens=200)
    engine.step_until(lambda: len(job.text) > 150)
    assert engine.core.reset_prefix_cache(reset_running_requests=True)


@pytest.mark.parametrize("budget", [49, 2048])
@pytest.mark.parametrize("unit", [None, 2, 16])
def test_multi_module_mtp_never_hangs(start, unit, budget):
    """vLLM will neither pass a boundary from inside its block, nor stop just before the end."""
    how = {"speculation": "multi-mtp", "prefix_match_unit": unit, "max_num_batched_tokens": budget}
    engine = start(HYBRID.but(**how))
    for length in range(238, 246):
        prompt = tokens(length, seed=length)
        engine.run(prompt[:230], max_tokens=2)  # So that the next one starts inside a block.
        jobs = [engine.run(each, max_tokens=5) for each in (prompt, prompt, tokens(length, 1))]
        assert [len(job.reply) for job in jobs] == [5, 5, 5]
        assert jobs[0].reused >= 224


@pytest.mark.parametrize(("reply_tokens", "reused"), [(3, 64), (12, 96)])
def test_under_pp_a_boundary_that_the_last_step_crossed_is_not_stored(start, reply_tokens, reused):
    engine = start(HYBRID.but(pp=2, layers=(STATE, ATTENTION) * 2, speculation="mtp", **ASYNC))
    first = engine.run(tokens(95), reply_tokens)
    assert engine.run(first.text + tokens(9, seed=1)).reused == reused
