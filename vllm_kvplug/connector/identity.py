"""Names a checkpoint, an adapter or a config by its contents, never by its path."""

import json
import os
import re
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import try_to_load_from_cache

from vllm_kvplug.connector.weights import fingerprint
from vllm_kvplug.prefix.keys import Key, derive_key

FORMATS_READ_FROM_THE_CHECKPOINT = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)
_ADAPTER_SAMPLE_BYTES = 16 << 20


def local_folder(
    name: str, known_file: str, revision: str | None = None, cache: str | None = None
) -> Path | None:
    if os.path.exists(name):
        return Path(name)
    try:
        found = try_to_load_from_cache(name, known_file, cache_dir=cache, revision=revision)
    except ValueError:
        return None
    return Path(found).parent if isinstance(found, str) else None


def weights_key(folder: Path, *sample_bytes: int) -> Key | None:
    # A hub snapshot is immutable, though this very engine may have just downloaded it.
    immutable = folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)
    loaded_after = float("inf") if immutable else psutil.Process().create_time()
    return fingerprint(folder, loaded_after, *sample_bytes)


def adapter_key(folder: Path | None) -> Key | None:
    if folder is None or not (weights := weights_key(folder, _ADAPTER_SAMPLE_BYTES)):
        return None
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
    except (OSError, ValueError):
        return None
    return derive_key(weights.hex(), without_paths(config))


def without_paths(config: Any) -> Any:
    """In a fixed order, and less what says where or when a checkpoint was saved."""
    if isinstance(config, set | frozenset):
        return sorted(map(str, config))
    if not isinstance(config, dict):
        return config
    return {
        str(name): without_paths(config[name])
        for name in sorted(config, key=str)
        if not re.search(r"name_or_path$|^(transformers|peft)_version$|^_commit_hash$", str(name))
    }


def rope_follows_length(config: Any) -> bool:
    """Whether the engine's maximum length changes RoPE, and so the keys in the cache."""
    return bool(re.search(r"""type': '(longrope|su|dynamic)'""", str(config)))
