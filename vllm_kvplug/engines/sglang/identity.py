"""What keys cover beside SGLang's page hashes: the weights, and the settings that change KV."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sglang
import torch
from blake3 import blake3
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_serving, get_spec

from vllm_kvplug.connector.identity import adapter_key, rope_follows_length, without_paths
from vllm_kvplug.connector.weights import (
    FORMATS_READ_FROM_THE_CHECKPOINT,
    local_folder,
    weights_key,
)
from vllm_kvplug.engines.sglang.config import is_sparse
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
_DRAFT_SETTINGS = (
    "enable_multi_layer_eagle",
    "speculative_algorithm",
    "speculative_draft_attention_backend",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
    "speculative_draft_window_size",
)
_SPARSE_KERNELS = (
    "dsa_decode_backend",
    "dsa_prefill_backend",
    "dsv4_attn_backend",
    "dsv4_prefill_backend",
    "enable_dsa_fused_indexer",
    "enable_flashindexer",
)
_SPARSE_VARIABLE = re.compile(r"SGLANG_.*(DSA|NSA|DSV4|INDEXER|COMPRESS|AITER)")
_BLOCK_SCALED_DTYPES = ("fp4_e4m3_block16", "fp4_mx_block16", "mxfp8", "nvfp4")


def model_folder() -> Path | None:
    model = get_model()
    return local_folder(model.model_path, "config.json", model.revision, model.download_dir)


def model_weights(has_draft: bool) -> list[Key] | None:
    """The model's fingerprint, then each adapter's and the draft's. None if one is unknown."""
    model, folder = get_model(), model_folder()
    if model.load_format not in FORMATS_READ_FROM_THE_CHECKPOINT or any(
        getattr(model, name) for name in _OTHER_SOURCES_OF_WEIGHTS
    ):
        return None
    # A page's hash covers an adapter's id, which at start-up comes only from its name and path.
    loras = get_lora().lora_paths or ()
    adapters = [adapter_key(local_folder(each.lora_path, "adapter_config.json")) for each in loras]
    weights = [weights_key(folder), *adapters]
    if has_draft:
        weights.append(_draft_key(folder))
    return None if None in weights else [key for key in weights if key]


def model_settings(model_config: Any) -> list[object]:
    """Those that change the values in the cache, whichever kernels write them."""
    model, config = get_model(), without_paths(model_config.hf_config.to_dict())
    scales = model.quantization_param_path
    return [
        config,
        model_config.dtype,
        model_config.quantization,
        model_config.context_len if rope_follows_length(config) else None,
        scales and blake3(Path(scales).read_bytes()).hexdigest(),
        [getattr(model, name) for name in _MODEL_SETTINGS],
        model.load_format == "mistral",
        get_serving().weight_version,
    ]


def model_key(model_config: Any, device: torch.device, weights: Sequence[Key]) -> Key:
    model, kernel, mamba = get_model(), get_exec().kernel, get_exec().mamba
    loras = get_lora().lora_paths or ()
    settings = [
        *model_settings(model_config),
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
    if is_sparse(model_config):
        settings.append(_sparse_kernels())
    if is_sparse(model_config) or model.kv_cache_dtype in _BLOCK_SCALED_DTYPES:
        # SGLang picks the kernel that quantizes these by the GPU's generation.
        settings.append(torch.cuda.get_device_capability(device) if device.type == "cuda" else None)
    named = [key.hex() for key in weights]
    return derive_key("sglang", named, json.dumps(settings, default=str))


def _draft_key(target: Path | None) -> Key | None:
    """MTP layers in the target's checkpoint are covered by its fingerprint."""
    spec, model = get_spec(), get_model()
    load_format = spec.speculative_draft_load_format or model.load_format
    if load_format not in FORMATS_READ_FROM_THE_CHECKPOINT:
        return None
    settings = [str(getattr(spec, name)) for name in _DRAFT_SETTINGS]
    path, revision = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
    folder = local_folder(path, "config.json", revision, model.download_dir) if path else target
    if folder == target:
        return derive_key("draft", settings)
    if folder is None or (weights := weights_key(folder)) is None:
        return None
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return None
    return derive_key("draft", settings, weights.hex(), without_paths(config))


def _sparse_kernels() -> list[object]:
    """Kernels write index keys of one shape differently: with or without a Hadamard rotation, or
    shuffled within a page. Flags choose them, and so do dozens of environment variables."""
    variables = sorted(item for item in os.environ.items() if _SPARSE_VARIABLE.match(item[0]))
    flags = [getattr(get_exec().kernel, name) for name in _SPARSE_KERNELS]
    return [variables, flags, get_model().indexer_kv_cache_dtype]
