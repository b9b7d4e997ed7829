"""A chat with a real SGLang server and the GDN hybrid, held against cold runs.

Its messages are short, since the kernels run in Triton's interpreter.
"""

import os

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat_models import add_chat_template
from tests.support.controls import memory_of, zeroed
from tests.support.forked_sglang import ForkedSglang
from tests.support.pools import PoolProcess
from tests.support.sglang_chat import scripted_chat
from tests.support.sglang_server import linker_flags
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import tokens

pytestmark = pytest.mark.sglang

STATE_SLOTS = 4
FLAGS = "--page-size", 64, "--max-mamba-cache-size", STATE_SLOTS, "--max-running-requests", 1
RIGHT_GAP = 0.05
CHAT = scripted_chat(system=70, question=44, reply=21, shared_system=100)
REUSED = {
    "turn 2": 64,
    # Turn 2 has 194 tokens, and its reply opens at 191. So its prefill was cut at 128.
    "turn 3": 128,
    "turn 4": 256,
    "regenerate": 320,
    "edit": 256,
    # The first user's prefill was cut after the system prompt.
    "user 2": 64,
}


def crowd_out_states(server):
    for _ in range(STATE_SLOTS - 1):
        server.cold(tokens(64, seed=0), max_tokens=1)


def counter(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return sum(s.value for family in families for s in family.samples if s.name == name)


def test_a_chat_resumes_on_the_page_before_its_last_message(tmp_path):
    model = add_chat_template(build_tiny_model("small-gdn", tmp_path))
    with PoolProcess() as pool:
        ours = linker_flags(pool, chunk_tokens=64, min_resume_tokens=64)
        with ForkedSglang("small-gdn", model, *FLAGS, "--enable-metrics", *ours) as server:

            def from_the_pool(name):
                crowd_out_states(server)
                before = pool.stats().counters.hit_tokens
                answer = server.chat(CHAT[name])
                assert answer.reused == pool.stats().counters.hit_tokens - before
                return answer

            assert server.chat(CHAT["turn 1"]).reused == 0
            named = {"kvplug_checkpoints": [-1]}
            assert server.chat(CHAT["user 1"], custom_params=named).reused == 0
            answers = {name: from_the_pool(name) for name in REUSED}
            assert {name: answer.reused for name, answer in answers.items()} == REUSED
            assert counter(server, "sglang:kvplug_shortfall_tokens_total") == 192 - 128
            assert counter(server, "sglang:kvplug_ignored_checkpoints_total") == 1

            # The regeneration's state was computed from those that turns 2 to 4 loaded.
            for name in ("turn 3", "regenerate", "user 2"):
                cold = server.chat(CHAT[name], cache_salt=os.urandom(16).hex())
                assert cold.reused == 0
                assert answers[name].gap(cold) < RIGHT_GAP

            sampling = {"max_new_tokens": 1, "custom_params": {"kvplug_explain": True}}
            body = {"input_ids": tokens(70, seed=9), "sampling_params": sampling}
            told = server.http.post("/generate", json=body).json()["meta_info"]["kvplug"][0]
            assert (told["prompt_tokens"], told["cause"]) == (70, "not_stored")

            with zeroed(memory_of(pool)):
                wrong = from_the_pool("user 2")
            assert wrong.reused
            assert wrong.gap(cold) > 2 * RIGHT_GAP
