"""DeepSeek-V3's latent cache, between a real vLLM server and a real SGLang server."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.across_engines import OTHER, SGLANG, VLLM, WRITERS, as_published, both_engines
from tests.support.controls import memory_of, written_by
from tests.support.mla_model import LATENT, LAYERS, ROPE, MlaVllm, build_mla_model
from tests.support.vllm_server import RIGHT_GAP, tokens

pytestmark = pytest.mark.sglang
both_ways = pytest.mark.parametrize("writer", WRITERS)

ROW = LATENT + ROPE
PROMPT_TOKENS, PAGED_TOKENS = 600, 592
SGLANG_ENTRIES = 3
"""Two chunks, and a resume point."""
MISREADINGS = {
    "rope before latent": np.r_[LATENT:ROW, :LATENT],
    "rope in halves": np.r_[:LATENT, LATENT:ROW:2, LATENT + 1 : ROW : 2],
}
"""Orders of a row's elements that an engine might have chosen. Both keep the rope in pairs."""


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    model = as_published(build_mla_model(tmp_path_factory.mktemp("mla")))
    with both_engines("mla", model, start_vllm=MlaVllm) as engines:
        yield engines


def gap_of_next_turn(engines, reader, prompt):
    longer = prompt + tokens(10, seed="next turn")
    answer = engines.ask(reader, longer)
    assert answer.reused == PAGED_TOKENS  # SGLang resumes and stores only whole pages.
    return answer.gap(engines.cold(reader, longer))


def rows_among(words):
    """The indices of each row's 16-bit elements. Each run of `words` starts a payload."""
    runs = np.split(words, np.flatnonzero(np.diff(words) > 1) + 1)
    elements = [4 * run[0] + np.arange(4 * len(run) // ROW * ROW) for run in runs]
    return np.concatenate(elements).reshape(-1, ROW)


def test_the_engines_agree_with_no_cache(engines):
    prompt = tokens(PROMPT_TOKENS, seed="cold")
    on_vllm, on_sglang = engines.cold(VLLM, prompt), engines.cold(SGLANG, prompt)
    renamed = [{f"token_id:{token}": p for token, p in top.items()} for top in on_sglang.logprobs]
    assert on_vllm.gap(replace(on_sglang, logprobs=renamed)) < RIGHT_GAP


@both_ways
def test_the_other_engine_continues_a_prompt(engines, writer):
    prompt = tokens(PROMPT_TOKENS, seed=writer)
    engines.store(writer, prompt, SGLANG_ENTRIES)
    assert gap_of_next_turn(engines, OTHER[writer], prompt) < RIGHT_GAP


@both_ways
@pytest.mark.parametrize("misreading", MISREADINGS)
def test_a_row_in_another_order_gives_a_wrong_answer(engines, writer, misreading):
    prompt, memory = tokens(PROMPT_TOKENS, seed=writer + misreading), memory_of(engines.pool)
    rows = rows_among(written_by(lambda: engines.store(writer, prompt, SGLANG_ENTRIES), memory))
    assert len(rows) >= LAYERS * PAGED_TOKENS
    elements = memory.view(np.uint16)
    elements[rows] = elements[rows[:, MISREADINGS[misreading]]]
    assert gap_of_next_turn(engines, OTHER[writer], prompt) > 2 * RIGHT_GAP
