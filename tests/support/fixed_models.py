"""Tiny models whose files are the same on every machine. The golden keys cover every field."""

import zlib

_SHAPE = {
    "vocab_size": 2048,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_GDN = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_NEXT = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_FAMILIES = {
    "dense": ("LlamaConfig", {}),
    "window": (
        "Gemma3TextConfig",
        {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    # Here vLLM cannot load Qwen3.5, which needs torchvision.
    "qwen3-next": ("Qwen3NextConfig", _GDN | _NEXT),
    "qwen3.5": ("Qwen3_5TextConfig", _GDN | {"full_attention_interval": 2}),
}


def build_fixed_model(family, root):
    """Laid out as the Hub's cache is, so that an engine can start on it at once."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    class_name, fields = _FAMILIES[family]
    config = getattr(transformers, class_name)(**_SHAPE | fields)
    model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    for name, parameter in model.named_parameters():
        steps = torch.arange(parameter.numel()).view(parameter.shape) + zlib.crc32(name.encode())
        parameter.data.copy_((steps % 61 - 30) / 256)  # Exact in bfloat16.
    folder = root / "snapshots" / ("0" * 40)
    model.save_pretrained(folder)
    return folder
