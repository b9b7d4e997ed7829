"""The sizes that `kvplug plan` gives, and the command that it prints."""

import json
import os
import resource
import shlex
import subprocess
import sys

import pytest

from tests.support.model_configs import CONFIGS
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models.catalog import bundled
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState

FP8 = "--kv-cache-dtype fp8"
K3 = f"kimi-k3 --tp 8 --dcp 8 {FP8}"
# From public vLLM logs and documents where there are any, and else from vLLM's rule by hand.
BLOCKS = [
    ("kimi-k3", "--tp 8", 768),
    ("kimi-k3", f"--tp 8 {FP8}", 1536),
    ("kimi-k3", f"--tp 8 --dcp 8 {FP8}", 12_288),
    ("kimi-linear-48b", "", 1920),
    ("kimi-linear-48b", "--tp 2", 1024),
    ("qwen3-next-80b", "--tp 2", 544),
    ("qwen3.5-27b", "", 784),
    ("qwen3.5-27b", f"{FP8} --speculative-tokens 2", 1600),
    ("qwen3.5-27b", "--mamba-ssm-cache-dtype bfloat16", 400),
    ("qwen3.5-35b-a3b", "", 1056),
    ("qwen3.5-35b-a3b", FP8, 2096),
    ("nemotron-3-nano-30b", "", 2096),
    ("nemotron-3-nano-30b", FP8, 4176),
    ("nemotron-3-super-120b", "", 4160),
    ("granite-4.0-h-tiny", "", 400),
    ("falcon-h1-7b", "", 1568),
]


@pytest.mark.parametrize(("name", "flags", "tokens"), BLOCKS)
def test_a_block_follows_from_the_config_alone(kvplug, save, name, flags, tokens):
    for model in (save("config.json", CONFIGS[name]), name):
        assert kvplug.json("plan", model, flags)["tokens_per_block"] == tokens


def test_k3_has_its_known_sizes(kvplug):
    plan = kvplug.json("plan", K3, "--pool-size 256GiB")
    sizes = [plan[k] for k in ("tokens_per_block", "chunk_tokens", "chunk_bytes", "state_bytes")]
    assert sizes == [12_288, 1536, 2_654_208, 56_171_520]
    assert [group["layers"] for group in plan["groups"]] == [23, 23, 23, 24]
    conversation_bytes = 32_768 * 24 * 576 + 8 * 56_171_520
    assert plan["conversations"][1] == {
        "tokens": 32_768,
        "bytes": conversation_bytes,
        "in_pool": (256 << 30) // conversation_bytes,
    }


def test_people_are_shown_the_sizes_and_a_block_cut_into_chunks(kvplug):
    text = kvplug.text("plan", K3)
    assert all(number in text for number in ("12,288", "1,536", "2,654,208", "56,171,520"))
    assert "chunk  " + "|=======" * 8 + "|" in text


@pytest.mark.parametrize(
    ("flags", "chunk_bytes", "conversation_bytes"),
    [
        ("llama-3.1-8b", 256 * 32 * 4096, 4096 * 32 * 4096),
        ("llama-3.1-8b --tp 16", 256 * 32 * 512, 4096 * 32 * 4096),
        ("llama-3.1-8b --tp 16 --dcp 2", 128 * 32 * 512, 4096 * 32 * 4096),
        ("llama-3.1-8b --pp 3", 256 * 11 * 4096, 4096 * 32 * 4096),
        ("deepseek-v3.2 --tp 8", 256 * 61 * 1284, 4096 * 61 * 1284),
        (f"deepseek-v3.2 {FP8}", 256 * 61 * 788, 4096 * 61 * 788),
        ("glm-5.2 --tp 8", 256 * (78 * 1152 + 21 * 132), 4096 * (78 * 1152 + 21 * 132)),
        ("minimax-m3 --tp 2", 256 * (60 * 1024 + 57 * 256), 4096 * 2 * (60 * 1024 + 57 * 256)),
        ("llama-4-scout", 256 * 12 * 4096, 4096 * 48 * 4096),
        ("llama-3.1-8b --kv-cache-dtype nvfp4", 256 * 32 * 1152, 4096 * 32 * 1152),
        ("gpt-oss-120b", 256 * 18 * 2048, (4096 + 128) * 18 * 2048),
    ],
)
def test_ranks_divide_a_chunk_and_replicas_count_once(
    kvplug, flags, chunk_bytes, conversation_bytes
):
    plan = kvplug.json("plan", flags)
    assert plan["chunk_bytes"] == chunk_bytes
    assert plan["conversations"][0]["bytes"] == conversation_bytes


