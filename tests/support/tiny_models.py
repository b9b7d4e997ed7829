"""Tiny seeded models of each family. No trained hybrid is small enough for a test."""

import copy
import time
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 2048
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
FAMILIES = {
    "gdn": (
        "Qwen3NextConfig",
        {
            "head_dim": 64,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "mlp_only_layers": [0, 1, 2],
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
        },
    ),
    "mamba2": (
        "GraniteMoeHybridConfig",
        {
            "layer_types": ["mamba", "mamba", "mamba", "attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "mamba_n_heads": 8,
            "mamba_d_head": 64,
            "mamba_d_state": 128,
            "attention_multiplier": 0.125,
            "position_embedding_type": "nope",
        },
    ),
    "window": (
        "Gemma3TextConfig",
        {
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 512,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "tie_word_embeddings": False,
        },
    ),
    "local": (
        "Llama4TextConfig",
        {
            "head_dim": 64,
            "attention_chunk_size": 1280,
            "intermediate_size_mlp": 256,
            "interleave_moe_layer_step": 8,
            "num_local_experts": 2,
        },
    ),
    # Cheap enough for dozens of requests in one test.
    "light-gdn": (
        "Qwen3NextConfig",
        {
            "hidden_size": 64,
            "intermediate_size": 64,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "num_attention_heads": 2,
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "mlp_only_layers": [0, 1, 2],
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
            "initializer_range": 0.16,
        },
    ),
    # Small enough for SGLang's kernels to run in Triton's interpreter.
    "small-gdn": (
        "Qwen3_5TextConfig",
        {
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "full_attention_interval": 2,
            "head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "initializer_range": 0.16,
        },
    ),
    "mla": (
        "DeepseekV3Config",
        {
            "num_key_value_heads": 4,
            "first_k_dense_replace": 4,
            "moe_layer_freq": 1,
            "q_lora_rank": None,
            "kv_lora_rank": 64,
            "qk_rope_head_dim": 32,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 4096,
            },
        },
    ),
    "dense": ("LlamaConfig", {"head_dim": 64}),
}
# vLLM wants experts in the draft layer, which it shapes like the model's first.
_MTP = {"mlp_only_layers": [1, 2], "num_nextn_predict_layers": 1}
FAMILIES["gdn-mtp"] = "Qwen3NextConfig", FAMILIES["gdn"][1] | _MTP

# Both engines serve these, named by their model type. Each has its published models' RoPE.
_SHALLOW = {"num_hidden_layers": 2, "head_dim": 64}
_MILLION = {"rope_type": "default", "rope_theta": 1e6}
_HYBRID = FAMILIES["small-gdn"][1] | {
    "head_dim": 64,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,  # The least that vLLM's CPU kernel takes.
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,  # So that it scales what a short prompt rotates.
}
FAMILIES |= {
    "llama": ("LlamaConfig", _SHALLOW | {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("Qwen2Config", _SHALLOW | {"rope_parameters": _MILLION}),
    "qwen3": ("Qwen3Config", _SHALLOW | {"rope_parameters": _MILLION}),
    "gemma3_text": (
        "Gemma3TextConfig",
        FAMILIES["window"][1]
        | {
            "sliding_window": 128,
            "tie_word_embeddings": True,  # SGLang never loads this model's own head.
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "qwen3_next": ("Qwen3NextConfig", _HYBRID | _EXPERTS),
}


def tiny_config(family, **changes):
    import transformers

    class_name, fields = FAMILIES[family]
    return getattr(transformers, class_name)(**copy.deepcopy(SHAPE | fields | changes))


def build_tiny_model(family, folder, seed=0, avoid_amx=False, **changes):
    """Save the model into `folder`, over whatever is there. `changes` go into its config.

    A plain `vllm serve` needs `avoid_amx`: where the CPU has AMX, vLLM packs the usual head sizes
    into tiles, which kvplug cannot split. A `ForkedVllm` does not use AMX.
    """
    import torch
    import transformers

    torch.manual_seed(seed)
    config = tiny_config(family, **changes)
    if avoid_amx and torch.cpu._is_amx_tile_supported():
        config.head_dim = 80
        # vLLM's CPU kernel for RoPE crashes unless it rotates a multiple of 16 dimensions.
        config.partial_rotary_factor = config.rope_parameters["partial_rotary_factor"] = 0.2
    return save_tiny_model(family, transformers.AutoModelForCausalLM.from_config(config), folder)


def save_tiny_model(family, model, folder):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    is_gdn = family in ("gdn", "gdn-mtp", "light-gdn", "qwen3_next")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-5)  # A state that decays slowly, so that a wrong one shows.
        elif is_gdn and name.endswith("q_norm.weight"):
            parameter.data.fill_(2)  # Sharp attention, or the states would drown out wrong rows.
        elif family.startswith("gdn") and name.endswith("self_attn.o_proj.weight"):
            parameter.data.mul_(3)
    model.to(torch.bfloat16).save_pretrained(folder)
    if family == "gdn-mtp":
        _add_mtp_layer(Path(folder) / "model.safetensors")
    wait_out_the_second()
    return Path(folder)


def _add_mtp_layer(file):
    """A copy of the model's last layer."""
    import torch
    from safetensors.torch import load_file, save_file

    weights, last = load_file(file), f"model.layers.{SHAPE['num_hidden_layers'] - 1}."
    draft = {n.replace(last, "layers.0."): w for n, w in weights.items() if n.startswith(last)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"{norm}.weight"] = weights["model.norm.weight"]
    draft["fc.weight"] = torch.eye(SHAPE["hidden_size"], dtype=torch.bfloat16).repeat(1, 2)
    weights |= {f"mtp.{name}": weight.clone() for name, weight in draft.items()}
    save_file(weights, file, {"format": "pt"})


def wait_out_the_second():
    """Weights must be older than their engine, whose start is known only to the second."""
    time.sleep(1.1)
