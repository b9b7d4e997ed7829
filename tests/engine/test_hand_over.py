"""A prefill and a decode server of the light hybrid, on two pools, behind the real vllm-router."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.engine.turns import plug
from tests.support.chat_models import add_chat_template, words
from tests.support.clusters import SHORT_LEASES, peer_pools, wait_for_no_lease
from tests.support.controls import memory_of, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import KVPLUG, wait_until
from tests.support.router import FOR_DECODE, Router, computed_tokens
from tests.support.switchboard import Switchboard
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import RIGHT_GAP, connector_flags, started_together, tokens
from vllm_kvplug.rpc.protocol import Commit, Pin

pytestmark = pytest.mark.engine

with_short_leases = pytest.mark.parametrize("pools", [SHORT_LEASES], indirect=True, ids=[""])


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = add_chat_template(build_tiny_model("light-gdn", tmp_path_factory.mktemp("routed")))

    def start(board):
        flags = connector_flags(board, lookup_timeout=5)
        server = ForkedVllm(model, *flags, cache_bytes=64 << 20, max_tokens=2048)
        server.board = board
        return server

    with (
        Switchboard() as one,
        Switchboard() as other,
        started_together(partial(start, one), partial(start, other)) as (prefill, decode),
        Router(prefill, decode) as router,
    ):
        yield prefill, decode, router


@pytest.fixture(autouse=True)
def pools(request, servers):
    """Fresh ones, which must end up with nothing held."""
    with peer_pools("256MiB", getattr(request, "param", KVPLUG)) as pools:
        for server, pool in zip(servers, pools, strict=False):
            plug(server, pool)
        yield pools
        for pool in pools:
            wait_for_no_lease(pool)


def prefilled(prefill, prompt):
    """As llm-d's sidecar asks for it. Returns the fields that it adds to decode's request."""
    body = {"prompt": prompt, "kv_transfer_params": FOR_DECODE, "stream": False}
    body |= {"max_tokens": 1, "max_completion_tokens": 1}
    response = prefill.http.post("/v1/completions", json=body).raise_for_status().json()
    return {"kv_transfer_params": response["kv_transfer_params"]}


def prefilled_but_not_stored(prefill, prompt):
    """The prompt must be shorter than a chunk, so that it has one store."""
    lost = prefill.board.trip(Commit, lambda: None, deliver=False)
    fields = prefilled(prefill, prompt)
    assert lost.wait(30)
    return fields


def assert_recomputes(decode, prompt, fields):
    before = computed_tokens(decode)
    answer = decode.complete(prompt, **fields)
    assert computed_tokens(decode) - before == len(prompt)
    assert answer.gap(decode.cold(prompt)) < RIGHT_GAP


def test_decode_computes_one_token_of_each_of_64_requests_sent_8_at_once(servers, pools):
    _, decode, router = servers

    def ask(number):
        length = 40 + 7 * number
        if number % 2:
            return router.complete(tokens(length, number), 2)
        return router.chat([{"role": "user", "content": words(length, number)}], 2)

    before = computed_tokens(decode)
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(ask, range(64)))
        assert computed_tokens(decode) - before == 64
        colds = list(threads.map(lambda answer: decode.cold(answer.prompt, 2), answers))
    assert max(answer.gap(cold) for answer, cold in zip(answers, colds, strict=True)) < RIGHT_GAP
    wait_for_no_lease(pools[0])
    assert pools[0].stats().counters.hand_overs_expired == 0

    decode.forget()
    with zeroed(memory_of(pools[1])):
        assert ask(63).gap(colds[63]) > RIGHT_GAP


def test_a_streamed_chat_computes_only_each_new_turn_on_prefill(servers):
    prefill, decode, router = servers
    messages, computed = [], []
    for turn in range(3):
        messages.append({"role": "user", "content": words(200, f"turn {turn}")})
        body = {"messages": messages, "max_tokens": 4, "stream": True, "ignore_eos": True}
        before = computed_tokens(prefill), computed_tokens(decode)
        lines = router.http.post("/v1/chat/completions", json=body).raise_for_status().text
        events = [json.loads(line[5:]) for line in lines.splitlines() if line[:7] == "data: {"]
        reply = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
        messages.append({"role": "assistant", "content": reply})
        computed.append(computed_tokens(prefill) - before[0])
        assert computed_tokens(decode) - before[1] == 1
        prefill.forget()
    assert all(200 < each < 220 for each in computed), computed


def test_llm_ds_requests_hand_over_and_a_rejection_ends_the_lease(servers, pools):
    (prefill, decode, _), prompt = servers, tokens(300, "llm-d")
    before = computed_tokens(decode)
    answer = decode.complete(prompt, **prefilled(prefill, prompt))
    assert computed_tokens(decode) - before == 1
    assert answer.gap(decode.cold(prompt)) < RIGHT_GAP

    wait_for_no_lease(pools[0])
    body = {"prompt": prompt, "max_tokens": 1 << 20, **prefilled(prefill, prompt)}
    wait_until(lambda: pools[0].stats().hand_over_leases == 1)
    assert decode.http.post("/v1/completions", json=body).status_code == 400
    wait_for_no_lease(pools[0])
    assert pools[0].stats().counters.hand_overs_expired == 0


def test_a_prefill_server_that_freezes_in_its_store_costs_a_recompute(servers, pools):
    (prefill, decode, _), prompt = servers, tokens(100, "frozen prefill")
    may_commit = threading.Event()
    prefill.board.trip(Commit, may_commit.wait)
    fields = prefilled(prefill, prompt)
    with prefill.frozen():
        assert_recomputes(decode, prompt, fields)
        wait_until(lambda: not pools[0].stats().hand_over_leases, 10)
    may_commit.set()


@with_short_leases
def test_a_decode_server_that_freezes_in_its_load_holds_nothing_on_prefill(servers, pools):
    (_, decode, router), prompt = servers, tokens(100, "frozen decode")

    def freeze():
        with decode.frozen():
            wait_for_no_lease(pools[0])

    thawed = decode.board.trip(Pin, freeze)
    assert router.complete(prompt).gap(decode.cold(prompt)) < RIGHT_GAP
    assert thawed.is_set()


@with_short_leases
def test_killing_either_server_in_mid_hand_over_leaks_no_lease(servers, pools):
    """It ends both servers, so it comes last."""
    (prefill, decode, _), stored, lost = servers, tokens(100, "stored"), tokens(100, "lost")
    stored_fields = prefilled(prefill, stored)
    prefill.forget()
    lost_fields = prefilled_but_not_stored(prefill, lost)
    prefill.kill()
    assert_recomputes(decode, lost, lost_fields)

    killed = decode.board.trip(Pin, decode.kill)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(decode.complete, stored, **stored_fields).exception()
    assert killed.wait(30)
