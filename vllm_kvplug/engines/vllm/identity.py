"""What keys cover beside tokens: the model, its settings, and a request's other inputs."""

import json
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
from blake3 import blake3
from vllm.platforms import current_platform

from vllm_kvplug.connector.identity import (
    adapter_key,
    random_key,
    rope_follows_length,
    without_paths,
)
from vllm_kvplug.connector.weights import (
    FORMATS_READ_FROM_THE_CHECKPOINT,
    local_folder,
    weights_key,
)
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.interfaces import VllmRequest
from vllm_kvplug.engines.vllm.staleness import Names
from vllm_kvplug.prefix.keys import Chain, Extra, Key, derive_key
from vllm_kvplug.prefix.owner import tenant_of

_MEDIA_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs", "video_pruning_rate")
_LORA_SETTINGS = (
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "lora_dtype",
    "target_modules",
)


def model_key(vllm_config: Any) -> Key | None:
    """Covers the weights and every setting that changes KV. None if the weights are unknown."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    models = [each for each in (model, compat.drafter(vllm_config)) if each]
    weights = [_weights(each, vllm_config.load_config) for each in models]
    changes_as_it_runs = (
        getattr(cache, "calculate_kv_scales", False)
        or vllm_config.weight_transfer_config is not None
    )
    if None in weights or changes_as_it_runs:
        return None
    return derive_key(
        "vllm",
        vllm.__version__,  # A release may rearrange a state and keep its shape.
        [key.hex() for key in weights if key],
        [_model_settings(each) for each in models],
        vllm_config.load_config.load_format == "mistral",
        cache.cache_dtype,
        vllm_config.parallel_config.tensor_parallel_size,
        compat.lookahead_tokens(vllm_config),
        _platform(),
    )


class ChainFactory:
    """Makes each request's chain under one namespace."""

    def __init__(self, vllm_config: Any, namespace: Key, chunk_tokens: int) -> None:
        self.namespace = namespace
        self._chunk_tokens = chunk_tokens
        self._lookahead_tokens = compat.lookahead_tokens(vllm_config)
        self._private = random_key().hex()
        lora = vllm_config.lora_config
        self._lora_settings = [str(getattr(lora, name, None)) for name in _LORA_SETTINGS]
        self._lora_config = lora
        self._adapters: dict[int, tuple[object, Key]] = {}

    def of(self, request: VllmRequest) -> Chain:
        lora = request.lora_request
        adapter = [self._adapter(lora).hex(), self._lora_settings] if lora else None
        root = derive_key(self.namespace.hex(), adapter, request.cache_salt or None)
        extras = [*self._media(request), *self._embeddings(request)]
        tokens = request.all_token_ids
        chain = Chain(root, tokens, self._chunk_tokens, extras, self._lookahead_tokens)
        chain.tenant = tenant_of(request.cache_salt)
        return chain

    def names(self, request: VllmRequest) -> tuple[Names, Names]:
        """The request's names in vLLM's prefix cache and in its encoder cache, with their contents.

        Call it with `of`, so that both see the same adapter files.
        """
        lora = request.lora_request
        adapter = self._adapters[lora.lora_int_id][1] if lora else None
        in_blocks: dict[Hashable, Hashable] = {
            lora and (lora.lora_name, lora.lora_path): (self.namespace, adapter)
        }
        for item in request.mm_features:
            if not _is_digest(item.identifier):
                in_blocks[item.identifier] = item.mm_position.length
        adapts_encoder = (
            lora and request.mm_features and self._lora_config.enable_tower_connector_lora
        )
        return in_blocks, {lora.lora_name: adapter} if adapts_encoder else {}

    def _adapter(self, lora: Any) -> Key:
        number, folder = lora.lora_int_id, local_folder(lora.lora_path, "adapter_config.json")
        files = lora.lora_path, _change_times(folder)
        if number not in self._adapters:
            self._adapters[number] = files, adapter_key(folder) or random_key()
        elif self._adapters[number][0] != files:
            # Workers keep adapters by number, so they may or may not have read the new files.
            self._adapters[number] = files, random_key()
        return self._adapters[number][1]

    def _media(self, request: VllmRequest) -> Iterator[Extra]:
        for item in request.mm_features:
            place = item.mm_position
            private = None if _is_digest(item.identifier) else self._private
            digest = derive_key(item.identifier, place.length, private)
            yield Extra(range(place.offset, place.offset + place.length), digest)

    def _embeddings(self, request: VllmRequest) -> Iterator[Extra]:
        if request.prompt_embeds is None:
            return
        for start in range(0, len(request.prompt_embeds), self._chunk_tokens):
            rows = request.prompt_embeds[start : start + self._chunk_tokens].detach().cpu()
            content = blake3(rows.contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()
            is_token = (request.prompt_is_token_ids or [])[start : start + len(rows)]
            digest = derive_key(content, str(rows.dtype), is_token)
            yield Extra(range(start, start + len(rows)), digest)


def _is_digest(identifier: str) -> bool:
    """Any other media identifier is a counter or a user's name, unique only in one engine."""
    return re.search(r"(^|:)[0-9a-f]{64,}$", identifier) is not None


def _weights(model: Any, load_config: Any) -> Key | None:
    if load_config.load_format not in FORMATS_READ_FROM_THE_CHECKPOINT or model.model_weights:
        return None
    folder = local_folder(model.model, "config.json", model.revision, load_config.download_dir)
    return weights_key(folder)


def _change_times(folder: Path | None) -> object:
    try:
        return folder and sorted((path.name, path.stat().st_ctime_ns) for path in folder.iterdir())
    except OSError:
        return None


def _model_settings(model: Any) -> str:
    config = without_paths(model.hf_config.to_dict())
    settings = [
        config,
        model.model_impl,
        model.dtype,
        model.quantization,
        getattr(model, "quantization_config", None),
        model.disable_sliding_window,
        model.max_model_len if rope_follows_length(config) else None,
        [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
    ]
    return json.dumps(settings, default=str)


def _platform() -> list[object]:
    """Vendors differ in their fp8, and CPU kernels arrange states to suit the processor."""
    if not current_platform.is_cpu():
        return [current_platform.device_name, str(current_platform.fp8_dtype())]
    amx, bf16 = torch.cpu._is_amx_tile_supported(), torch.cpu._is_avx512_bf16_supported()
    return [torch.backends.cpu.get_cpu_capability(), amx, bf16]
