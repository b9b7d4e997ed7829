"""Families with a rule of their own, the general rule, and what each engine makes of them."""

import pytest

from tests.support.model_configs import CONFIGS, UNBUNDLED
from vllm_kvplug.models.derive import derive

NOVEL = CONFIGS["llama-3.1-8b"] | {"model_type": "novel", "num_hidden_layers": 4}
WINDOWED = NOVEL | {"sliding_window": 512}


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (NOVEL | {"architectures": ["NovelForCausalLM"], "ssm_size": None}, "AAAA"),
        (WINDOWED, "WWWW"),
        (WINDOWED | {"use_sliding_window": False, "max_window_layers": 2}, "AAAA"),
        (WINDOWED | {"sliding_window_pattern": 2}, "WAWA"),
        (WINDOWED | {"layer_types": ["full_attention", "sliding_attention"] * 3}, "AWAW"),
        ({"model_type": "novel_vl", "text_config": NOVEL}, "AAAA"),
    ],
)
def test_plain_attention_is_planned_by_a_general_rule_with_a_note(kvplug, save, config, layers):
    assert derive(config).pattern == layers
    path = save("config.json", config)
    (note,) = kvplug.json("plan", path)["notes"]
    assert "no rule for model_type 'novel'" in note
    assert "no rule for model_type" in kvplug.text("plan", path)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"mamba_d_state": 16}, "'mamba_d_state'"),
        ({"kv_lora_rank": 512}, "'kv_lora_rank'"),
        ({"num_kv_shared_layers": 2}, "'num_kv_shared_layers'"),
        ({"is_encoder_decoder": True}, "'is_encoder_decoder'"),
        ({"layer_types": ["full_attention", "linear_attention"] * 2}, "'linear_attention'"),
        ({"architectures": ["BertModel"]}, "not the name of a decoder"),
        ({"sliding_window": 512, "max_window_layers": 2}, "no layer_types to say where"),
    ],
)
def test_any_other_new_model_is_refused_with_the_next_step(kvplug, save, more, cause):
    refusal = kvplug.refusal("plan", save("config.json", NOVEL | more))
    assert cause in refusal
    assert "`kvplug models NAME > my-model.toml`" in refusal


def test_deepseek_v4_is_read_as_transformers_saves_it_too():
    names = {0: "sliding", 4: "compressed_sparse", 128: "heavily_compressed"}
    config = dict(CONFIGS["deepseek-v4-flash"])
    config["layer_types"] = [f"{names[ratio]}_attention" for ratio in config.pop("compress_ratios")]
    assert derive(config) == derive(CONFIGS["deepseek-v4-flash"])


def test_gemma_4_is_read_as_transformers_saves_it_too():
    config = CONFIGS["gemma-4-26b-a4b"]["text_config"]
    saved = {key: value for key, value in config.items() if "global" not in key}
    saved["per_layer_config"] = {"05": {"head_dim": 512, "num_key_value_heads": 2}}
    assert derive(saved) == derive(config)


def test_deepseek_v4s_sizes_add_up_its_caches(kvplug):
    plan = kvplug.json("plan deepseek-v4-flash --tp 8")
    assert plan["chunk_bytes"] == 21 * 64 * (584 + 132) + 20 * 2 * 584
    assert plan["window_bytes"] == 43 * 127 * 584 + 21 * 7 * (8192 + 2048) + 20 * 127 * 4096


def test_rings_and_replayed_windows_are_not_stored(kvplug, save):
    plan = kvplug.json("plan", save("config.json", UNBUNDLED["deepseek-v4.1"]))
    assert {"ring buffer", "replayed window"} < {group["kind"] for group in plan["groups"]}
    assert plan["conversations"][0]["bytes"] == (2 * 2048 + 4096) * (584 + 132)


def test_the_states_dtype_reaches_the_command_only_of_a_hybrid(kvplug):
    flag = "--mamba-ssm-cache-dtype bfloat16"
    assert flag in kvplug.json("plan kimi-k3", flag)["command"]
    assert flag not in kvplug.json("plan llama-3.1-8b", flag)["command"]


@pytest.mark.parametrize(
    ("flags", "vllm", "sglang"),
    [
        ("kimi-k3 --tp 8", "fine chunks", "whole blocks"),
        ("llama-3.1-8b --pp 2", "fine chunks", "refused"),
        ("llama-3.1-8b --kv-cache-dtype nvfp4", "whole blocks", "whole blocks"),
        ("qwen3.5-27b --speculative-tokens 2", "fine chunks", "whole blocks"),
        ("deepseek-v4-flash --speculative-tokens 3", "fine chunks", "whole blocks"),
        ("glm-5.3-flash", "fine chunks", "whole blocks"),
        ("llama-4-scout", "fine chunks", "whole blocks"),
        ("minimax-m3", "whole blocks", "refused"),
    ],
)
def test_plan_says_what_each_engine_gets(kvplug, flags, vllm, sglang):
    engines = kvplug.json("plan", flags)["engines"]
    assert (engines["vllm"]["result"], engines["sglang"]["result"]) == (vllm, sglang)
    words = " ".join(kvplug.text("plan", flags).split())
    assert f"vLLM {vllm}" in words
    assert f"SGLang {sglang}" in words


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["deepseek-v4-flash", "llama-4-scout", "glm-5.3-flash", *UNBUNDLED]
)
def test_a_trace_can_be_replayed_on_the_newer_kinds_of_cache(kvplug, save, name):
    model = save("config.json", UNBUNDLED[name]) if name in UNBUNDLED else name
    line = '{{"input_length": {}, "output_length": 1, "hash_ids": {}}}\n'.format
    trace = save("trace.jsonl", "".join(line(512 * n, [*range(n)]) for n in (40, 44)))
    for states in ("resume-points", "whole-blocks"):
        result = kvplug.json(
            "replay", trace, "--pool-size 64GiB --model", model, "--states", states
        )
        assert 0.3 < result["token_hit_rate"] <= 40 / 84
