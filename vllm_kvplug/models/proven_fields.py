"""The fields of a config.json that two implementations of an architecture are known to read alike.

Each has its own extensions, and silently ignores the other's: only vLLM windows a Llama or gives
its MLP a bias, and only SGLang changes its RoPE's pairing. So a field counts as unproven unless it
is listed here, is null, or has the one value that the published models give it.
"""

import re

from vllm_kvplug.models.families.fields import Json

_NOT_READ_BY_A_LAYER = re.compile(
    r"_.*|unsloth.*|.*_(token_id|version|dropout)|architectures|auto_map|aux_loss_alpha|"
    r"cache_implementation|ep_size|initializer_range|is_llama_config|model_type|name_or_path|"
    r"output_router_logits|pretraining_tp|router_aux_loss_coef|seq_aux|tie_word_embeddings|"
    r"transformers\.js_config|use_cache|vocab_size"
)
_CHECKED_ELSEWHERE = "dtype quantization_config rope_parameters rope_scaling torch_dtype"
_DECODER = (
    "head_dim hidden_size intermediate_size max_position_embeddings num_attention_heads "
    "num_hidden_layers num_key_value_heads rms_norm_eps rope_theta"
)
_EXPERTS = "moe_intermediate_size norm_topk_prob num_experts_per_tok"
_QWEN = "layer_types max_window_layers sliding_window"  # Unused without `use_sliding_window`.
_QWEN_EXPERTS = (
    f"{_EXPERTS} decoder_sparse_step mlp_only_layers num_experts shared_expert_intermediate_size"
)
_GDN = (
    "full_attention_interval layer_types linear_conv_kernel_dim linear_key_head_dim "
    "linear_num_key_heads linear_num_value_heads linear_value_head_dim"
)
_QWEN3_5 = f"{_GDN} mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings"
_FIELDS = {
    "DeepseekV3ForCausalLM": (
        f"{_EXPERTS} first_k_dense_replace kv_lora_rank moe_layer_freq n_group n_routed_experts "
        "n_shared_experts num_nextn_predict_layers q_lora_rank qk_head_dim qk_nope_head_dim "
        "qk_rope_head_dim routed_scaling_factor scoring_func topk_group topk_method v_head_dim"
    ),
    "Gemma3ForCausalLM": (
        "layer_types query_pre_attn_scalar rope_local_base_freq sliding_window "
        "sliding_window_pattern"
    ),
    "LlamaForCausalLM": "",
    "Qwen2ForCausalLM": _QWEN,
    "Qwen2MoeForCausalLM": f"{_QWEN} {_QWEN_EXPERTS}",
    "Qwen3ForCausalLM": _QWEN,
    "Qwen3NextForCausalLM": f"{_GDN} {_QWEN_EXPERTS} partial_rotary_factor",
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": (
        f"{_QWEN3_5} moe_intermediate_size num_experts num_experts_per_tok "
        "shared_expert_intermediate_size"
    ),
}
_PUBLISHED_VALUES: dict[str, object] = {
    "attention_bias": False,
    "attn_output_gate": True,
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_bias": False,
    "mlp_only_layers": [],
    "partial_rotary_factor": 1,
    "rope_interleave": True,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "use_sliding_window": False,
}


def unproven_field(architecture: str, config: Json) -> str | None:
    """The first such field of `config`. None too for an architecture that has no list."""
    if architecture not in _FIELDS:
        return None
    known = f"{_CHECKED_ELSEWHERE} {_DECODER} {_FIELDS[architecture]}".split()
    published = _PUBLISHED_VALUES | {"qkv_bias": architecture.startswith("Qwen2")}
    if architecture.startswith("Qwen3_5"):  # SGLang ignores the factor in `rope_parameters`.
        published["partial_rotary_factor"] = 0.25
    layer_types = config.get("layer_types")
    if "max_window_layers" in known and "sliding_attention" in str(layer_types):
        return "layer_types"
    for name, value in config.items():
        is_inert = value is None or _NOT_READ_BY_A_LAYER.fullmatch(str(name))
        if not (is_inert or name in known or value == published.get(name)):
            return str(name)
    return None
