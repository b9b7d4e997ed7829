"""`kvplug plan` beside what the installed vLLM makes of the command that it prints."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from tests.support.tiny_models import tiny_config
from tests.support.vllm_server import ENVIRONMENT

ARCHITECTURES = {"gdn": "Qwen3NextForCausalLM", "mamba2": "GraniteMoeHybridForCausalLM"}
# On some processors, vLLM's CPU backend would replace any others.
STATE_DTYPES = {"gdn": "bfloat16", "mamba2": "float32"}
# TP, --block-size and the KV dtype.
DEPLOYMENTS = [(1, 128, "auto"), (1, 32, "auto"), (2, 32, "auto"), (4, 96, "auto"), (1, 32, "fp8")]


@pytest.mark.slow
def test_plan_gives_the_tiny_hybrids_the_sizes_that_vllm_does(kvplug, tmp_path, pytestconfig):
    for family, architecture in ARCHITECTURES.items():
        config = tiny_config(family)
        config.update({"architectures": [architecture], "dtype": "bfloat16"})
        config.save_pretrained(tmp_path / family)
    ours, commands = [], []
    for family, (tp, block, dtype) in itertools.product(ARCHITECTURES, DEPLOYMENTS):
        folder = tmp_path / family
        flags = f"--tp {tp} --block-size {block} --kv-cache-dtype {dtype}"
        plan = kvplug.json("plan", folder, flags, "--mamba-ssm-cache-dtype", STATE_DTYPES[family])
        *states, attention = (group["layers"] for group in plan["groups"])
        ours.append(
            {
                "tokens_per_block": plan["tokens_per_block"],
                "layer_token_bytes": plan["chunk_bytes"] / plan["chunk_tokens"] / attention,
                "layer_state_bytes": plan["state_bytes"] / sum(states),
            }
        )
        commands.append(plan["command"])
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.vllm_sizes", *commands],
        cwd=pytestconfig.rootpath,
        env=os.environ | ENVIRONMENT,
    )
    assert ours == json.loads(printed.splitlines()[-1])
    assert ours[0]["tokens_per_block"] == 640
