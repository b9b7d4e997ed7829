"""Joins the workers' introductions into one validated geometry and one namespace."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.sharing import host_of
from vllm_kvplug.engines.vllm.messages import Deployment, Introduction
from vllm_kvplug.errors import ConfigError, GeometryError
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.kinds import Group
from vllm_kvplug.shm.slots import slot_bytes

logger = logging.getLogger(__name__)


def deploy(
    vllm_config: Any,
    settings: Settings,
    block_tokens: Sequence[int],
    workers: Mapping[tuple[int, int], Introduction],
) -> Deployment:
    """`block_tokens` is each group's span in the scheduler; `workers` is by PP and TP rank."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    if len(workers) != tp * pp or any(w.rank % tp != rank for (_, rank), w in workers.items()):
        raise ConfigError(
            f"the workers that reported, {sorted(workers)}, are not PP {pp} x TP {tp}"
        )

    shards = [shard for worker in workers.values() for shard in worker.shards]
    geometry = choose_geometry(
        [_merge(index, tokens, shards) for index, tokens in enumerate(block_tokens)],
        model.hf_config.to_dict(),
        settings,
        tp=tp,
        dcp=parallel.decode_context_parallel_size,
        pp=pp,
        kv_cache_dtype=vllm_config.cache_config.cache_dtype,
        speculative_tokens=vllm_config.num_speculative_tokens,
    )
    schema = Schema.of(geometry, shards)
    hosts: dict[str, list[Introduction]] = {}
    for worker in workers.values():
        hosts.setdefault(worker.host, []).append(worker)
    scopes = {
        host: schema.scope(model.served_model_name, {s for w in members for s in w.shards})
        for host, members in hosts.items()
    }
    leaders = frozenset(min(w.rank for w in members) for members in hosts.values())
    relayed = list(hosts) != [host_of(settings)]
    capacity = min(_capacity_tokens(schema, scopes[w.host], w.pool_bytes) for w in workers.values())
    _log(schema)
    return Deployment(schema, scopes, leaders, relayed, capacity)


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


def _merge(index: int, tokens_per_block: int, shards: Sequence[Shard]) -> Group:
    """Pipeline stages may run different backends; one opaque stage binds them all."""
    groups = {shard.group for shard in shards if shard.group_index == index}
    if not groups:
        raise GeometryError(f"no worker holds a layer of group {index}")
    merged = {replace(group, opaque=any(g.opaque for g in groups)) for group in groups}
    if [group.tokens_per_block for group in merged] != [tokens_per_block]:
        raise GeometryError(
            f"the scheduler gives group {index} blocks of {tokens_per_block:,} tokens, "
            f"but the workers hold {sorted(map(str, merged))}"
        )
    return merged.pop()


def _log(schema: Schema) -> None:
    geometry = schema.geometry
    logger.info("kvplug geometry: chunks of %d tokens", geometry.chunk_tokens)
    for index, group in enumerate(geometry.groups):
        logger.info(
            "kvplug geometry: group %d is %s, in blocks of %d tokens%s",
            index,
            group.kind,
            group.tokens_per_block,
            "; its page layout is opaque, so only whole blocks are cached" if group.opaque else "",
        )
