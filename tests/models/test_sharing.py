"""`kvplug plan --with`: whether two deployments would share a cache, and if not, why."""

import subprocess
import sys

import pytest

from tests.support.model_configs import CONFIGS, UNBUNDLED
from vllm_kvplug.models import portability
from vllm_kvplug.models.catalog import bundled

SGLANG = "--engine sglang --page-size 64"
FP8 = "--kv-cache-dtype fp8"
LLAMA = CONFIGS["llama-3.1-8b"] | {"architectures": ["LlamaForCausalLM"]}
DUAL_CHUNKS = {"dual_chunk_attention_config": {"chunk_size": 262144, "local_size": 8192}}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0},
}
GEMMA = LLAMA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "head_dim": 256,
    "sliding_window": 512,
}
MIMO = LLAMA | {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "model_type": "mimo_v2_flash",
    "hybrid_layer_pattern": [0, 1],
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 128,
    "sliding_window": 128,
}


def qwen3_5(**rope):
    published = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    text = CONFIGS["qwen3.5-27b"]["text_config"] | {"rope_parameters": published | rope}
    return CONFIGS["qwen3.5-27b"] | {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": text,
    }


@pytest.fixture
def ask(kvplug, save):
    """Whether the first deployment reads the second, and the second the first."""

    def ask(model, flags, changes):
        named = model if isinstance(model, str) else save("model/config.json", model).parent
        answers = kvplug.json("plan", named, flags, f"--with '{changes}'")["sharing"]
        assert [(each["reader"], each["writer"]) for each in answers] == [("A", "B"), ("B", "A")]
        assert all(bool(each["reason"]) != bool(each["shares"]) for each in answers)
        return answers

    return ask


@pytest.mark.parametrize(
    ("model", "flags", "changes", "steps"),
    [
        ("kimi-k3", f"--tp 8 --dcp 8 {FP8}", "--tp 4 --dcp 1", [1, 1]),
        ("kimi-k3", "--tp 8", "--engine vllm:0.32 --pp 2", [1, 1]),
        ("kimi-k3", f"--tp 8 --dcp 8 {SGLANG}", "--dcp 1", [512, 512]),
        ("llama-3.1-8b", "--tp 16 --dcp 2", "--tp 1 --dcp 1 --chunk-tokens 512", [1, 1]),
        ("llama-3.1-8b", "--kv-cache-dtype bfloat16", "--kv-cache-dtype auto", [1, 1]),
        ("llama-3.1-8b", FP8, "--kv-cache-dtype fp8_e4m3", [1, 1]),
        ("llama-3.1-70b", "--tp 4", SGLANG, [1, 64]),
        ("qwen3-next-80b", "--tp 2", "--engine SGLang", [64, 64]),
        (qwen3_5(), "--tp 2", "--engine SGLang", [64, 64]),
        ("nemotron-3-nano-30b", "--engine sglang", "--tp 2", [128, 128]),
        ("gemma-4-26b-a4b", "--tp 1", "--tp 2", [1, 1]),
        ("gemma-4-26b-a4b", "--tp 8", "--pp 2", [1, 1]),
        (DEEPSEEK, "", f"--tp 4 --dcp 2 {SGLANG}", [1, 128]),
        (GEMMA, "", SGLANG, [64, 64]),
        (GEMMA, "--engine vllm:0.32.0+cpu", "--engine vllm:0.35", [1, 64]),
    ],
)
def test_these_share_both_ways(ask, model, flags, changes, steps):
    answers = ask(model, flags, changes)
    assert [(each["shares"], each["converts"]) for each in answers] == [(True, True)] * 2
    assert [each["step_tokens"] for each in answers] == steps
    assert [bool(each["limit"]) for each in answers] == [step > 1 for step in steps]


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "", "RoPE with dynamic"),
        (
            DEEPSEEK | {"rope_scaling": DEEPSEEK["rope_scaling"] | {"attention_factor": 1.0}},
            "",
            "RoPE with attention_factor",
        ),
        (
            GEMMA | {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}},
            "",
            "RoPE with dynamic",
        ),
        (LLAMA | {"mlp_bias": True}, "", "mlp_bias in its config is not proven"),
        (LLAMA | {"rope_is_neox_style": False}, "", "rope_is_neox_style in its config"),
        (LLAMA | {"sliding_window": 64}, "", "sliding_window in its config"),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "", "partial_rotary_factor"),
        (qwen3_5(partial_rotary_factor=0.5), "", "partial_rotary_factor"),
        (qwen3_5(rope_type="yarn"), "", "RoPE with yarn"),
        (GEMMA | {"rope_parameters": {"sliding_attention": {"type": "linear"}}}, "", "with linear"),
        (LLAMA, FP8, "the engines scale fp8 KV differently"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "", "quantized weights"),
        (MIMO, "", "MiMoV2FlashForCausalLM is not proven"),
        (DEEPSEEK | {"rope_scaling": None}, "", "RoPE with default"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3", "truncate": False}}, "", "truncate"),
        (LLAMA | DUAL_CHUNKS, "", "dual_chunk_attention_config"),
        (DEEPSEEK | {"rope_interleave": False}, "", "only SGLang honours rope_interleave=false"),
        ("deepseek-v3.2", "", "sparse"),
        (CONFIGS["deepseek-v3.2"] | {"architectures": DEEPSEEK["architectures"]}, "", "sparse"),
        ("llama-4-scout", "", "chunked local"),
        (
            CONFIGS["llama-4-scout"]["text_config"]
            | {"architectures": ["Llama4ForCausalLM"], "attention_chunk_size": None},
            "",
            "Llama4ForCausalLM is not proven",
        ),
        (LLAMA, "--engine vllm:0.36", "vLLM 0.36.0 has not been compared"),
        (LLAMA, "--speculative-tokens 2", "SGLang's draft layers"),
        (LLAMA, "--tp 16 --dcp 2", "under DCP"),
        ("gemma-4-26b-a4b", "", "layers differ in their number"),
        (
            CONFIGS["qwen3-next-80b"]
            | {"architectures": ["Qwen3NextForCausalLM"], "dtype": "float16"},
            "",
            "the conv q of layer 0 is",
        ),
    ],
)
def test_these_stay_apart_across_engines(ask, model, flags, reason):
    for each in ask(model, flags, SGLANG):
        assert each["shares"] is False
        assert reason in each["reason"]


