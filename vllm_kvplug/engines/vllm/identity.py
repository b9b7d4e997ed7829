"""What keys cover beside tokens: the model, its settings, and a request's other inputs."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from vllm_kvplug.engines.checkpoints import (
    FORMATS_READ_FROM_THE_CHECKPOINT,
    adapter_key,
    local_folder,
    rope_follows_length,
    weights_key,
    without_paths,
)
from vllm_kvplug.engines.sharing import random_key
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.prefix.keys import Chain, Extra, Key, derive_key

logger = logging.getLogger(__name__)

_MEDIA_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs", "video_pruning_rate")


def model_key(vllm_config: Any) -> Key | None:
    """Covers the weights and every setting that changes KV. None if the weights are unknown."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    models = [each for each in (model, compat.drafter(vllm_config)) if each]
    weights = [_weights(each, vllm_config.load_config) for each in models]
    if None in weights or getattr(cache, "calculate_kv_scales", False):
        return None
    device = vllm_config.device_config.device_type
    return derive_key(
        "vllm",
        [key.hex() for key in weights if key],
        [_model_settings(each) for each in models],
        vllm_config.load_config.load_format == "mistral",
        cache.cache_dtype,
        vllm_config.parallel_config.tensor_parallel_size,
        compat.lookahead_tokens(vllm_config),
        # CPU kernels arrange states to suit the processor.
        _cpu_features() if device == "cpu" else device,
    )


class Chains:
    """Makes each request's chain under one namespace."""

    def __init__(self, namespace: Key, chunk_tokens: int, lookahead_tokens: int) -> None:
        self.namespace = namespace
        self._chunk_tokens = chunk_tokens
        self._lookahead_tokens = lookahead_tokens
        self._private = random_key().hex()
        self._adapters: dict[tuple[int, str], tuple[object, Key]] = {}

    def of(self, request: Any) -> Chain:
        adapter = self._adapter(request.lora_request).hex() if request.lora_request else None
        root = derive_key(self.namespace.hex(), adapter, request.cache_salt or None)
        extras = [*self._media(request), *self._embeddings(request)]
        tokens = request.all_token_ids
        return Chain(root, tokens, self._chunk_tokens, extras, self._lookahead_tokens)

    def _adapter(self, lora: Any) -> Key:
        identity = (lora.lora_int_id, lora.lora_path)
        folder = local_folder(lora.lora_path, "adapter_config.json")
        stamps = _stamps(folder)
        if identity not in self._adapters or self._adapters[identity][0] != stamps:
            self._adapters[identity] = stamps, adapter_key(folder) or random_key()
        return self._adapters[identity][1]

    def _media(self, request: Any) -> Iterator[Extra]:
        for item in request.mm_features:
            # Any other identifier is a counter or a user's name, unique only in this engine.
            is_digest = re.search(r"(^|:)[0-9a-f]{64,}$", item.identifier)
            place = item.mm_position
            digest = derive_key(item.identifier, place.length, None if is_digest else self._private)
            yield Extra(range(place.offset, place.offset + place.length), digest)

    def _embeddings(self, request: Any) -> Iterator[Extra]:
        if request.prompt_embeds is None:
            return
        for start in range(0, len(request.prompt_embeds), self._chunk_tokens):
            rows = request.prompt_embeds[start : start + self._chunk_tokens].detach().cpu()
            content = blake3(rows.contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()
            is_token = (request.prompt_is_token_ids or [])[start : start + len(rows)]
            digest = derive_key(content, str(rows.dtype), is_token)
            yield Extra(range(start, start + len(rows)), digest)


def _weights(model: Any, load_config: Any) -> Key | None:
    if load_config.load_format not in FORMATS_READ_FROM_THE_CHECKPOINT or model.model_weights:
        return None
    folder = local_folder(model.model, "config.json", model.revision, load_config.download_dir)
    return weights_key(folder) if folder else None


def _stamps(folder: Path | None) -> object:
    try:
        return folder and sorted((path.name, path.stat().st_ctime_ns) for path in folder.iterdir())
    except OSError:
        return None


def _model_settings(model: Any) -> str:
    config = without_paths(model.hf_config.to_dict())
    settings = [
        config,
        model.dtype,
        model.quantization,
        getattr(model, "quantization_config", None),
        model.disable_sliding_window,
        model.max_model_len if rope_follows_length(config) else None,
        [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
    ]
    return json.dumps(settings, default=str)


def _cpu_features() -> list[object]:
    amx, bf16 = torch.cpu._is_amx_tile_supported(), torch.cpu._is_avx512_bf16_supported()
    return [torch.backends.cpu.get_cpu_capability(), amx, bf16]
