"""A blueprint in vLLM's own terms: a checkpoint, an engine config and cache specs."""

import contextlib
import json
import math
import os
from dataclasses import replace
from unittest import mock

os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["VLLM_NO_USAGE_STATS"] = os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
import vllm.config.vllm
from safetensors.numpy import save_file
from vllm import EngineArgs, ModelRegistry, envs
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from tests.support.chat_models import add_chat_template
from tests.support.rig.blueprint import DRAFT_TOKENS, VOCABULARY
from vllm_kvplug.config.settings import vllm_transfer_config

_SPECS_NAME_THEIR_MANAGER = hasattr(specs, "KVCacheLayerConfig")


class _NeverRun(torch.nn.Module):
    """All that vLLM asks of a model class while it builds a config."""

    supports_pp = supports_lora = True
    make_empty_intermediate_tensors = embedding_modules = packed_modules_mapping = None

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions, intermediate_tensors=None): ...
    def compute_logits(self, hidden_states): ...


for _name in ("MiMoForCausalLM", "EagleMiMoMTPModel", "MiMoMTPModel", "DFlashMiMoMTPModel"):
    ModelRegistry.register_model(_name, _NeverRun)
# The CPU platform would turn off async scheduling and choose block sizes for its own kernels.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
vllm.config.vllm.HAS_TRITON = True  # So that it schedules for the model runner that GPUs get.


def save_snapshot(root, weights, config_name, config):
    """Laid out as the Hub's cache is, so that it counts as older than this process."""
    folder = root / "snapshots" / f"{weights:040x}"
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"weight": np.array([weights])}, folder / "model.safetensors")
    (folder / config_name).write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def conv_layout(layout):
    """vLLM reads the variable once in a process, and here engines share one."""
    name, forget = "VLLM_SSM_CONV_STATE_LAYOUT", mamba_utils.get_conv_state_layout.cache_clear
    with mock.patch.dict(os.environ, {name: layout}), mock.patch.object(envs, name, layout):
        forget()
        try:
            yield
        finally:
            forget()


def with_block_for_a_state(blueprint):
    """As vLLM does, take the first multiple of the block whose attention page holds a state."""
    if not blueprint.recurrence:
        return blueprint
    conv, ssm = map(math.prod, _recurrence_shapes(blueprint))
    state_bytes = 2 * conv + getattr(torch, blueprint.state_dtype).itemsize * ssm
    attention = next(layer for layer in blueprint.layers if layer.kind != "state")
    spec = specs.MLAAttentionSpec if attention.kind == "mla" else specs.AttentionSpec
    page_bytes = spec(**_attention_fields(blueprint, attention)).page_size_bytes
    return replace(blueprint, block=blueprint.block * math.ceil(state_bytes / page_bytes))


def engine_config(blueprint, root, executor_class, settings):
    model = str(save_snapshot(root, blueprint.weights, "config.json", _hf_config(blueprint)))
    tokenizer = blueprint.chat_template and _save_tokenizer(root, blueprint.chat_template)
    transfer = blueprint.role and _transfer_config(blueprint, settings)
    args = {
        "model": model,
        "tokenizer": tokenizer,
        "skip_tokenizer_init": not tokenizer,
        "enforce_eager": True,
        "max_model_len": 1024,
        "max_num_batched_tokens": 2048,
        "max_num_seqs": 16,
        "enable_prefix_caching": True,
        "async_scheduling": False,
        "block_size": blueprint.block,
        "num_gpu_blocks_override": blueprint.blocks * (3 if blueprint.extensible else 1),
        "kv_cache_dtype": blueprint.kv_dtype,
        "tensor_parallel_size": blueprint.tp,
        "pipeline_parallel_size": blueprint.pp,
        "distributed_executor_backend": executor_class,
        "speculative_config": _speculative_config(blueprint.speculation, model),
        "kv_transfer_config": transfer,
    }
    config = EngineArgs(**args | blueprint.args).create_engine_config()
    # vLLM derives these from a model's class, and the simulated model has none.
    config.parallel_config.decode_context_parallel_size = blueprint.dcp
    config.parallel_config.cp_kv_cache_interleave_size = blueprint.interleave
    cache = config.cache_config
    cache.kv_cache_layout = blueprint.layout
    if blueprint.extensible:  # vLLM turns it off on a CPU.
        cache.enable_extensible_kv_cache = True
    if blueprint.has_states:
        caching = cache.enable_prefix_caching
        cache.mamba_block_size = blueprint.block if caching else config.model_config.max_model_len
        if not _SPECS_NAME_THEIR_MANAGER:
            cache.mamba_cache_mode = "align" if caching else "none"
    return config


def layer_spec(blueprint, config, layer):
    """What a worker tells the engine about one layer."""
    if layer.kind == "state":
        return _state_spec(blueprint, config, layer)
    fields = _attention_fields(blueprint, layer)
    window = {"sliding_window": layer.window} if layer.kind == "window" else {}
    if not _SPECS_NAME_THEIR_MANAGER:
        plain = specs.SlidingWindowSpec if window else specs.FullAttentionSpec
        return (specs.MLAAttentionSpec if layer.kind == "mla" else plain)(**fields, **window)
    spec = (specs.MLAAttentionSpec if layer.kind == "mla" else specs.AttentionSpec)(**fields)
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    return replace(manager.layer_config(spec, **window), is_draft=layer.draft)


def rswa_spec(blueprint, layer):
    """A kind of cache that the connector does not know."""
    fields = _attention_fields(blueprint, layer)
    if not _SPECS_NAME_THEIR_MANAGER:
        return specs.RSWASpec(**fields, rswa_window=layer.window)
    return managers.RSWAManager.layer_config(
        specs.AttentionSpec(**fields), rswa_window=layer.window
    )


