"""`kvplug plan` beside the caches that vLLM 0.35's own model code builds for its command."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.support.model_configs import CONFIGS, UNBUNDLED
from vllm_kvplug.engines.vllm.backends import Order, listed_order, order_in_blocks
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.sizing import NEWER_BLOCK_TOKENS
from vllm_kvplug.models.verdicts import Result

pytestmark = pytest.mark.rig

KINDS = {
    "ChunkedLocalAttentionManager": "chunked local attention",
    "CircularBufferManager": "ring buffer",
    "FullAttentionManager": "full attention",
    "MambaManager": "recurrent state",
    "SlidingWindowManager": "sliding window",
}


def case(config, architecture, *, flags=None, nested=False, **more):
    """With few layers, and no vision tower unless `nested`. vLLM's code also needs `more`."""
    text = config.get("text_config", config)
    text = {key: value for key, value in text.items() if value is not None}
    text |= {"num_hidden_layers": min(text["num_hidden_layers"], 9)} | more
    text["max_position_embeddings"] = 16_384
    whole = config | {"text_config": text} if nested else text
    return whole | {"architectures": [architecture], "dtype": "bfloat16"}, flags or {}


FP8 = {"kv_cache_dtype": "fp8"}
PLAIN = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
PLAIN |= {"hidden_size": 1024, "sliding_window": 512}
V4 = {
    "expert_dtype": "fp4",
    "rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 8192},
}
SMALL_MOE = {
    **dict.fromkeys(("hidden_size", "moe_intermediate_size", "q_lora_rank", "vocab_size"), 1024),
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
}
V41 = {
    "o_lora_rank": 1024,
    "o_groups": 8,
    "qk_rope_head_dim": 64,
    "swiglu_limit": 10.0,
    "index_source_layer_ids": [1, 3, 4],
    "index_n_heads": 64,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 0,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
    "topk_method": "noaux_tc",
}
CASES = {
    "deepseek-v3.2": case(CONFIGS["deepseek-v3.2"], "DeepseekV32ForCausalLM", flags=FP8),
    "glm-5.2": case(CONFIGS["glm-5.2"], "GlmMoeDsaForCausalLM"),
    "deepseek-v4": case(CONFIGS["deepseek-v4-flash"], "DeepseekV4ForCausalLM", **V4),
    "deepseek-v4.1": case(
        UNBUNDLED["deepseek-v4.1"],
        "DeepseekV41ForCausalLM",
        nested=True,
        **SMALL_MOE | V4 | V41,
    ),
    "kimi-k3.1": case(
        UNBUNDLED["kimi-k3.1"],
        "KimiK31ForConditionalGeneration",
        flags=FP8,
        nested=True,
        qk_nope_head_dim=128,
        v_head_dim=128,
        q_lora_rank=1536,
        mla_use_nope=True,
    ),
    "glm5next": case(
        CONFIGS["glm-5.3-flash"],
        "Glm5NextForCausalLM",
        mhc=True,
        mla_use_nope=True,
        indexer_rope_interleave=True,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    ),
    "qwen4": case(
        UNBUNDLED["qwen4"],
        "Qwen4ExpForCausalLM",
        flags={"mamba_ssm_cache_dtype": "float32"},
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_budget=2048,
        eos_token_id=1,
        ngram_vocab_size_base=1000,
        output_gate_type="silu",
        partial_rotary_factor=0.25,
    ),
    "llama-4": case(CONFIGS["llama-4-scout"], "Llama4ForCausalLM"),
    "minimax-m2": case(
        CONFIGS["minimax-m2.5"], "MiniMaxM2ForCausalLM", scoring_func="sigmoid", rotary_dim=64
    ),
    "minimax-m3": case(
        CONFIGS["minimax-m3"],
        "MiniMaxM3SparseForConditionalGeneration",
        flags=FP8,
        nested=True,
        sparse_attention_config=CONFIGS["minimax-m3"]["text_config"]["sparse_attention_config"]
        | {"sparse_attention_freq": [0] * 3 + [1] * 6},
    ),
    "gemma-4, shared KV": case(
        CONFIGS["gemma-4-26b-a4b"],
        "Gemma4ForCausalLM",
        num_hidden_layers=12,
        num_kv_shared_layers=3,
    ),
    "qwen3-vl": case(CONFIGS["qwen3-vl-8b"], "Qwen3VLForConditionalGeneration", nested=True),
    "nemotron, 16-bit state": case(
        CONFIGS["nemotron-3-nano-30b"] | {"hybrid_override_pattern": "MM*"},
        "NemotronHForCausalLM",
        flags={"mamba_ssm_cache_dtype": "float16"},
        num_hidden_layers=3,
    ),
    "general rule, inline scales": case(
        PLAIN | {"model_type": "olmo3", "layer_types": ["sliding_attention", "full_attention"] * 2},
        "Olmo3ForCausalLM",
        flags={"kv_cache_dtype": "int8_per_token_head"},
    ),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory, pytestconfig):
    """By case: the plan, and vLLM's layers."""
    if find_spec("vllm.v1.core.kv_cache_planning") is None:
        pytest.skip("this vLLM has only some of the families")
    plans = {}
    for name, (config, flags) in CASES.items():
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(config))
        plans[name] = DeploymentPlan.of(str(folder), EngineFlags(**flags))
    commands = (" ".join(plan.vllm_command({})) for plan in plans.values())
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.meta_models", *commands], cwd=pytestconfig.rootpath
    )
    layers = json.loads(printed.splitlines()[-1])
    return dict(zip(plans, zip(plans.values(), layers, strict=True), strict=True))


