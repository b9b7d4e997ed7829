"""Kimi-K3's real pages and states at TP8, DCP8 and fp8, with fewer layers."""

import pytest

from tests.support.rig.blueprint import KIMI_K3, tokens

pytestmark = pytest.mark.rig

ATTENTION_LAYERS, STATE_LAYERS = 24, 69


@pytest.mark.parametrize("checkpoint_alignment", [None, 64])
def test_prompts_resume_inside_a_12288_token_block(start, checkpoint_alignment):
    engine = start(KIMI_K3.but(checkpoint_alignment=checkpoint_alignment))
    assert engine.scheduler.block_size == 12_288

    first = engine.run(tokens(18_103), max_tokens=3)
    assert first.reused == 0
    assert engine.run(first.prompt).reused == 16_896
    assert engine.run(first.text + tokens(50, seed=1)).reused == len(first.text) - 1 == 18_105

    short = engine.run(tokens(5_000, seed=2))
    assert engine.run(short.prompt).reused == 4_608


def test_a_73728_token_request_stores_under_2_gb(own_pool, start):
    pool = own_pool("128MiB")
    engine = start(KIMI_K3, pool)
    job = engine.run(tokens(73_728), max_tokens=3)

    # The prompt's last boundary and the request's end each have a state.
    attention_layer_bytes = (len(job.text) - 1) * 576
    state_layer_bytes = 2 * 8 * 814_080
    assert pool.stats().counters.stored_bytes == attention_layer_bytes + 3 * state_layer_bytes
    assert ATTENTION_LAYERS * attention_layer_bytes + STATE_LAYERS * state_layer_bytes < 2.0e9
    assert engine.run(job.prompt).reused == 72_192
