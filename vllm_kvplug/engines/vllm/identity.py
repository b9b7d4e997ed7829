"""What keys cover beside tokens: the model, its settings, and a request's other inputs."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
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
from vllm_kvplug.models.portability import VLLM
from vllm_kvplug.prefix.keys import Chain, Extra, Key, derive_key, token_root
from vllm_kvplug.prefix.owner import tenant_of
from vllm_kvplug.prefix.siblings import Sibling

_MEDIA_SETTINGS = ("media_io_kwargs", "mm_processor_kwargs", "video_pruning_rate")
_LORA_SETTINGS = (
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "lora_dtype",
    "target_modules",
)


def model_weights(vllm_config: Any) -> list[Key] | None:
    """The model's fingerprint, and then any drafter's. None if the weights are unknown."""
    weights = [_weights(each, vllm_config.load_config) for each in _models(vllm_config)]
    changes_as_it_runs = (
        getattr(vllm_config.cache_config, "calculate_kv_scales", False)
        or vllm_config.weight_transfer_config is not None
    )
    return None if None in weights or changes_as_it_runs else [key for key in weights if key]


def model_key(vllm_config: Any, weights: Sequence[Key]) -> Key:
    """Covers the weights and every setting that changes KV."""
    cache, models = vllm_config.cache_config, _models(vllm_config)
    return derive_key(
        "vllm",
        vllm.__version__,  # A release may rearrange a state and keep its shape.
        [key.hex() for key in weights],
        [model_settings(each) for each in models],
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
        return self._chain(request, self.namespace, self._chunk_tokens, self._lookahead_tokens)

    def of_sibling(self, request: VllmRequest, sibling: Sibling) -> Chain | None:
        """None for an input that the sibling's engine or version may turn into other KV."""
        theirs, keying = sibling.tiling.provenance, sibling.tiling.keying
        is_plain = (
            not (request.lora_request or request.mm_features) and request.prompt_embeds is None
        )
        if not is_plain and (theirs.engine, theirs.version) != (VLLM, vllm.__version__):
            return None
        if keying.page_tokens:
            return sibling.chain(request.all_token_ids, request.cache_salt)
        chunk_tokens = sibling.schema.geometry.chunk_tokens
        return self._chain(request, sibling.advert.namespace, chunk_tokens, keying.lookahead_tokens)

    def _chain(
        self, request: VllmRequest, namespace: Key, chunk_tokens: int, lookahead_tokens: int
    ) -> Chain:
        lora = request.lora_request
        adapter = [self._adapter(lora).hex(), self._lora_settings] if lora else None
        root = token_root(namespace, adapter, request.cache_salt)
        extras = [*self._media(request), *self._embeddings(request, chunk_tokens)]
        chain = Chain(root, request.all_token_ids, chunk_tokens, extras, lookahead_tokens)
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

    def _embeddings(self, request: VllmRequest, chunk_tokens: int) -> Iterator[Extra]:
        if request.prompt_embeds is None:
            return
        for start in range(0, len(request.prompt_embeds), chunk_tokens):
            rows = request.prompt_embeds[start : start + chunk_tokens].detach().cpu()
            content = blake3(rows.contiguous().view(torch.uint8).numpy().tobytes()).hexdigest()
            is_token = (request.prompt_is_token_ids or [])[start : start + len(rows)]
            digest = derive_key(content, str(rows.dtype), is_token)
            yield Extra(range(start, start + len(rows)), digest)


def _is_digest(identifier: str) -> bool:
    """Any other media identifier is a counter or a user's name, unique only in one engine."""
    return re.search(r"(^|:)[0-9a-f]{64,}$", identifier) is not None


def model_folder(model: Any, load_config: Any) -> Path | None:
    return local_folder(model.model, "config.json", model.revision, load_config.download_dir)


def _models(vllm_config: Any) -> list[Any]:
    return [each for each in (vllm_config.model_config, compat.drafter(vllm_config)) if each]


def _weights(model: Any, load_config: Any) -> Key | None:
    if load_config.load_format not in FORMATS_READ_FROM_THE_CHECKPOINT or model.model_weights:
        return None
    return weights_key(model_folder(model, load_config))


def _change_times(folder: Path | None) -> object:
    try:
        return folder and sorted((path.name, path.stat().st_ctime_ns) for path in folder.iterdir())
    except OSError:
        return None


def model_settings(model: Any) -> str:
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
