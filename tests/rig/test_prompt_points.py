"""Resume points in prompts with no chat marks, and those that a request names."""

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, WINDOWED, naming_checkpoints, tokens

pytestmark = pytest.mark.rig

DEFAULTS = {"settings": {}, "max_model_len": 2048, "blocks": 300}
BIG_BLOCKS = HYBRID.but(block=768, **DEFAULTS)
MODELS = {
    "hybrid": BIG_BLOCKS,
    "mtp": BIG_BLOCKS.but(speculation="mtp", async_scheduling=True),
    "window": WINDOWED.but(**DEFAULTS),
    "dense": DENSE.but(**DEFAULTS),
}
each_model = pytest.mark.parametrize("blueprint", MODELS.values(), ids=MODELS)


@each_model
def test_a_shared_prefix_of_600_tokens_reuses_512_from_its_third_use(start, blueprint):
    engine = start(blueprint)
    jobs = [engine.run(tokens(600) + tokens(400, seed)) for seed in (1, 2, 3, 4)]
    assert [job.reused for job in jobs[2:]] == [512, 512]


def test_a_prompt_shorter_than_a_block_hits_when_it_is_sent_again(start):
    engine = start(BIG_BLOCKS)
    assert [engine.run(tokens(500), max_tokens=3).reused for _ in range(4)] == [0, 256, 256, 256]


def test_tokens_recomputed_for_want_of_a_state_are_counted(start):
    engine = start(BIG_BLOCKS)
    engine.run(tokens(300))
    engine.run(tokens(1400))
    assert "shortfall_tokens" not in engine.figures
    assert engine.run(tokens(1102) + tokens(9, seed=1)).reused == 300
    assert engine.figures["shortfall_tokens"] == 1024 - 300


@each_model
def test_a_request_names_where_others_will_resume(start, blueprint):
    engine = start(blueprint)
    engine.run(tokens(1000), sampling=naming_checkpoints([901, 333]))
    reused = [engine.run(tokens(shared) + tokens(50, 1)).reused for shared in (335, 905)]
    assert reused == [333, 901]
    assert engine.figures["hits pool requested"] == 2


def test_a_request_can_name_the_end_of_its_prompt(start):
    engine = start(BIG_BLOCKS)
    engine.run(tokens(333), max_tokens=9, sampling=naming_checkpoints([333]))
    assert engine.run(tokens(333) + tokens(9, seed=1)).reused == 333


def test_bad_and_surplus_positions_are_ignored_and_counted(start):
    engine = start(BIG_BLOCKS)
    engine.run(tokens(1000), sampling=naming_checkpoints([5, "400", 1001, 450, 470]))
    assert engine.figures["skipped_points requested invalid"] == 4
    assert engine.run(tokens(480) + tokens(9, seed=1)).reused == 450


def test_a_point_is_skipped_and_counted_when_no_block_is_free(start):
    engine = start(BIG_BLOCKS.but(blocks=5, max_model_len=700, enable_prefix_caching=False))
    first = engine.run(tokens(500), max_tokens=3)
    assert engine.figures["skipped_points boundary no_free_block"] == 1
    assert engine.run(first.text).reused == 502


def test_each_state_of_a_retention_interval_is_stored(start):
    engine = start(HYBRID.but(prefix_cache_retention_interval=96, max_num_batched_tokens=96))
    engine.run(tokens(400))
    assert engine.run(tokens(200) + tokens(9, seed=1)).reused == 192
