"""What keys cover beside SGLang's page hashes: the weights, and the settings that change KV."""

import json
from pathlib import Path
from typing import Any

import sglang
import torch
from blake3 import blake3
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_serving

from vllm_kvplug.connector.identity import adapter_key, rope_follows_length, without_paths
from vllm_kvplug.connector.weights import (
    FORMATS_READ_FROM_THE_CHECKPOINT,
    local_folder,
    weights_key,
)
from vllm_kvplug.prefix.keys import Key, derive_key

_MODEL_SETTINGS = (
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "kv_cache_dtype",
    "model_impl",
    "modelopt_quant",
    "training_free_loop",
)
_OTHER_SOURCES_OF_WEIGHTS = (
    "checkpoint_engine_wait_weights_before_ready",
    "modelopt_checkpoint_restore_path",
)


def model_key(model_config: Any, device: torch.device) -> Key | None:
    """None if the weights, or those of an adapter loaded at start-up, are unknown."""
    model, kernel, mamba = get_model(), get_exec().kernel, get_exec().mamba
    if model.load_format not in FORMATS_READ_FROM_THE_CHECKPOINT or any(
        getattr(model, name) for name in _OTHER_SOURCES_OF_WEIGHTS
    ):
        return None
    folder = local_folder(model.model_path, "config.json", model.revision, model.download_dir)
    # A page's hash covers an adapter's id, which at start-up comes only from its name and path.
    loras = get_lora().lora_paths or ()
    adapters = [adapter_key(local_folder(each.lora_path, "adapter_config.json")) for each in loras]
    weights = [weights_key(folder), *adapters]
    if None in weights:
        return None
    config = without_paths(model_config.hf_config.to_dict())
    scales = model.quantization_param_path
    settings = [
        config,
        model_config.dtype,
        model_config.quantization,
        model_config.context_len if rope_follows_length(config) else None,
        scales and blake3(Path(scales).read_bytes()).hexdigest(),
        [getattr(model, name) for name in _MODEL_SETTINGS],
        model.load_format == "mistral",
        get_serving().weight_version,
        # The bytes inside a page are in an order that depends on these kernels.
        [sglang.__version__, device.type, torch.version.hip is not None],
        [kernel.attention_backend, kernel.prefill_attention_backend],
        [kernel.decode_attention_backend, mamba.mamba_backend, mamba.linear_attn_backend],
        [mamba.linear_attn_prefill_backend, mamba.linear_attn_decode_backend],
    ]
    if len(loras) > 1:  # Which id stands for which weights.
        settings.append([each.lora_id for each in loras])
    if get_exec().deterministic.enable_deterministic_inference:
        settings.append("deterministic")
    named = [key.hex() for key in weights if key]
    return derive_key("sglang", named, json.dumps(settings, default=str))
