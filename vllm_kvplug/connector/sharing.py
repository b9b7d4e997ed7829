"""Who may share what: engines a namespace, processes a pool, and ranks a shard."""

import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.prefix.keys import Key, derive_key
from vllm_kvplug.prefix.shards import Schema

logger = logging.getLogger(__name__)


def namespace_of(schema: Schema, model_keys: Iterable[Key | None]) -> Key:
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


def host_of(settings: Settings) -> str:
    """Equal in all processes, and containers, that reach the same pool through `socket`."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    try:
        folder = os.stat(settings.socket.parent)
    except OSError:
        return boot
    return f"{boot}/{folder.st_dev}/{folder.st_ino}/{settings.socket.name}"


def kv_heads_of_every_layer(configs: list[dict[str, Any]]) -> int | None:
    """None unless the configs give all layers one count, so that repeated heads are certain."""
    counts = list(_kv_head_counts(configs))
    same = counts and all(type(count) is int and count == counts[0] for count in counts)
    return int(counts[0]) if same else None


def _kv_head_counts(config: Any) -> Iterator[Any]:
    if isinstance(config, list):
        for item in config:
            yield from _kv_head_counts(item)
    elif isinstance(config, dict):
        for name, value in config.items():
            if value is not None and re.search(r"(key_value|kv)_heads|heads_in_group", str(name)):
                yield value
            else:
                yield from _kv_head_counts(value)