@pytest.mark.parametrize(
    ("model", "flags", "changes", "reason"),
    [
        ("deepseek-v4-flash", "--tp 8", "--tp 4", "sparse"),
        ("llama-3.1-8b", "--kv-cache-dtype nvfp4", "--tp 2", "nvfp4 is not converted"),
        ("llama-3.1-8b", "--kv-cache-dtype int8_per_token_head", "--tp 2", "is not converted"),
        ("kimi-k3", "--kv-cache-dtype fp8_ds_mla", "--tp 2", "fp8_ds_mla is not converted"),
        ("llama-3.1-8b", "", FP8, "fp8_e4m3 [8, 1, 128] in the"),
        ("llama-3.1-8b", SGLANG, "--kv-cache-dtype bfloat16", "differ in --kv-cache-dtype"),
        ("llama-3.1-8b", SGLANG, "--engine sglang:1.0.2", "versions of SGLang"),
        ("gemma-4-26b-a4b", "--tp 2", "--tp 4", "number of KV heads"),
        (LLAMA | {"architectures": ["Novel"]}, "", "--engine vllm:0.32", "Novel has not been"),
        (LLAMA | {"rope_scaling": {"type": "longrope"}}, "", "--engine vllm:0.32", "longrope"),
        (LLAMA | DUAL_CHUNKS, "", "--engine vllm:0.32", "dual_chunk_attention_config"),
        (LLAMA | {"model_type": "novel"}, "", "--tp 2", "this model's family"),
        (LLAMA | {"model_type": "novel", "ssm_size": 16}, "", "--tp 2", "this model's family"),
        ("llama-3.1-8b", "", "llama-3.1-70b", "different models"),
        ("Qwen/Qwen3.5-27B", "", "Qwen/Qwen3.6-27B", "different weights"),
    ],
)
def test_these_stay_apart_on_one_engine(ask, model, flags, changes, reason):
    for each in ask(model, flags, changes):
        assert each["shares"] is False
        assert reason in each["reason"]


@pytest.mark.parametrize(
    ("model", "flags", "changes", "reason"),
    [
        ("qwen3-next-80b", "--speculative-tokens 2", "--speculative-tokens 0", "draft layers"),
        ("kimi-k3", "", "--mamba-ssm-cache-dtype bfloat16", "temporal state of layer 0"),
    ],
)
def test_a_drafter_or_a_coarser_state_makes_it_one_way(ask, model, flags, changes, reason):
    first, second = ask(model, flags, changes)
    assert (first["shares"], second["shares"]) == (False, True)
    assert reason in first["reason"]


def test_a_window_that_starts_inside_the_readers_block_is_of_no_use(ask):
    """The writer leaves points at multiples of 64, and 130 tokens back is the end of a page."""
    first, second = ask(GEMMA | {"sliding_window": 130}, SGLANG, "--page-size 16")
    assert (first["shares"], second["shares"]) == (False, True)
    assert "block of 64 tokens" in first["reason"]


def test_a_writer_does_not_move_its_points_for_a_very_large_page(ask):
    first, _ = ask("qwen3-next-80b", "--engine sglang --page-size 512", "--engine vllm")
    assert first["step_tokens"] == 512
    assert "1 in 512 of the writer's resume points" in first["limit"]


