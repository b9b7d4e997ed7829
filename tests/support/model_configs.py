"""The few facts of each publisher's config.json that decide its caches, by bundled name."""


def _kimi(layers, heads):
    kda_layers = [number for number in range(1, layers) if number % 4]
    return {
        "model_type": "kimi_linear",
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "linear_attn_config": {
            "kda_layers": kda_layers,
            "full_attn_layers": [n for n in range(1, layers + 1) if n not in kda_layers],
            "num_heads": heads,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    }


def _attention(model_type, layers, heads, kv_heads, head_dim, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        **more,
    }


def _qwen(model_type, layers, heads, kv_heads, value_heads, **more):
    return _attention(model_type, layers, heads, kv_heads, 256, **more) | {
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


def _nemotron(mamba_runs, last_run, mamba_heads):
    """Runs of Mamba and expert layers, with an attention layer between each two."""
    pattern = "*E".join("M" + "EM" * (run - 1) for run in mamba_runs) + "*E" + "ME" * last_run
    return _attention("nemotron_h", len(pattern), 32, 2, 128) | {
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "mamba_ssm_cache_dtype": "float32",
        "time_step_limit": [0.0, float("inf")],
    }


def _mamba2(heads, head_dim, state_dim):
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": head_dim,
        "mamba_d_state": state_dim,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
    }


def _nested(model_type, text_config):
    return {"model_type": model_type, "text_config": text_config}


def _sparse_mla(model_type, layers, heads, **more):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_topk": 2048, "index_head_dim": 128}
    return _attention(model_type, layers, heads, heads, None, **sizes | more)


def _deepseek_v4(heads, ratios):
    """The ratios go on to an MTP layer."""
    sizes = {"sliding_window": 128, "index_head_dim": 128, "compress_ratios": [*ratios, 0]}
    return _attention("deepseek_v4", len(ratios), heads, 1, 512, **sizes)


_FP32 = {"mamba_ssm_dtype": "float32"}
CONFIGS = {
    "kimi-k3": _nested("kimi_k3", _kimi(93, 96)),
    "kimi-linear-48b": _kimi(27, 32),
    "qwen3-next-80b": _qwen("qwen3_next", 48, 16, 2, 32),
    "qwen3.5-27b": _nested("qwen3_5", _qwen("qwen3_5_text", 64, 24, 4, 48, **_FP32)),
    "qwen3.5-35b-a3b": _nested("qwen3_5_moe", _qwen("qwen3_5_moe_text", 40, 16, 2, 32, **_FP32)),
    "nemotron-3-nano-30b": _nemotron([3, 3, 3, 3, 3, 4], 4, 64),
    "nemotron-3-super-120b": _nemotron([4, 4, 4, 5, 5, 5, 5, 4], 4, 128),
    "granite-4.0-h-tiny": _attention("granitemoehybrid", 40, 12, 4, 128, **_mamba2(48, 64, 128))
    | {"layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)]},
    "falcon-h1-7b": _attention("falcon_h1", 44, 12, 2, 128, **_mamba2(24, 128, 256)),
    "llama-3.1-8b": _attention("llama", 32, 32, 8, None, hidden_size=4096),
    "llama-3.1-70b": _attention("llama", 80, 64, 8, None, hidden_size=8192),
    "gpt-oss-120b": _attention("gpt_oss", 36, 64, 8, 64, sliding_window=128),
    "gemma-4-26b-a4b": _nested(
        "gemma4",
        _attention("gemma4_text", 30, 16, 8, 256, sliding_window=1024)
        | {"attention_k_eq_v": True, "global_head_dim": 512, "num_global_key_value_heads": 2},
    ),
    "deepseek-v3.2": _sparse_mla("deepseek_v32", 61, 128),
    "deepseek-v4-flash": _deepseek_v4(64, [0, 0, *[4, 128] * 20, 4]),
    "deepseek-v4-pro": _deepseek_v4(128, [128, 128, *[4, 128] * 29, 4]),
    "glm-5": _sparse_mla("glm_moe_dsa", 78, 64),
    "glm-5.2": _sparse_mla("glm_moe_dsa", 78, 64, index_topk_freq=4, index_skip_topk_offset=3),
    "glm-5.3-flash": _sparse_mla("glm5_next_text", 45, 64, qk_rope_head_dim=0, index_kpool=16)
    | {"linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4},
    "llama-4-scout": _nested(
        "llama4", _attention("llama4_text", 48, 40, 8, 128, attention_chunk_size=8192)
    ),
    "minimax-m2.5": _attention("minimax_m2", 62, 48, 8, 128),
    "minimax-m3": _nested(
        "minimax_m3_vl",
        _attention(None, 60, 64, 4, 128)
        | {
            "sparse_attention_config": {
                "sparse_attention_freq": [0] * 3 + [1] * 57,
                "sparse_index_dim": 128,
                "sparse_block_size": 128,
            }
        },
    ),
    "qwen3-vl-8b": _nested("qwen3_vl", _attention("qwen3_vl_text", 36, 32, 8, 128)),
}

# No publisher's config was at hand for these. They have the keys that vLLM's code reads.
UNBUNDLED = {
    "kimi-k3.1": _nested(
        "kimi_k3", _kimi(9, 96) | {"dsa_config": {"dsa_layers": [4, 8, 9], "index_head_dim": 128}}
    ),
    "deepseek-v4.1": _nested(
        "deepseek_v41",
        _deepseek_v4(64, [0, 2, 2, 2, 1, 1])
        | {"model_type": "deepseek_v41_text", "kv_source_layer_ids": [1, 3, 4]},
    ),
    "qwen4": _qwen("qwen4_exp_text", 8, 16, 2, 32, hidden_size=2048, hc_count=4, ngram_size=3)
    | {"indexer_head_dim": 128, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [2], "ple_conv_kernel_size": 4},
}
