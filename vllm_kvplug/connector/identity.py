"""The namespace of an engine's keys. Two engines share entries only if theirs are equal.

It covers contents, never paths. Each adapter adds the settings by which its engine changes KV.
"""

import json
import logging
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm_kvplug.connector.weights import weights_key
from vllm_kvplug.prefix.keys import Key, derive_key
from vllm_kvplug.prefix.shards import Schema

logger = logging.getLogger(__name__)

PRIVATE_AFTER_RESET = (
    "kvplug: the weights may have changed, so this engine now uses a private namespace and shares "
    "no cache until it restarts. Nothing was removed from the pool: `kvplug clear` does that"
)

_ADAPTER_SAMPLE_BYTES = 16 << 20


def namespace_of(schema: Schema, model_keys: Iterable[Key | None]) -> Key:
    """From each worker's model key. If one is unknown, the namespace is private to this engine."""
    models = sorted({key.hex() if key else "" for key in model_keys})
    if "" in models:
        logger.warning(
            "kvplug cannot tell which weights were loaded (dummy, streamed, open to updates, or "
            "changed on disk since start-up), so no other engine or later run will reuse this "
            "one's cache"
        )
        return random_key()
    labels = [shard.label for shard in schema.shards]
    return derive_key(models, labels, schema.geometry.chunk_tokens)


def random_key() -> Key:
    """For what cannot be named by its contents: nobody else will ever derive it."""
    return Key(secrets.token_bytes(32))


def adapter_key(folder: Path | None) -> Key | None:
    """Covers a LoRA adapter's weights and config. None if they are unknown."""
    if folder is None or not (weights := weights_key(folder, _ADAPTER_SAMPLE_BYTES)):
        return None
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
    except (OSError, ValueError):
        return None
    return derive_key(weights.hex(), without_paths(config))


def without_paths(config: Any) -> Any:
    """`config` in a fixed order, without the fields that say where or when it was saved."""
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