def test_the_printed_command_holds_the_deployment_and_settings_that_parse(kvplug):
    flags = "--pool-size '64 GiB' --chunk-tokens 3,072"
    printed = kvplug.text("plan", K3, flags).split("\n\n")[-1].replace("\\\n", "")
    *words, config = shlex.split(printed)
    assert [*words, config] == shlex.split(kvplug.json("plan", K3, flags)["command"])
    assert " ".join(words) == (
        "vllm serve moonshotai/Kimi-K3 --tensor-parallel-size 8 --decode-context-parallel-size 8 "
        "--kv-cache-dtype fp8 --enable-prefix-caching --kv-transfer-config"
    )
    settings = Settings.parse(json.loads(config)["kv_connector_extra_config"])
    assert (settings.pool_size, settings.chunk_tokens) == (64 << 30, 3072)


@pytest.mark.parametrize("chunk_tokens", [1540, 100_000])
def test_an_invalid_geometry_gets_the_connectors_own_message(kvplug, chunk_tokens):
    groups = [*[RecurrentState(1536)] * 3, FullAttention(12_288, dcp=8)]
    settings = Settings.parse({"chunk_tokens": chunk_tokens})
    with pytest.raises(GeometryError) as refused:
        choose_geometry(groups, CONFIGS["kimi-k3"], settings, EngineFlags(8, 8, 1, "fp8"))
    assert kvplug.refusal("plan", K3, "--chunk-tokens", chunk_tokens) == str(refused.value)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("kimi-k3 --tp 5", "use 1, 2, 3, 4, 6, 8"),
        ("kimi-k3 --tp 0", "tp is 0"),
        ("kimi-k3 --tp 8 --dcp 3", "DCP 3 does not divide TP 8"),
        ("kimi-k3 --pp 94", "93 layers"),
        ("kimi-k3 --chunk-tokens=-1536", "not a positive whole number"),
        ("kimi-k3 --pool-size lots", "not a size"),
        ("llama-3.1-8b --tp 8 --dcp 2", "a DCP of 1 works"),
        ("gpt-oss-120b --tp 16 --dcp 2", "sliding windows"),
        ("minimax-m3 --chunk-tokens 96", "opaque"),
        ("deepseek-v4-flash --chunk-tokens 192", "128 tokens per row"),
        ("kimi-k4", "did you mean kimi-k3?"),
        ("kimi-k3 --kv-cache-dtype nvfp4", "geometry is unknown"),
        (
            "deepseek-v4-flash --kv-cache-dtype bfloat16",
            "plan with --kv-cache-dtype and one of fp8",
        ),
        ("deepseek-v4-flash --tp 8 --dcp 2", "sliding windows"),
        ("llama-4-scout --tp 8 --dcp 2", "local attention"),
        ("kimi-k3 --mamba-ssm-cache-dtype float16", "use one of auto, bfloat16, float32"),
        ("qwen3.5-27b --mamba-ssm-cache-dtype fp8", "use one of auto, bfloat16, float16, float32"),
    ],
)
def test_a_mistake_gets_one_line_that_names_its_cause(kvplug, flags, cause):
    assert cause in kvplug.refusal("plan", flags)


def test_every_known_bundled_model_can_be_shown(kvplug):
    listed = kvplug.json("models")
    assert [each["name"] for each in listed] == list(bundled())
    table = kvplug.text("models")
    assert all(each["source"] and each["name"] in table for each in listed)
    assert {each["name"] for each in listed if each["known"]} == set(CONFIGS)
    for name in CONFIGS:
        assert f"vllm serve {bundled()[name].repositories[0]} " in kvplug.text("plan", name)


@pytest.mark.parametrize("command", ["plan", "models", "replay"])
def test_help_has_an_example(kvplug, command):
    assert f"Example: kvplug {command} " in kvplug.text(command, "--help")


@pytest.mark.slow
def test_plan_takes_under_a_second_of_cpu_with_no_torch_or_engine():
    script = (
        "import sys; sys.modules.update(torch=None, vllm=None, sglang=None, transformers=None);"
        "from vllm_kvplug.cli.main import main; main()"
    )

    def cpu_seconds():
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        printed = subprocess.check_output(
            [sys.executable, "-c", script, "plan", *K3.split()],
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},
        )
        assert b"56,171,520" in printed
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    assert any(cpu_seconds() < 1 for _ in range(3))  # The first run may compile bytecode.
