"""Published models' cache geometry, and the pools that SGLang's own configurator builds for it."""

from types import SimpleNamespace
from unittest.mock import DEFAULT, patch

import torch
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.mem_cache.deepseek_v4_memory_pool import resolve_compress_state_ring_size
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.model_executor.model_runner_components.layer_setup import ModelLayerInfo
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig
from sglang.srt.runtime_context import get_schedule, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.support.sglang_pools import REQUESTS, scatter_free_pages

_DEEPSEEK = {
    "vocab_size": 129280,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 256,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
}
_MLA = {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
MODELS = {
    "deepseek-v3": {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    | _DEEPSEEK
    | _MLA,
    "deepseek-v3.2": {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "index_topk": 2048,
        **_DEEPSEEK | _MLA,
    },
    "deepseek-v4": {  # Flash
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "index_topk": 512,
        "sliding_window": 128,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        **_DEEPSEEK,
    },
    "llama-3.1-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
}
_CHAIN = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
MTP = ["--speculative-algorithm", "EAGLE", *_CHAIN.split()]
"""The flags for a draft layer in the model's own checkpoint."""


def eagle3_flags(draft_folder):
    algorithm = "--speculative-algorithm", "EAGLE3"
    return [*algorithm, "--speculative-draft-model-path", draft_folder, *_CHAIN.split()]


def configured_pools(args, config, tokens=4096, kv_cache_dtype="auto"):
    """The request table and the allocator. The dtype is no flag, since a CPU server takes few."""
    pools = _configure(args, config, tokens, kv_cache_dtype)
    scatter_free_pages(pools.token_to_kv_pool_allocator)
    return pools.req_to_token_pool, pools.token_to_kv_pool_allocator


def draft_params(args, table, allocator, tokens=4096, kv_cache_dtype="auto", **_):
    """What the cache is told of a draft model of one layer, as SGLang's workers tell it."""
    algorithm = SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)
    if algorithm.is_none() or algorithm.is_ngram():
        return {}
    path = get_spec().speculative_draft_model_path
    config = ModelConfig.from_server_args(args, model_path=path, is_draft_model=True)
    pool = _configure(args, config, tokens, kv_cache_dtype, table, allocator).token_to_kv_pool
    is_mtp = config.num_nextn_predict_layers and not algorithm.is_eagle3()
    pools = "mtp_draft_device_pools" if is_mtp else "sidecar_draft_device_pools"
    return {"is_eagle": algorithm.is_eagle(), pools: (pool,)}


def _configure(args, config, tokens, dtype_name, table=None, target=None):
    is_draft, page = target is not None, get_schedule().page_size
    layers = 1 if is_draft else config.num_hidden_layers
    dtype_name, dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=dtype_name,
        quant_config=None,
        model_dtype=torch.bfloat16,
        is_draft_worker=is_draft,
        is_dflash=False,
        speculative_draft_attention_backend=None,
    )
    unused = "pp_group forward_stream sampling_params_pool memory_pool_config sliding_window_size"
    configurator = KVCacheConfigurator(
        **dict.fromkeys(unused.split()),
        device="cpu",
        gpu_id=0,
        attn_dp_size=1,
        pp_size=1,
        model=SimpleNamespace(layers=[]),
        model_config=config,
        server_args=args,
        kv_cache_dtype=dtype,
        kv_cache_dtype_str=dtype_name,
        model_dtype=torch.bfloat16,
        page_size=page,
        spec_algorithm=SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm),
        is_draft_worker=is_draft,
        post_capture_kv_active=False,
        spec_aux_config=SimpleNamespace(),
        is_hybrid_swa=config.is_hybrid_swa,
        is_hybrid_swa_compress=False,
        use_mla_backend=config.attention_arch == AttentionArch.MLA,
        layer_info=ModelLayerInfo(
            start_layer=0,
            end_layer=layers,
            num_effective_layers=layers,
            swa_attention_layer_ids=[0],
            full_attention_layer_ids=[],
        ),
        req_to_token_pool=table,
        token_to_kv_pool_allocator=target,
    )
    sizes = configurator._derive_pool_sizes(
        config=MemoryPoolConfig(
            max_total_num_tokens=tokens,
            max_running_requests=REQUESTS,
            full_max_total_num_tokens=tokens,
            swa_max_total_num_tokens=tokens,
            c4_max_total_num_tokens=tokens // 4,
            c128_max_total_num_tokens=tokens // 128,
            c4_state_pool_size=tokens // page * resolve_compress_state_ring_size(4),
        )
    )
    # SGLang builds V4's and block-scaled pools only on a GPU, though they are plain tensors.
    with patch.multiple(
        "sglang.srt.mem_cache.kv_cache_configurator",
        reject_out_of_tree_path=DEFAULT,
        is_float4_e2m1fn_x2=lambda dtype: dtype == torch.float4_e2m1fn_x2,
    ):
        return configurator._init_pools(
            sizes=sizes, req_to_token_pool=table, token_to_kv_pool_allocator=target
        )
