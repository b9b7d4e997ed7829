"""Real vLLM servers at TP2 and TP1 continue each other's conversations."""

import json
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from tests.engine.turns import assert_resumes, next_turn
from tests.support.chat_models import add_chat_template
from tests.support.chat_scripts import message
from tests.support.clusters import wait_for_no_lease
from tests.support.controls import memory_of, written_by
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess
from tests.support.router import Router, computed_tokens
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import RIGHT_GAP, connector_flags, started_together, tokens

pytestmark = pytest.mark.engine

# Of the light hybrid, on one rank of TP2.
STATE_LAYERS, CONV_BYTES, HEAD_DIM = 2, 3 * 3 * 128 * 2, 128
KV_BYTES_PER_TOKEN = 2 * 2 * 64 * 2


@contextmanager
def two_sizes(model, *flags):
    with PoolProcess(size="256MiB") as pool:
        start = partial(ForkedVllm, model, *flags, *connector_flags(pool), max_tokens=2048)
        with started_together(partial(start, "--tensor-parallel-size", 2), start) as (two, one):
            yield pool, two, one


def assert_moves_there_and_back(two, one):
    answer = two.complete(tokens(700, "there and back"), 20)
    for writer, reader in ((two, one), (one, two)):
        writer.forget()
        answer = assert_resumes(reader, answer)


class TestGdn:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory):
        model = add_chat_template(build_tiny_model("light-gdn", tmp_path_factory.mktemp("sizes")))
        with two_sizes(model) as servers:
            yield servers

    def test_a_conversation_moves_there_and_back_at_the_exact_token(self, servers):
        assert_moves_there_and_back(*servers[1:])

    def test_a_chat_that_alternates_resumes_at_each_last_message(self, servers):
        _, *engines = servers
        history, earlier = [message("system", 200, "sizes")], None
        for turn in range(4):
            history.append(message("user", 50, turn))
            answer = (server := engines[turn % 2]).chat(history, 8)
            server.forget()
            history.append({"role": "assistant", "content": answer.text})
            if earlier:  # All but its generation prompt.
                assert len(earlier.prompt) - 4 <= answer.reused < len(answer.prompt)
                assert answer.gap(server.cold(answer.prompt)) < RIGHT_GAP
            earlier = answer

    @pytest.mark.parametrize("damage", ["nothing", "swapped heads", "transposed state"])
    def test_controls(self, servers, damage):
        (pool, two, one), answers = servers, []

        def store():
            answers.append(two.complete(tokens(200, damage), 1))
            two.forget()

        # The headers between records stay unwritten, since the pool has no tier.
        words = written_by(store, memory := memory_of(pool))
        runs = np.split(words, np.flatnonzero(np.diff(words) > 32) + 1)
        records = [memory[run[0] : run[-1] + 1].view(np.uint8) for run in runs]
        first, second = (each for each in records if len(each) == 200 * KV_BYTES_PER_TOKEN)
        states = [each for each in records if each is not first and each is not second]
        assert len(states) == 2
        if damage == "swapped heads":
            first[:], second[:] = second.copy(), first.copy()
        for state in states if damage == "transposed state" else ():
            for layer in state.reshape(STATE_LAYERS, -1):
                matrix = layer[CONV_BYTES:].reshape(HEAD_DIM, HEAD_DIM, -1)
                matrix[:] = matrix.swapaxes(0, 1).copy()

        answer = one.complete(next_turn(*answers))
        gap = answer.gap(one.cold(answer.prompt))
        print(f"{damage}: {gap:.3f}")
        assert answer.reused == 200
        assert gap < RIGHT_GAP if damage == "nothing" else gap > 1.5 * RIGHT_GAP

    def test_a_tp2_prefill_hands_over_to_a_tp1_decode_behind_the_router(self, servers):
        pool, prefill, decode = servers
        with Router(prefill, decode) as router:
            before = computed_tokens(decode)
            answers = router.complete_all([tokens(40 + 90 * seed, seed) for seed in range(8)], 2)
            assert computed_tokens(decode) - before == 8
        assert max(answer.gap(decode.cold(answer.prompt, 2)) for answer in answers) < RIGHT_GAP
        assert decode.metric("vllm:kvplug_hand_overs_total", outcome="received") == 8
        wait_for_no_lease(pool)


def test_mamba2_with_one_group_repeated_on_both_ranks(model_of):
    flags = "--dtype", "float32", "--no-enable-prefix-caching"  # All that the CPU backend can do.
    with two_sizes(model_of("mamba2"), *flags) as (_, two, one):
        assert_moves_there_and_back(two, one)


def test_mtp_with_its_draft_layer_and_wider_conv_state(model_of):
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    flags = "--no-enable-prefix-caching", "--speculative-config", speculation
    with two_sizes(model_of("gdn-mtp"), *flags) as (_, two, one):
        for seed, (writer, reader) in enumerate(((two, one), (one, two))):
            prompt, named = tokens(300, seed), {"kvplug": {"checkpoints": [297]}}
            writer.complete(prompt, kv_transfer_params=named)
            writer.forget()
            answer = reader.complete(prompt)
            assert answer.reused == 297
            assert answer.gap(reader.cold(prompt)) < RIGHT_GAP
