"""A vLLM and an SGLang server of one checkpoint, around one pool.

SGLang does not say when its stores end, short of a flush that makes it private. So only `store`
writes to the pool, and it waits for the entries that it expects.
"""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass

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
        """Have `writer` compute `prompt`. SGLang's `entries` are its chunks, and a resume point."""
        before = self.pool.stats().entries
        answer = getattr(self, writer).complete(prompt, max_tokens=1, cache_salt=salt)
        assert answer.reused == 0
        self.await_stores(writer, before + entries)
        return answer

    def await_stores(self, writer, entries):
        if writer == VLLM:
            self.vllm.forget()
        else:
            wait_until(lambda: self.pool.stats().entries >= entries)

    def ask(self, reader, prompt, salt=None):
        """All that the answer reuses comes from the pool, and it stores nothing."""
        before = self.pool.stats().counters.hit_tokens
        if reader == VLLM:
            fields = {"kv_transfer_params": {"kvplug": {"store": False}}}
        else:
            greedy = {"max_new_tokens": 2, "temperature": 0, "ignore_eos": True}
            fields = {"sampling_params": greedy | {"custom_params": {"kvplug_store": False}}}
        answer = getattr(self, reader).complete(prompt, max_tokens=2, cache_salt=salt, **fields)
        assert answer.reused == self.pool.stats().counters.hit_tokens - before
        return answer

    def cold(self, reader, prompt):
        answer = self.ask(reader, prompt, fresh_salt())
        assert answer.reused == 0
        return answer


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
