"""Joins the shards that an engine's ranks hold into one schema, and one scope per host."""

import logging
import math
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.identity import namespace_of
from vllm_kvplug.connector.portable import RankTiles, advertise
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.entries import Advert, Scope
from vllm_kvplug.prefix.keys import Key, derive_key
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.prefix.tiling import Keying
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import Group
from vllm_kvplug.shm.slots import slot_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What one rank reports at start-up."""

    rank: int
    host: str
    """Equal for ranks that share a pool: see `host_of`."""
    model_key: Key | None
    shards: tuple[Shard, ...]
    pool_bytes: int | None = None
    """The size of its pool, if known."""
    tiles: RankTiles | str = "its tiles are unknown"
    """Or the reason that it has none."""


@dataclass(frozen=True, slots=True)
class Deployment:
    schema: Schema
    namespace: Key
    is_private: bool
    """Whether the weights are unknown, so that the namespace is random."""
    scopes: dict[str, Scope]
    """By host."""
    first_ranks: frozenset[int]
    """The first rank on each host. It sends that pool's lookups, and counts its hits."""
    capacity_tokens: int
    """The deepest position that every pool has room for, with its resume point."""
    advert: tuple[Key, Advert] | None
    """With the key of its model's directory. None if it shares only with identical deployments."""

    @classmethod
    def of(
        cls,
        geometry: Geometry,
        workers: Collection[WorkerInfo],
        model_name: str,
        keying: Keying | None,
    ) -> Self:
        """With no `keying`, its keys differ even from those of an identical deployment that has
        one, since that may have computed its entries on top of converted ones."""
        schema = Schema.of(geometry, (shard for worker in workers for shard in worker.shards))
        hosts = {worker.host: [w for w in workers if w.host == worker.host] for worker in workers}
        scopes = {
            host: schema.scope(model_name, {shard for w in members for shard in w.shards})
            for host, members in hosts.items()
        }
        namespace = namespace_of(schema, (worker.model_key for worker in workers))
        first_ranks = frozenset(min(w.rank for w in members) for members in hosts.values())
        capacity = min(_capacity_tokens(schema, scopes[w.host], w.pool_bytes) for w in workers)
        is_private = any(worker.model_key is None for worker in workers)
        advert = None
        if keying is None:
            namespace = derive_key(namespace.hex(), "not portable")
        elif not is_private:
            advert = advertise(schema, namespace, model_name, [w.tiles for w in workers], keying)
        return cls(schema, namespace, is_private, scopes, first_ranks, capacity, advert)

    def log(self) -> None:
        logger.info("kvplug geometry: chunks of %d tokens", self.schema.geometry.chunk_tokens)
        for index, group in enumerate(self.schema.geometry.groups):
            text = f"group {index} is {group.kind}, in blocks of {group.tokens_per_block} tokens"
            if group.opaque:
                text += "; its page layout is opaque, so only whole blocks are cached"
            logger.info("kvplug geometry: %s", text)


def join_groups(workers: Collection[WorkerInfo], block_tokens: Sequence[int]) -> Iterator[Group]:
    """Each group across all ranks, checked against the scheduler's block size for it. Where
    pipeline stages differ in how finely they can split a block, the coarsest counts for all."""
    for index, tokens in enumerate(block_tokens):
        groups = {shard.group for w in workers for shard in w.shards if shard.group_index == index}
        if not groups:
            raise GeometryError(f"no worker holds a layer of group {index}")
        coarsest: dict[str, Any] = {
            "opaque": any(group.opaque for group in groups),
            "stores_blocks": any(group.stores_blocks for group in groups),
            "tokens_per_row": math.lcm(*(group.tokens_per_row for group in groups)),
        }
        joined = {replace(group, **coarsest) for group in groups}
        if [group.tokens_per_block for group in joined] != [tokens]:
            raise GeometryError(
                f"the scheduler gives group {index} blocks of {tokens:,} tokens, "
                f"but the workers hold {sorted(map(str, joined))}"
            )
        yield joined.pop()


def host_of(settings: Settings) -> str:
    """Equal in all processes, and containers, that reach the same pool through `socket`."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    try:
        folder = os.stat(settings.socket.parent)
    except OSError:
        return boot
    return f"{boot}/{folder.st_dev}/{folder.st_ino}/{settings.socket.name}"


def kv_heads_of_every_layer(configs: list[dict[str, Any]]) -> int | None:
    """The KV head count, if all layers have the same. It tells which TP ranks are replicas."""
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


def _capacity_tokens(schema: Schema, scope: Scope, pool_bytes: int | None) -> int:
    """Without this limit a long prompt's chunks would fill the pool, with no point to use them."""
    chunk_bytes = sum(slot_bytes(part.chunk_bytes) for part in scope.parts if part.local)
    if pool_bytes is None or not chunk_bytes or not scope.needs_point:
        return sys.maxsize
    point_bytes = 0
    for shard, part in zip(schema.shards, scope.parts, strict=True):
        if part.local and not part.chunk_bytes:
            window_tokens = getattr(shard.group, "window_tokens", 0)
            longest = range(window_tokens + shard.group.tokens_per_block)
            point_bytes += slot_bytes(shard.size_bytes(longest))
    # A point holds up to a chunk's worth of rows too.
    chunks = (pool_bytes - point_bytes) // chunk_bytes - 1
    return max(chunks, 0) * scope.chunk_tokens
