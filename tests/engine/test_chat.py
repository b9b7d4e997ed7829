"""Chats through the chat API, on the GDN hybrid, with no flag but the connector."""

import json

import pytest

from tests.support import chat_scripts
from tests.support.chat_models import add_chat_template
from tests.support.chat_scripts import Reuse, message
from tests.support.controls import memory_of, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import CONNECTOR, RIGHT_GAP, tokens

pytestmark = pytest.mark.engine


def speculating(**config):
    """With prefix caching, a hybrid's speculation needs a kernel that the CPU build lacks."""
    config["num_speculative_tokens"] = 2
    return ["--no-enable-prefix-caching", "--speculative-config", json.dumps(config)]


FLAGS = {
    "plain": [],
    "ngram": speculating(method="ngram", prompt_lookup_min=1, prompt_lookup_max=2),
    "mtp": speculating(method="mtp"),
}
plain_only = pytest.mark.parametrize("server", ["plain"], indirect=True, scope="module")


@pytest.fixture(scope="module", params=FLAGS)
def server(request, tmp_path_factory):
    family = "gdn-mtp" if request.param == "mtp" else "gdn"
    chat_model = add_chat_template(build_tiny_model(family, tmp_path_factory.mktemp("chat")))
    flags = [*FLAGS[request.param], "--kv-transfer-config", json.dumps(CONNECTOR)]
    with PoolProcess(size="512MiB") as pool:
        environment = {"KVPLUG_SOCKET": str(pool.socket)}
        with ForkedVllm(chat_model, *flags, max_tokens=4096, env=environment) as server:
            server.memory = memory_of(pool)
            yield server


def play(server, script):
    """vLLM's own cache is emptied before each request."""
    reuse, answers = Reuse(), {}

    def ask(name, messages, tools=None):
        server.forget()
        fields = {"tools": tools, "tool_choice": "none"} if tools else {}
        answers[name] = answer = server.chat(messages, 12, **fields)
        reuse.record(name, answer.prompt, answer.output, answer.reused)
        return answer.text

    script(ask, "seed", system_tokens=400, question_tokens=120)
    print(f"reused {reuse.reused} of {reuse.possible}: {reuse.share:.1%}")
    return reuse, answers


def assert_right_only_with_the_stored_bytes(server, answer):
    cold = server.cold(answer.prompt)
    assert answer.gap(cold) < RIGHT_GAP
    server.forget()
    with zeroed(server.memory):
        control = server.complete(answer.prompt)
        server.forget()
    assert control.gap(cold) > RIGHT_GAP


@plain_only
def test_a_chat_reuses_nearly_all_that_it_could(server):
    reuse, answers = play(server, chat_scripts.chat)
    assert reuse.share >= 0.97
    for name in ("turn 2", "regenerate", "edit", "user 2"):
        assert_right_only_with_the_stored_bytes(server, answers[name])


def test_a_tool_loop_whose_calls_are_rendered_anew_does_as_well(server):
    reuse, answers = play(server, chat_scripts.tool_loop)
    assert reuse.share >= 0.97
    assert_right_only_with_the_stored_bytes(server, answers["step 4"])


@plain_only
def test_a_request_names_its_own_checkpoints(server):
    named = {"kv_transfer_params": {"kvplug": {"checkpoints": [201, "soon"]}}}
    first = server.chat([message("user", 300, "named")], **named)
    server.forget()
    answer = server.complete(first.prompt[:203] + tokens(9, "named"))
    assert answer.reused == 201
    assert server.metric("vllm:kvplug_skipped_points_total", cause="invalid") == 1
    assert_right_only_with_the_stored_bytes(server, answer)


@plain_only
def test_a_reply_cut_by_a_stop_string_resumes_at_the_last_block_that_it_crossed(server):
    block = server.block_tokens
    prompt = tokens(block - 10, "stop string")
    text = server.cold(prompt, 24).text.split()
    first = server.complete(prompt, 60, stop=" ".join(text[-4:]))
    assert 14 < len(first.output) < 30
    server.forget()
    answer = server.complete(first.transcript[: block + 4] + tokens(9, "next"))
    assert answer.reused == block
    assert_right_only_with_the_stored_bytes(server, answer)
