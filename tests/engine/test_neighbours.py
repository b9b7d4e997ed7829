"""Set-ups in which users of other caches met a wrong answer or a dead engine."""

import json
from functools import partial

import pytest

from tests.support.chat_models import add_chat_template
from tests.support.controls import memory_of, zeroed
from tests.support.forked_vllm import ForkedVllm
from tests.support.router import nixl_environment
from tests.support.tiny_models import SHAPE, build_tiny_model, wait_out_the_second
from tests.support.vllm_server import RIGHT_GAP, connector_flags, started_together, tokens

pytestmark = pytest.mark.engine

FLOAT32 = ["--dtype", "float32"]
POOLING = ["--runner", "pooling", "--convert", "embed", "--pooler-config"]


def save_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    random, weights = torch.Generator().manual_seed(seed), {}
    for layer in range(SHAPE["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        weights[f"{name}.lora_A.weight"] = torch.randn(8, 256, generator=random) / 4
        weights[f"{name}.lora_B.weight"] = torch.randn(128, 8, generator=random) / 4
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_an_adapter_swapped_behind_a_symlink_does_not_poison_the_pool(model_of, pool, tmp_path):
    old, new = (save_adapter(tmp_path / f"adapter{seed}", seed) for seed in (1, 2))
    link, prompt, adapter = tmp_path / "link", tokens(900, "adapter"), {"model": "adapter"}
    wait_out_the_second()
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    flags = ["--enable-lora", *connector_flags(pool)]
    with ForkedVllm(model_of("dense"), *flags, env=environment) as server:
        for weights in (old, new):
            server.http.post("/v1/unload_lora_adapter", json={"lora_name": "adapter"})
            link.unlink(missing_ok=True)
            link.symlink_to(weights)
            names = {"lora_name": "adapter", "lora_path": str(link)}
            server.http.post("/v1/load_lora_adapter", json=names).raise_for_status()
            stale = server.complete(prompt, **adapter)
        server.forget()
        after_a_reset = server.complete(prompt, **adapter)
        cold = server.complete(prompt, cache_salt="cold", **adapter)
    assert stale.gap(cold) > RIGHT_GAP, "vLLM no longer serves the old adapter's blocks"
    assert after_a_reset.gap(cold) < RIGHT_GAP
    assert after_a_reset.reused == 0


def test_mean_pooling_stops_start_up_with_its_cause(model_of, pool):
    flags = [*POOLING, '{"seq_pooling_type": "MEAN"}', *connector_flags(pool)]
    with pytest.raises(RuntimeError, match="kvplug does not support MEAN/"):
        ForkedVllm(model_of("dense"), *flags).kill()


def test_last_token_pooling_hits_and_is_right(tmp_path, pool):
    model = add_chat_template(build_tiny_model("dense", tmp_path))  # This route needs a tokenizer.
    flags = [*POOLING, '{"seq_pooling_type": "LAST"}', *FLOAT32, *connector_flags(pool)]
    with ForkedVllm(model, *flags) as server:

        def embed():
            server.forget()
            body = {"input": tokens(600, "embedded"), "encoding_format": "float"}
            response = server.http.post("/v1/embeddings", json=body).raise_for_status()
            return response.json()["data"][0]["embedding"]

        cold = pytest.approx(embed(), abs=1e-3)
        assert embed() == cold
        with zeroed(memory_of(pool)):
            assert embed() != cold


def beside_nixl(model, pool, role, nixl_first):
    nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    children = [json.loads(connector_flags(pool)[1]), nixl][:: -1 if nixl_first else 1]
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"connectors": children}
    flags = "--kv-transfer-config", json.dumps(config)
    return ForkedVllm(model, *flags, cache_bytes=32 << 20, max_tokens=2048, env=nixl_environment())


def test_prefill_and_decode_over_nixl_with_kvplug_beside_it_in_either_order(model_of, pool):
    model, prompt = model_of("dense"), tokens(700, "nixl")
    with started_together(
        partial(beside_nixl, model, pool, "kv_producer", nixl_first=False),
        partial(beside_nixl, model, pool, "kv_consumer", nixl_first=True),
    ) as (prefill, decode):
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        handed = prefill.http.post("/v1/completions", json=body).raise_for_status().json()
        first = decode.complete(prompt, 20, kv_transfer_params=handed["kv_transfer_params"])
        assert decode.metric("vllm:external_prefix_cache_hits_total") >= 699
        assert decode.metric("vllm:kvplug_hits_total") == 0, "NIXL did not carry it"
        assert first.gap(decode.cold(prompt, 20)) < RIGHT_GAP

        # The next turn's prefill finds the reply that decode stored.
        next_turn = first.transcript + tokens(5, "next turn")
        for server in (prefill, decode):
            cold = server.cold(next_turn)
            server.forget()
            answer = server.complete(next_turn)
            assert answer.reused >= 719
            assert answer.gap(cold) < RIGHT_GAP
        decode.forget()
        with zeroed(memory_of(pool)):
            assert decode.complete(next_turn).gap(cold) > RIGHT_GAP
