"""Whatever changes the bytes is a miss. It changes the rig's too, so a hit would be caught."""

import hashlib
import os
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.pools import wait_until
from tests.support.rig.blueprint import DENSE, HYBRID, tokens
from vllm_kvplug.prefix import keys

pytestmark = pytest.mark.rig

PROMPT = tokens(100)
WITH_LORA = DENSE.but(enable_lora=True)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_a_fresh_process_hits_whatever_its_hash_seed(start, shared_pool):
    engine = start(HYBRID.but(tp=2))
    program = f"""
from types import SimpleNamespace
from tests.support.rig.blueprint import HYBRID, tokens
from tests.support.rig.engine import Engine
pool = SimpleNamespace(socket={str(shared_pool.socket)!r})
with Engine(HYBRID.but(tp=2, weights={engine.model.weights}), pool) as engine:
    engine.run(tokens(100), cache_salt="tenant")
"""
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": seed}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert engine.run(PROMPT, cache_salt="tenant").reused == 96


@pytest.mark.parametrize(
    "change",
    [
        {"weights": 1},
        {"kv_dtype": "fp8"},
        {"state_dtype": "float16"},
        {"tp": 2},
        {"layout": "LBHNC"},
        {"speculation": "mtp"},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_model_or_format_is_a_miss(start, change):
    start(HYBRID).run(PROMPT)
    assert start(HYBRID.but(**change)).run(PROMPT).loads == []


def test_the_two_fp8_formats_are_told_apart(start):
    start(DENSE.but(kv_dtype="fp8_e4m3")).run(PROMPT)
    assert start(DENSE.but(kv_dtype="fp8_e5m2")).run(PROMPT).loads == []


def test_another_vllm_version_is_a_miss(start, monkeypatch):
    """A release may rearrange a state and keep its shape."""
    start(HYBRID).run(PROMPT)
    monkeypatch.setattr("vllm.__version__", "0.35.99")
    assert start(HYBRID).run(PROMPT).loads == []


@pytest.mark.parametrize(
    "args",
    [{"load_format": "dummy"}, {"weight_transfer_config": {"backend": "nccl"}}],
    ids=["dummy", "updated-by-a-trainer"],
)
def test_weights_that_no_file_vouches_for_are_shared_with_nobody(start, args):
    engine = start(DENSE.but(**args))
    engine.run(PROMPT)
    assert engine.run(PROMPT).reused == 99
    assert start(DENSE.but(**args)).run(PROMPT).reused == 0
    assert start(DENSE).run(PROMPT).reused == 0


def test_a_salt_hits_only_its_own_entries(start):
    engine = start(DENSE)
    salts = ["a", "b", None, "a"]
    assert [engine.run(PROMPT, cache_salt=salt).reused for salt in salts] == [0, 0, 0, 99]


def test_an_adapter_is_known_by_its_contents(start):
    engine, replica = start(WITH_LORA), start(WITH_LORA)
    engine.run(PROMPT, lora_request=engine.adapter(weights=1, number=1))
    assert replica.run(PROMPT).reused == 0
    assert replica.run(PROMPT, lora_request=replica.adapter(weights=2, number=1)).reused == 0
    assert replica.run(PROMPT, lora_request=replica.adapter(weights=1, number=2)).reused == 99


def test_an_adapter_applied_to_other_modules_is_a_miss(start):
    engine, replica = start(WITH_LORA), start(WITH_LORA.but(lora_target_modules=["o_proj"]))
    engine.run(PROMPT, lora_request=engine.adapter(weights=1))
    assert replica.run(PROMPT, lora_request=replica.adapter(weights=1)).reused == 0


def test_an_adapter_that_takes_over_a_number_is_shared_with_nobody(start):
    """vLLM may still serve it the earlier one's weights."""
    engine, replica = start(WITH_LORA), start(WITH_LORA)
    engine.run(PROMPT, lora_request=engine.adapter(weights=1))
    second = engine.adapter(weights=2)
    assert [engine.run(PROMPT, lora_request=second).reused for _ in range(2)] == [0, 99]
    assert replica.run(PROMPT, lora_request=replica.adapter(weights=2)).reused == 0


def test_another_image_gets_no_hit_past_its_first_token(start):
    engine, cat = start(DENSE.with_settings(chunk_tokens=16)), digest("cat")
    engine.run(PROMPT, images=[(48, 30, cat)])
    assert engine.run(PROMPT, images=[(48, 30, cat)]).reused == 99
    for other in ("0" + cat[1:], cat[:-1] + "0"):
        assert engine.run(PROMPT, images=[(48, 30, other)]).reused == 48
    assert engine.run(PROMPT, images=[(47, 30, cat)]).reused == 32


def test_an_image_that_a_user_named_hits_only_in_its_own_engine(start):
    engine, images = start(DENSE), [(40, 30, "photo-1")]
    engine.run(PROMPT, images=images)
    assert engine.run(PROMPT, images=images).reused == 99
    assert start(DENSE).run(PROMPT, images=images).reused == 32


def test_prompt_embeddings_hit_up_to_the_chunk_where_they_differ(start):
    import torch

    engine, placeholders = start(DENSE), [0] * 100
    embeds = torch.arange(400, dtype=torch.bfloat16).view(100, 4)
    other = embeds.clone()
    other[70, 3] = -1
    engine.run(placeholders, prompt_embeds=embeds)
    assert engine.run(placeholders, prompt_embeds=embeds).reused == 99
    assert engine.run(placeholders, prompt_embeds=other).reused == 64
    assert engine.run(placeholders).reused == 0


def test_a_repeated_lookup_hashes_nothing_again(start):
    engine = start(HYBRID)
    engine.run(PROMPT)
    request = engine.scheduler.requests[engine.submit(PROMPT).id]
    look_up = engine.scheduler.connector.get_num_new_matched_tokens
    with mock.patch.object(keys, "blake3", wraps=keys.blake3) as hasher:
        assert wait_until(lambda: look_up(request, 0)[0]) == 96
        assert hasher.called
        hasher.reset_mock()
        assert look_up(request, 0) == (96, True)
        assert not hasher.called
