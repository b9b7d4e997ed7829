"""A vLLM and an SGLang server of one checkpoint, around one pool.

SGLang does not say when its stores end, short of a flush that makes it private. So only `store`
writes to the pool, and it waits for the entries that it expects.
"""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tests.support.chat_models import chat_tokenizer
from tests.support.forked_sglang import ForkedSglang
from tests.support.forked_vllm import ForkedVllm
from tests.support.pools import PoolProcess, wait_until
from tests.support.sglang_server import SglangServer, linker_flags
from tests.support.tiny_models import wait_out_the_second
from tests.support.vllm_server import VllmServer, connector_flags

VLLM, SGLANG = "vllm", "sglang"
WRITERS = VLLM, SGLANG
OTHER = {VLLM: SGLANG, SGLANG: VLLM}


@dataclass
class Engines:
    pool: PoolProcess
    vllm: VllmServer
    sglang: SglangServer

    def store(self, writer, prompt, entries, salt=None):
        """Have `writer` answer and store `prompt`, which adds `entries` if that is SGLang."""
        before = self.pool.stats().counters.stored_entries
        answer = self._send(writer, prompt, salt, max_tokens=1, store=True)
        if writer == SGLANG:
            wait_until(lambda: self.pool.stats().counters.stored_entries >= before + entries)
        return answer

    def ask(self, reader, prompt, salt=None):
        """It stores nothing. SGLang keeps the prompt in its own cache, so ask only once."""
        return self._send(reader, prompt, salt, max_tokens=2, store=False)

    def cold(self, reader, prompt):
        answer = self.ask(reader, prompt, fresh_salt())
        assert answer.reused == 0
        return answer

    def _send(self, engine, prompt, salt, max_tokens, store):
        """`prompt` is tokens, or a chat's messages."""
        server, is_chat = getattr(self, engine), isinstance(prompt[0], dict)
        fields = {"custom_params": {"kvplug_store": store}}
        if engine == VLLM:
            fields = {"kv_transfer_params": {"kvplug": {"store": store}}}
        elif not is_chat:
            greedy = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
            fields = {"sampling_params": greedy | fields}
        send = server.chat if is_chat else server.complete
        answer = send(prompt, max_tokens, cache_salt=salt, **fields)
        if engine == VLLM:
            server.forget()
        return answer


def as_vllm_names_it(answer):
    """SGLang's answer, which names its tokens by their ids, or in a chat by their words."""
    ids = chat_tokenizer().get_vocab()
    logprobs = [{f"token_id:{ids.get(t, t)}": p for t, p in top.items()} for top in answer.logprobs]
    return replace(answer, output=[ids.get(t, t) for t in answer.output], logprobs=logprobs)


def fresh_salt():
    return os.urandom(16).hex()


@contextmanager
def both_engines(family, model, vllm_flags=(), sglang_flags=(), start_vllm=ForkedVllm, **settings):
    """`family` is one of `sglang_server`'s. Both servers get the `settings`."""
    with (
        PoolProcess(size="128MiB") as pool,
        ForkedSglang(family, model, *sglang_flags, *linker_flags(pool, **settings)) as sglang,
        start_vllm(model, *vllm_flags, *connector_flags(pool, **settings)) as vllm,
    ):
        yield Engines(pool, vllm, sglang)


def as_published(model):
    """Rewrite the RoPE of its config.json in the fields that Transformers 4 saved."""
    file = model / "config.json"
    config = json.loads(file.read_text())
    rope = config.pop("rope_parameters")
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    rope.pop("partial_rotary_factor", None)
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    file.write_text(json.dumps(config))
    wait_out_the_second()
    return model
