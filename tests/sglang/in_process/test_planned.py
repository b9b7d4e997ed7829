"""`kvplug plan` says "refused" of just the models whose pools stop SGLang's start-up."""

import json

import pytest

from tests.support.model_configs import CONFIGS, UNBUNDLED
from tests.support.sglang_models import MODELS, MTP
from tests.support.sglang_rig import Rank
from vllm_kvplug import ConfigError
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.verdicts import Result

pytestmark = pytest.mark.sglang

V41 = MODELS["deepseek-v4"] | UNBUNDLED["deepseek-v4.1"]["text_config"]
V41 |= {"model_type": "deepseek_v41", "index_source_layer_ids": [1, 3, 4]}
M3 = {
    "model_type": "minimax_m3_vl",
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "text_config": MODELS["llama-3.1-8b"]
    | CONFIGS["minimax-m3"]["text_config"]
    | {"vocab_size": 9},
}
# The config, the KV dtype, the draft tokens, and what a refusal names.
CASES = {
    "v3.2": (MODELS["deepseek-v3.2"] | {"num_hidden_layers": 4}, "fp8_e4m3", 3, None),
    "v4": (MODELS["deepseek-v4"], "fp8_e4m3", 0, None),
    "v4.1": (V41, "fp8_e4m3", 0, "deepseek_v4_c[12]|window"),
    "minimax-m3": (M3, "auto", 0, "MiniMax"),
}


@pytest.mark.parametrize("name", CASES)
def test_plan_foresees_whether_start_up_stops(pool, tmp_path, monkeypatch, name):
    config, dtype, drafts, named = CASES[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = EngineFlags(kv_cache_dtype=dtype, speculative_tokens=drafts)
    result = DeploymentPlan.of(str(tmp_path), flags).engines["SGLang"].result

    def start():
        return Rank(
            pool, name, *MTP * bool(drafts), pools={"kv_cache_dtype": dtype, "tokens": 1024}
        )

    monkeypatch.setitem(MODELS, name, config)
    if result is Result.REFUSED:
        with pytest.raises(ConfigError, match=named or "plan should not have refused"):
            start()
    else:
        with start():
            assert result is Result.WHOLE_BLOCKS
