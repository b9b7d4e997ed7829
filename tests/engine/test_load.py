from dataclasses import replace

import pytest

from tests.support.vllm_server import RIGHT_GAP, tokens

pytestmark = pytest.mark.engine


def test_32_requests_under_preemption_match_a_cold_run(engine):
    # Each reply crosses into a new block, for which the engine's small cache has no room.
    length, shared = engine.block_tokens - 6, tokens(100, "shared")
    prompts = [shared + tokens(length - 100, seed) for seed in range(32)]
    engine.complete_all([prompt[:-20] for prompt in prompts[::2]], 1)
    engine.forget()

    preemptions = engine.metric("vllm:num_preemptions_total")
    answers = engine.complete_all(prompts, 24)
    assert engine.metric("vllm:num_preemptions_total") > preemptions
    assert all(answer.reused >= length - 20 for answer in answers[::2])
    for answer in answers:
        # Its last token came after any preemption, whether or not the greedy texts parted.
        last = replace(answer, output=answer.output[-1:], logprobs=answer.logprobs[-1:])
        assert last.gap(engine.cold(answer.transcript[:-1], 1)) < RIGHT_GAP
