"""Where a hit lands, and which rows a load writes."""

import numpy as np
import pytest

from tests.support.pools import wait_until
from tests.support.rig.blueprint import (
    ATTENTION,
    DENSE,
    HYBRID,
    STATE,
    WINDOW,
    WINDOWED,
    tokens,
)

pytestmark = pytest.mark.rig


def rows_loaded(engine, job):
    """The first layer's tokens that `job`'s load fills, and those that it zeroes."""
    (copier,), cache, marker = engine.copiers, engine.model.caches[0], 7
    copier.loads.clear()
    engine.step_until(lambda: "load" in copier.busy)
    before = cache.words.copy()
    cache.words[:] = marker
    copier.loads.set()
    wait_until(lambda: "load" not in copier.busy)

    (table,) = engine.scheduler.kv_cache_manager.get_block_ids(job.id)
    written = (cache.words != marker).any(axis=(1, 3))
    zeroed = (cache.words == 0).all(axis=(1, 3))
    assert written.sum() == written[table].sum(), "a block of another request was written"
    np.copyto(cache.words, before, where=cache.words == marker)
    return [np.flatnonzero(rows[table]).tolist() for rows in (written & ~zeroed, zeroed)]


def admit_at_most(engine, limit):
    """As vLLM does when some other part of it cannot skip more."""
    connector = engine.scheduler.connector
    offer = connector.get_num_new_matched_tokens

    def capped(request, local_tokens):
        count, is_async = offer(request, local_tokens)
        return count and min(count, limit), is_async

    connector.get_num_new_matched_tokens = capped


@pytest.mark.parametrize(("admitted", "block_end"), [(64, 64), (70, 80)])
def test_nothing_is_loaded_past_what_the_scheduler_admits(start, admitted, block_end):
    start(DENSE).run(tokens(192))
    engine = start(DENSE)
    admit_at_most(engine, admitted)
    job = engine.submit(tokens(200))
    assert rows_loaded(engine, job) == [[*range(admitted)], [*range(admitted, block_end)]]
    engine.drain()
    assert job.reused == admitted


def test_a_state_is_not_loaded_for_fewer_tokens_than_it_covers(start):
    start(HYBRID).run(tokens(192))
    engine = start(HYBRID)
    admit_at_most(engine, 64)
    job = engine.run(tokens(200))
    assert (job.loads, job.reused) == ([range(64)], 0)


def test_a_load_writes_no_row_of_the_local_hit(start):
    blueprint = DENSE.but(blocks=1100, max_model_len=16_384).with_settings(chunk_tokens=256)
    engine = start(blueprint)
    engine.run(tokens(14_820))
    start(blueprint).run(tokens(15_360))
    job = engine.submit(tokens(15_400))
    assert rows_loaded(engine, job) == [[*range(14_816, 15_360)], []]


@pytest.mark.parametrize(
    "blueprint",
    [WINDOWED, HYBRID, HYBRID.but(prefix_match_unit=8)],
    ids=["window", "hybrid", "partial-block"],
)
def test_a_load_continues_from_a_local_hit(start, blueprint):
    engine = start(blueprint)
    engine.run(tokens(110))
    start(blueprint).run(tokens(203))
    job = engine.submit(tokens(260), max_tokens=3)
    engine.drain()
    assert job.loads == [range(96, 203)]


def test_a_state_at_the_last_token_of_a_prompt_is_not_used(start):
    blueprint = HYBRID.but(block=1536, max_model_len=4096, max_num_batched_tokens=4096)
    engine = start(blueprint.with_settings(chunk_tokens=1536, resume_points="end"))
    engine.run(tokens(3072))
    assert engine.run(tokens(3072)).reused == 0
    assert engine.run(tokens(3073)).reused == 3072


def test_a_hit_lands_only_where_both_rows_and_a_state_are_stored(start):
    engine = start(HYBRID.but(block=16).with_settings(resume_points="end"))
    for length in (32, 48):
        engine.run(tokens(length))
    engine.run(tokens(64) + tokens(3, seed=1))  # Attention to 64, with no state there.
    assert engine.run(tokens(64) + tokens(9, seed=2)).reused == 48
    assert engine.run(tokens(47) + tokens(9, seed=3)).reused == 32
    assert engine.run(tokens(31) + tokens(9, seed=4)).reused == 0


def test_a_partial_block_never_counts_as_whole(start):
    engine = start(DENSE.with_settings(chunk_tokens=16))
    engine.run(tokens(40))
    assert engine.run(tokens(60)).reused == 40


@pytest.mark.parametrize(
    ("blueprint", "branch"),
    [
        (WINDOWED, 192),
        (HYBRID.but(block=80), 192),
        (HYBRID.but(layers=(STATE, WINDOW, ATTENTION)), 192),
    ],
    ids=["window", "hybrid", "state-window-attention"],
)
def test_a_shared_system_prompt_hits_from_its_third_use(start, blueprint, branch):
    engine = start(blueprint)
    reused = [engine.run(tokens(200) + tokens(150, seed)).reused for seed in (1, 2, 3)]
    assert reused == [0, 0, branch]


def test_a_scratch_block_of_mtp_is_not_stored_as_a_state(start):
    sizes = {"block": 1616, "max_model_len": 8192, "max_num_batched_tokens": 8192}
    blueprint = HYBRID.but(speculation="mtp", prefix_cache_retention_interval=1616, **sizes)
    engine = start(blueprint)
    # vLLM then offers a block for 3,232, though no step ended there.
    engine.scheduler._mamba_block_aligned_split = lambda request, count, *_: (
        count if request.num_computed_tokens else 1616
    )
    engine.run(tokens(4538))
    assert start(blueprint).run(tokens(3300)).reused == 1616


def test_a_window_resumes_at_every_offset_in_a_block(start):
    engine = start(WINDOWED)
    for length in (1, 2, 39, 40, 41, *range(80, 97)):
        first = engine.run(tokens(length, seed=length))
        assert engine.run(first.text + tokens(20)).reused == length
        # vLLM has cached the loaded blocks, and serves this from them.
        engine.submit(first.text[: length // 16 * 16] + tokens(5))