def our_caches(plan):
    """The bytes of a row over all layers, by kind, block, window and tokens per row."""
    sizes = Counter()
    for cache in plan.caches:
        group = cache.group
        key = group.kind, group.tokens_per_block, getattr(group, "window_tokens", 0)
        sizes[*key, group.tokens_per_row] += cache.layers * cache.layer_bytes
    return sizes


def their_caches(layers):
    sizes = Counter()
    for layer in layers:
        kind, policy = KINDS[layer["manager"]], layer["policy"]
        window = policy.get("attention_chunk_size") or policy.get("sliding_window", 1) - 1
        if policy.get("bounded_replay"):
            kind, window = "replayed window", 0
        row_bytes = layer["heads"] * layer["head_bytes"]
        sizes[kind, layer["block"], window, layer["tokens_per_row"]] += row_bytes
    return sizes


@pytest.mark.parametrize("name", CASES)
def test_plan_has_the_caches_that_the_models_code_builds(built, name):
    plan, layers = built[name]
    flags = replace(plan.flags, block_size=plan.model.block_size or NEWER_BLOCK_TOKENS)
    on_newer_vllm = DeploymentPlan.of(plan.model.repositories[0], flags)
    assert our_caches(on_newer_vllm) == their_caches(layers)


@pytest.mark.parametrize("name", CASES)
def test_plan_splits_the_blocks_that_the_connector_would(built, name):
    """By the connector's own table of the backends that the model's code chose."""
    plan, layers = built[name]
    chunked = [layer for layer in layers if layer["manager"] == "FullAttentionManager"]
    by_row = {listed_order(layer["backend"], layer["dtype"]) for layer in chunked}
    in_blocks = {
        order_in_blocks(layer["backend"], layer["dtype"], layer["head_bytes"], tiles_pages=False)
        for layer in chunked
    }
    opaque = Order.OPAQUE in in_blocks
    assert plan.engines["vLLM"].result is (Result.WHOLE_BLOCKS if opaque else Result.FINE_CHUNKS)
    assert plan.caches[0].group.stores_blocks == (Order.OPAQUE in by_row and not opaque)