def _transfer_config(blueprint, settings):
    ours = vllm_transfer_config(settings) | {"kv_role": blueprint.role}
    if not blueprint.children:
        return KVTransferConfig(**ours)
    children = {"connectors": [child or ours for child in blueprint.children]}
    return KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
    )


def _save_tokenizer(root, template):
    """In a folder of its own: beside the model's config, it would be loaded as Qwen2's class."""
    folder = add_chat_template(root / "tokenizer", template)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return str(folder)


def _attention_fields(blueprint, layer):
    return {
        "block_size": blueprint.block,
        "num_kv_heads": max(layer.heads // blueprint.tp, 1),
        "head_size": layer.dim,
        "dtype": torch.bfloat16 if blueprint.kv_dtype == "auto" else torch.uint8,
        "max_tp_shards": 1 if layer.kind == "mla" else None,
    }


def _state_spec(blueprint, config, layer):
    # vLLM pads a state to an attention page, unless the model packs its layers into blocks.
    padded_to = [x for x in blueprint.layers if x.kind != "state" and not x.module]
    others = [layer_spec(blueprint, config, x) for x in padded_to]
    pages = [getattr(other, "spec", other).page_size_bytes for other in others]
    shapes = _recurrence_shapes(blueprint) if layer.recurrence else layer.state_shapes
    more_dtypes = [getattr(torch, blueprint.state_dtype)] * (len(shapes) - 1)
    fields = {
        "block_size": config.cache_config.mamba_block_size,
        "shapes": shapes,
        "dtypes": (torch.bfloat16, *more_dtypes),
        "page_size_padded": max(pages, default=None),
    }
    policy = {
        "num_speculative_blocks": config.num_speculative_tokens,
        "num_prefill_checkpoint_blocks": int(blueprint.checkpoint_alignment is not None),
        "prefill_checkpoint_alignment": blueprint.checkpoint_alignment,
    }
    cache = config.cache_config
    if not _SPECS_NAME_THEIR_MANAGER:
        return specs.MambaSpec(**fields, **policy, mamba_cache_mode=cache.mamba_cache_mode)
    return managers.MambaManager.layer_config(
        specs.MambaSpec(**fields), **policy, enable_prefix_caching=cache.enable_prefix_caching
    )


def _recurrence_shapes(blueprint):
    state, shapes = blueprint.recurrence, mamba_utils.MambaStateShapeCalculator
    tp, heads, groups, dim = blueprint.tp, state.heads, state.groups, state.head_dim
    conv = state.kernel, DRAFT_TOKENS if blueprint.speculation else 0
    if state.family == "gdn":
        return shapes.gated_delta_net_state_shape(tp, groups, heads, state.state_dim, dim, *conv)
    if state.family == "kda":
        return shapes.kda_state_shape(tp, heads, dim, groups, state.state_dim, *conv)
    return shapes.mamba2_state_shape(tp, heads * dim, groups, heads, dim, state.state_dim, *conv)


def _hf_config(blueprint):
    draft_layers = DRAFT_TOKENS if blueprint.speculation == "multi-mtp" else blueprint.draft_layers
    plain = {
        "architectures": ["MiMoForCausalLM"],  # A family that has MTP layers.
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": len(blueprint.layers),
        "num_attention_heads": 8,
        "num_key_value_heads": max(layer.heads for layer in blueprint.layers),
        "num_nextn_predict_layers": draft_layers,
        "max_position_embeddings": 1 << 18,
    }
    return plain | _hybrid_config(blueprint) if blueprint.recurrence else plain


def _hybrid_config(blueprint):
    """In the terms of Qwen3-Next, Kimi-Linear or Nemotron-H."""
    state, is_state = blueprint.recurrence, [layer.kind == "state" for layer in blueprint.layers]
    attention = blueprint.layers[is_state.index(False)]
    if state.family == "gdn":
        return {
            "model_type": "qwen3_next",
            "layer_types": ["linear_attention" if x else "full_attention" for x in is_state],
            "num_key_value_heads": attention.heads,
            "head_dim": attention.dim,
            "linear_num_value_heads": state.heads,
            "linear_num_key_heads": state.groups,
            "linear_value_head_dim": state.head_dim,
            "linear_key_head_dim": state.state_dim,
            "linear_conv_kernel_dim": state.kernel,
        }
    if state.family == "kda":
        return {
            "model_type": "kimi_linear",
            "num_key_value_heads": 8,
            "kv_lora_rank": attention.dim * 3 // 4,
            "qk_rope_head_dim": attention.dim // 4,
            "linear_attn_config": {
                "kda_layers": [number for number, x in enumerate(is_state, 1) if x],
                "full_attn_layers": [number for number, x in enumerate(is_state, 1) if not x],
                "num_heads": state.heads,
                "head_dim": state.head_dim,
                "short_conv_kernel_size": state.kernel,
            },
        }
    return {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join("M" if x else "*" for x in is_state),
        "num_key_value_heads": attention.heads,
        "head_dim": attention.dim,
        "mamba_num_heads": state.heads,
        "n_groups": state.groups,
        "mamba_head_dim": state.head_dim,
        "ssm_state_size": state.state_dim,
        "conv_kernel": state.kernel,
    }


def _speculative_config(speculation, model):
    methods = {
        "ngram": {"method": "ngram", "prompt_lookup_max": 3},
        "eagle": {"method": "eagle", "model": model},
        "dflash": {"method": "dflash", "model": model},
        "mtp": {"method": "mtp"},
        "multi-mtp": {"method": "mtp"},
    }
    return speculation and methods[speculation] | {"num_speculative_tokens": DRAFT_TOKENS}
