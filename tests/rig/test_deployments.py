"""Every way to run an engine resumes at the same positions. The rig checks each byte."""

from dataclasses import replace

import pytest

from tests.support.rig.blueprint import (
    ATTENTION,
    DENSE,
    HYBRID,
    MLA,
    MLA_HYBRID,
    OPAQUE,
    RECURRENT,
    STATE,
    WINDOW,
    WINDOWED,
    tokens,
)

pytestmark = pytest.mark.rig

LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
DEEP_HYBRID = HYBRID.but(layers=(STATE, ATTENTION) * 2)
ONE_HEAD = replace(ATTENTION, heads=1)

# With what a resend of 301 tokens reuses: all it may, or up to the last resume point.
DEPLOYMENTS = {
    "dense": (DENSE, 300),
    "window": (WINDOWED, 288),
    "windows-only": (DENSE.but(layers=(WINDOW,)), 288),
    "hybrid": (HYBRID, 288),
    "states-only": (RECURRENT, 288),
    "state-window-attention": (HYBRID.but(layers=(STATE, WINDOW, ATTENTION)), 288),
    "tp2": (HYBRID.but(tp=2), 288),
    "tp4-repeated-heads": (DENSE.but(tp=4), 300),
    "dcp2-mla": (MLA_HYBRID, 288),
    "dcp4-interleave8": (MLA_HYBRID.but(tp=4, dcp=4, interleave=8), 288),
    "dcp2-of-tp4-gqa": (DENSE.but(tp=4, dcp=2, interleave=4), 300),
    "pp2-tp2": (DEEP_HYBRID.but(pp=2, tp=2), 288),
    "pp2-a-stage-without-attention": (HYBRID.but(pp=2, layers=(STATE, ATTENTION)), 288),
    "pp2-async": (DEEP_HYBRID.but(pp=2, async_scheduling=True), 288),
    **{layout: (DENSE.but(layout=layout), 300) for layout in LAYOUTS},
    "hybrid-block-major": (DEEP_HYBRID.but(layout="BLHNC"), 288),
    "kernel-blocks": (HYBRID.but(kernel_block=16, layout="LBHNC"), 288),
    "fp8": (HYBRID.but(kv_dtype="fp8"), 288),
    "mla": (DENSE.but(layers=(MLA, MLA), tp=2), 300),
    "layers-that-differ": (DENSE.but(layers=(ATTENTION, replace(ONE_HEAD, dim=24))), 300),
    "async": (HYBRID.but(async_scheduling=True), 288),
    "chunked-prefill": (HYBRID.but(max_num_batched_tokens=100), 288),
    "steps-shorter-than-a-block": (HYBRID.but(max_num_batched_tokens=20), 288),
    "chunked-window": (WINDOWED.but(max_num_batched_tokens=23), 288),
    "prefix-match-unit": (HYBRID.but(prefix_match_unit=4), 300),
    "checkpoint-in-kernel": (HYBRID.but(checkpoint_alignment=4), 288),
    "dense-no-prefix-caching": (DENSE.but(enable_prefix_caching=False), 300),
    "hybrid-no-prefix-caching": (HYBRID.but(enable_prefix_caching=False), 288),
}


