"""The manual's recipe for Dynamo: NIXL carries a hybrid's hand-over, and kvplug caches beside it.

Dynamo's own code chooses the protocol from the recipe, and makes each request's fields.
"""

import json
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.chat_models import add_chat_template, words
from tests.support.controls import memory_of, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.router import computed_tokens, nixl_environment
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import CONNECTOR, RIGHT_GAP, started_together

pytestmark = pytest.mark.engine

PAGE = Path(__file__).parents[2] / "docs/prefill-decode.md"


def recipe(nixl_role):
    config = json.loads(re.search(r"## Dynamo.*?```json(.*?)```", PAGE.read_text(), re.S)[1])
    nixl, _ = config["kv_connector_extra_config"]["connectors"]
    nixl |= {"kv_role": nixl_role, "kv_buffer_device": "cpu"}
    return config


def dynamos_protocol(config):
    from dynamo.vllm.kv_connector_protocols import make_kv_connector_protocol

    return make_kv_connector_protocol(SimpleNamespace(kv_transfer_config=SimpleNamespace(**config)))


def test_dynamo_still_needs_the_recipe():
    with pytest.raises(ValueError, match="Unsupported kv_connector='KVPlugConnector'"):
        dynamos_protocol(CONNECTOR)


def test_prefill_computes_only_a_chats_new_turn_and_decode_one_token(tmp_path, pool):
    model = add_chat_template(build_tiny_model("light-gdn", tmp_path))
    protocol = dynamos_protocol(recipe("kv_producer"))

    def start(nixl_role):
        flags = "--kv-transfer-config", json.dumps(recipe(nixl_role))
        env = nixl_environment() | {"KVPLUG_SOCKET": str(pool.socket)}
        return ForkedVllm(model, *flags, cache_bytes=32 << 20, max_tokens=2048, env=env)

    def ask(messages):
        """The answer, and the tokens that prefill and decode computed."""
        for server in servers:
            server.forget()
        before = list(map(computed_tokens, servers))
        sent = prefill.chat(
            messages, 1, kv_transfer_params=protocol.prefill_request_kv_transfer_params()
        )
        fields = protocol.decode_request_kv_transfer_params(sent)
        answer = decode.chat(messages, kv_transfer_params=fields)
        return answer, [computed_tokens(s) - at for s, at in zip(servers, before, strict=True)]

    with started_together(partial(start, "kv_producer"), partial(start, "kv_consumer")) as servers:
        (prefill, decode), messages = servers, [{"role": "user", "content": words(600, "first")}]
        first, computed = ask(messages)
        assert computed == [len(first.prompt) - 1, 1]

        messages.append({"role": "assistant", "content": first.text})
        messages.append({"role": "user", "content": words(100, "second")})
        second, computed = ask(messages)
        assert (100 < computed[0] < 120, computed[1]) == (True, 1), computed
        cold = decode.cold(second.prompt)
        assert second.gap(cold) < RIGHT_GAP
        with zeroed(memory_of(pool)):
            assert ask(messages)[0].gap(cold) > RIGHT_GAP
