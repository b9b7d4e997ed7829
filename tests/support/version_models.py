"""A tiny checkpoint of each architecture whose cache is proven to cross vLLM's versions."""

import json
from unittest import mock

from tests.support.mla_model import build_mla_model
from tests.support.tiny_models import FAMILIES, build_tiny_model, wait_out_the_second
from tests.support.vision_models import WITH_VISION, build_vision_model

_SHALLOW = {"num_hidden_layers": 2, "head_dim": 64}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 4096,
}
_FAMILIES = {
    "FalconH1ForCausalLM": (
        "FalconH1Config",
        _SHALLOW | {"mamba_d_ssm": 512, "mamba_n_heads": 8, "mamba_d_state": 128},
    ),
    "Gemma3ForCausalLM": (
        "Gemma3TextConfig",
        FAMILIES["gemma3_text"][1] | {"initializer_range": 0.12},  # So that wrong rows show more.
    ),
    "GptOssForCausalLM": (
        "GptOssConfig",
        _SHALLOW
        | {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
    "GraniteMoeHybridForCausalLM": FAMILIES["mamba2"],
    "LlamaForCausalLM": FAMILIES["llama"],
    "MiMoForCausalLM": FAMILIES["qwen2"],
    "NemotronHForCausalLM": (
        "NemotronHConfig",
        {"hybrid_override_pattern": "M*M-", "head_dim": 64, "mamba_num_heads": 8, "n_groups": 2},
    ),
    "Qwen2ForCausalLM": ("Qwen2Config", _SHALLOW | {"rope_parameters": _YARN}),
    "Qwen2MoeForCausalLM": (
        "Qwen2MoeConfig",
        _SHALLOW | _EXPERTS | {"shared_expert_intermediate_size": 128},
    ),
    "Qwen3ForCausalLM": FAMILIES["qwen3"],
    "Qwen3MoeForCausalLM": ("Qwen3MoeConfig", _SHALLOW | _EXPERTS),
}
MLA = "DeepseekV3ForCausalLM"
ARCHITECTURES = (MLA, "Qwen3NextForCausalLM", *WITH_VISION, *_FAMILIES)


def build_architecture(name, folder):
    if name == MLA:
        return build_mla_model(folder)
    if name in WITH_VISION:
        return build_vision_model(name, folder)
    if name not in _FAMILIES:
        return build_tiny_model("qwen3_next", folder)
    with mock.patch.dict(FAMILIES, _FAMILIES):
        file = build_tiny_model(name, folder) / "config.json"
    # Transformers lacks MiMo, whose layers are Qwen2's.
    if (config := json.loads(file.read_text()))["architectures"] != [name]:
        file.write_text(json.dumps(config | {"architectures": [name]}))
        wait_out_the_second()
    return folder