@pytest.mark.parametrize(("blueprint", "resent"), DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_another_replica_resumes_a_resend_and_the_next_turn(start, blueprint, resent):
    first = start(blueprint).run(tokens(301), max_tokens=30)
    replica = start(blueprint)
    assert first.reused == 0
    assert replica.run(first.prompt, max_tokens=5).reused == resent
    assert replica.run(first.text + tokens(70, seed=1), max_tokens=5).reused == 330


@pytest.mark.parametrize("blueprint", [DENSE, WINDOWED, HYBRID], ids=["dense", "window", "hybrid"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_reply_that_ends_on_a_stop_token_is_resumed(start, blueprint, async_scheduling):
    engine = start(blueprint.but(async_scheduling=async_scheduling))
    first = engine.run(tokens(100), max_tokens=50, stop_after=10)
    # Async scheduling has by then computed the stop token too.
    assert engine.run(first.text + tokens(9, seed=1)).reused == 109 + async_scheduling


@pytest.mark.parametrize("speculation", ["ngram", "eagle", "mtp", "multi-mtp"])
@pytest.mark.parametrize("blueprint", [DENSE, WINDOWED, HYBRID], ids=["dense", "window", "hybrid"])
def test_a_repeated_prompt_hits_with_each_kind_of_speculation(start, blueprint, speculation):
    engine = start(blueprint.but(speculation=speculation, async_scheduling=speculation == "eagle"))
    first = engine.run(tokens(301), max_tokens=60)
    assert engine.run(first.prompt, max_tokens=60).reused >= 288
    next_turn = engine.run(first.text + tokens(20, seed=1), max_tokens=60)
    if blueprint.has_states:  # Rejected drafts leave a state only at a block boundary.
        assert next_turn.reused == 336
    else:
        assert next_turn.reused >= 350


def test_a_draft_layer_is_not_reused_for_another_next_token(start):
    engine = start(DENSE.but(speculation="mtp"))
    engine.run(tokens(100))
    assert engine.run(tokens(64) + tokens(30, seed=1)).reused == 32
    assert engine.run(tokens(65) + tokens(30, seed=2)).reused == 64


@pytest.mark.parametrize(
    "blueprint", [MLA_HYBRID, DEEP_HYBRID.but(pp=2), DENSE.but(layers=(MLA,), tp=2)]
)
def test_workers_on_two_hosts_hit_only_what_both_pools_hold(own_pool, start, blueprint):
    pools = own_pool(), own_pool()
    first = start(blueprint, *pools).run(tokens(301), max_tokens=30)
    next_turn = first.text + tokens(9, seed=1)
    assert start(blueprint, *pools).run(next_turn).reused == 330

    lopsided = start(blueprint, pools[0], own_pool()).run(next_turn)
    assert (lopsided.reused, lopsided.loads) == (0, [])


def test_blocks_of_544_784_and_16_share_one_pool(start):
    sizes = {"blocks": 140, "max_model_len": 2048, "settings": {}}
    engines = [
        start(HYBRID.but(block=544, kernel_block=32, **sizes)),
        start(HYBRID.but(block=784, weights=1, **sizes)),
        start(DENSE.but(block=16, weights=2, **sizes)),
    ]
    for engine in engines:
        engine.run(tokens(1700))
    assert [engine.run(tokens(1700)).reused for engine in engines] == [1632, 1568, 1699]


def test_an_engine_with_another_block_size_reuses_the_same_entries(start):
    first = start(HYBRID.but(block=48)).run(tokens(301), max_tokens=30)
    other = start(HYBRID.but(block=160, kernel_block=32))
    assert other.run(first.prompt).reused == 288
    assert other.run(first.text + tokens(9, seed=1)).reused == 330


def test_dcp_multiplies_the_attention_block_only(start):
    engine = start(MLA_HYBRID.but(block=16))
    engine.run(tokens(33))
    job = engine.submit(tokens(33))
    engine.core.reset_prefix_cache()
    engine.step_until(lambda: job.loads)
    tables = engine.scheduler.kv_cache_manager.get_block_ids(job.id)
    assert job.loads == [range(32)]
    assert sorted(map(len, tables)) == [1, 2]


def test_each_rank_stores_its_state_and_mla_is_stored_once(start, shared_pool):
    engine = start(MLA_HYBRID.but(dcp=1).with_settings(resume_points="end"))
    before = shared_pool.stats().counters.stored_bytes
    first = engine.run(tokens(70))
    row_bytes, state_bytes = 32 * 2, 3 * 8 * 2 + (4 * 8 + 4) * 4
    assert shared_pool.stats().counters.stored_bytes - before == 70 * row_bytes + 2 * state_bytes
    assert engine.run(first.text).reused == 70


@pytest.mark.parametrize(
    "how",
    [{}, {"pp": 2}, {"kernel_block": 4}, {"block": 8, "blocks": 300, "tp": 4, "dcp": 2}],
    ids=["one-rank", "one-stage", "kernel-blocks", "dcp"],
)
def test_an_unlisted_layout_is_cached_in_whole_blocks(start, how):
    engine = start(DENSE.but(layers=(OPAQUE, ATTENTION), **how))
    engine.run(tokens(40))
    assert engine.run(tokens(60)).reused == 32
    assert engine.run(tokens(60)).reused == 48


@pytest.mark.parametrize("how", [{}, {"checkpoint_alignment": 16}, {"speculation": "mtp"}])
def test_an_opaque_hybrid_under_dcp_resumes_on_its_last_whole_block(start, how):
    """vLLM's own last state, at 224, lies inside an attention block of 64 tokens."""
    layers = STATE, replace(MLA, backend="AiterMLABackend")
    engine = start(MLA_HYBRID.but(layers=layers, **how).with_settings(chunk_tokens=64))
    first = engine.run(tokens(240), max_tokens=60)
    assert engine.run(first.prompt).reused == 192
    assert engine.run(first.text).reused == 256
