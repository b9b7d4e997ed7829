"""Resume points in prompts with no chat marks, and those that a request names."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.rig.blueprint import (
    DENSE,
    DRAFT_TOKENS,
    HYBRID,
    WINDOWED,
    naming_checkpoints,
    tokens,
)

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


def test_no_prefill_step_has_the_shape_that_the_v1_runner_takes_for_a_decode(start, monkeypatch):
    from vllm.config import CUDAGraphMode

    from vllm_kvplug.engines.vllm import compat

    shape_of = compat.step_tokens_taken_for_decoding
    on_v1 = SimpleNamespace(
        use_v2_model_runner=False,
        num_speculative_tokens=DRAFT_TOKENS,
        compilation_config=SimpleNamespace(cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE),
    )
    monkeypatch.setattr(compat, "step_tokens_taken_for_decoding", lambda _: shape_of(on_v1))
    engine = start(MODELS["mtp"])
    with mock.patch.object(engine.model, "step", wraps=engine.model.step) as step:
        assert [engine.run(tokens(256 + 1 + DRAFT_TOKENS)).reused for _ in range(2)] == [0, 256]
    assert [call.args[1] for call in step.call_args_list] == [256, 3, 1, 3, 1]