@pytest.mark.parametrize("model", [*bundled(), *UNBUNDLED.values(), {"model_type": "novel"}])
def test_a_deployment_shares_with_its_twin(ask, model):
    for each in ask(model, "--tp 2", ""):
        assert (each["shares"], each["converts"]) == (True, False)


def test_a_flag_that_changes_nothing_leaves_a_twin(ask):
    changes = "--engine vllm:0.35.0 --block-size 64 --mamba-ssm-cache-dtype float32"
    assert [each["shares"] for each in ask("deepseek-v3.2", "", changes)] == [True, True]
    assert not ask("deepseek-v3.2", "", "--block-size 128")[0]["shares"]


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_name_gets_a_real_answer(ask, name):
    assert ask(name, "", "--engine vllm:0.32")[0]["shares"] is not None


def test_the_answer_follows_the_connectors_lists(ask, monkeypatch):
    monkeypatch.delitem(portability.ACROSS_ENGINES, "LlamaForCausalLM")
    assert not ask("llama-3.1-8b", "", SGLANG)[0]["shares"]


def test_a_geometry_file_alone_answers_only_for_one_engine_version(kvplug, save):
    save("mine.toml", 'layers = "A"\n[attention]\nkv_heads = 2\nhead_dim = 64\n')
    sizes, engines = (
        kvplug.json(f"plan mine.toml --with '{changes}'")["sharing"][0]
        for changes in ("--tp 2", SGLANG)
    )
    assert (sizes["shares"], engines["shares"]) == (True, None)
    assert "needs the model's config.json" in engines["reason"]


def test_another_folder_must_hold_the_same_config(ask, save):
    save("a copy/config.json", LLAMA | {"_name_or_path": "elsewhere"})
    save("longer/config.json", LLAMA | {"rope_theta": 1e6})
    assert ask(LLAMA, "", '--tp 2 "a copy"')[0]["shares"]
    assert ask(LLAMA, "", "llama-3.1-8b")[0]["shares"]
    assert "config files" in ask(LLAMA, "", "longer")[0]["reason"]


def test_flags_that_are_left_out_are_the_first_deployments(kvplug):
    flags = f"kimi-k3 --tp 8 --dcp 2 {FP8} --speculative-tokens 1 --page-size 16"
    a, b = kvplug.json("plan", flags, "--with '--tp=4 --engine sglang'")["deployments"].values()
    assert (a["engine"], a["tp"], a["dcp"], a["kv_cache_dtype"]) == ("vllm", 8, 2, "fp8")
    assert b == a | {"engine": "sglang", "version": "1.0.1", "tp": 4, "page_size": 16}


def test_people_are_shown_each_direction(kvplug):
    changes = f"--with '{SGLANG} --speculative-tokens 0'"
    text = " ".join(kvplug.text("plan qwen3-next-80b --speculative-tokens 2", changes).split())
    assert "B: qwen3-next-80b on SGLang 1.0.1" in text
    assert "A reads B no the reader has draft layers that the writer lacks" in text
    assert "B reads A yes converting on load; a hit ends at a multiple of 64 tokens" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--with '--tp 5'", "--with: TP 5 does not divide"),
        ("--tp 8 --dcp 8 --with '--tp 4'", "--with: DCP 8 does not divide TP 4"),
        ("--with '--tp four'", "--with: argument --tp: invalid int value"),
        ("--with=--tp", "expected one argument"),
        ("--with '--tensor-parallel-size=4'", "it takes a model and --tp, --dcp"),
        ("--with '--with x'", "unrecognized arguments: --with"),
        ("--with --help", "unrecognized arguments: --help"),
        ("--with '\"unclosed'", "cannot be split into words"),
        ("--with kimi-k4", "did you mean kimi-k3?"),
        ("--with '--chunk-tokens lots'", "not a positive whole number"),
        ("--with '--engine trtllm'", "use vllm or sglang"),
        ("--engine vllm:latest --with ''", "as in vllm:0.32"),
        ("--with '--engine sglang --page-size 0'", "page-size is 0"),
        ("--with '--block-size 0'", "block-size is 0"),
        ("--pp 2 --with '--engine sglang'", "--with: SGLang allows no PP"),
        ("--with '--page-size 64'", "--page-size is SGLang's"),
        ("--engine sglang", "--with, which is missing"),
    ],
)
def test_a_mistake_gets_one_line_that_names_its_cause(kvplug, flags, cause):
    assert cause in kvplug.refusal("plan kimi-k3", flags)


@pytest.mark.slow
def test_it_needs_no_torch_or_engine():
    script = (
        "import sys; sys.modules.update(torch=None, vllm=None, sglang=None, transformers=None);"
        "from vllm_kvplug.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "plan", "llama-3.1-8b", "--with", SGLANG]
    assert b"B reads A  yes" in subprocess.check_output(command)
