"""SGLang's real pools and allocators, small, for the configuration that is published."""

import itertools
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

REQUESTS = 4
_seeds = itertools.count()


def build_pools(
    family, config, tokens=4096, dtype=torch.bfloat16, pool_class=None, latent=None, **options
):
    """The request table and the allocator. `options` go to the attention or the state pool, and
    `latent` to the attention pool of a hybrid."""
    parallel, page = get_parallel(), get_schedule().page_size
    dcp = parallel.attn_dcp_size
    common = {"page_size": page, "dtype": dtype, "device": "cpu", "enable_memory_saver": False}
    heads = {
        "head_num": config.get_num_kv_heads(parallel.tp_size, dcp),
        "head_dim": config.head_dim,
    }
    table = {"size": REQUESTS, "row_width": tokens * dcp, "device": "cpu"}
    requests = memory_pool.ReqToTokenPool(**table, enable_memory_saver=False)
    layers = config.num_hidden_layers
    match family:
        case "dense":
            pool_class = pool_class or memory_pool.MHATokenToKVPool
            kv = pool_class(tokens, layer_num=layers, **common | heads | options)
        case "mla":
            latent = {name: getattr(config, name) for name in ("kv_lora_rank", "qk_rope_head_dim")}
            kv = memory_pool.MLATokenToKVPool(tokens, layer_num=layers, **common | latent | options)
        case "window":
            ids = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1, 3]}
            kv = SWAKVPool(tokens, tokens, **common | heads | ids)
        case "small-gdn":
            requests = memory_pool.HybridReqToTokenPool(
                **table | options,
                enable_memory_saver=False,
                mamba_size=32,
                mamba_spec_state_size=REQUESTS,
                cache_params=config.hf_text_config.mamba2_cache_params,
                mamba_layer_ids=[0],
                enable_mamba_extra_buffer=get_exec().mamba.enable_mamba_extra_buffer,
                enable_overlap_schedule=False,
            )
            kv = memory_pool.HybridLinearKVPool(
                tokens,
                full_attention_layer_ids=[1],
                mamba_pool=requests.mamba_pool,
                **common | heads | (latent or {}),
            )
            requests.state.bind_routes(kv.layer_router)

    model = SimpleNamespace(
        is_hybrid_swa=family == "window", kv_cache_dtype=dtype, device="cpu", kv_shard_size=1
    )
    sizes = ("max_total_num_tokens", "full_max_total_num_tokens", "swa_max_total_num_tokens")
    allocator = KVCacheConfigurator._build_token_to_kv_pool_allocator(
        model,
        sizes=SimpleNamespace(**dict.fromkeys(sizes, tokens)),
        token_to_kv_pool=kv,
        is_compressed_kv_model=False,
        req_to_token_pool=requests,
        token_to_kv_pool_allocator=None,
    )
    allocator.state = requests.state
    scatter_free_pages(allocator)
    return requests, allocator


def scatter_free_pages(allocator):
    """As after long use. No two starts hand out the same pages."""
    generator = torch.Generator().manual_seed(next(_seeds))
    parts = [
        getattr(allocator, name, None) for name in ("full_attn_allocator", "swa_attn_allocator")
    ]
    for part in parts if all(parts) else [allocator]:
        part.free_pages = part.free_pages[torch.randperm(len(part.free_pages), generator=generator)]
