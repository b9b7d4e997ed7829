"""Joins the ranks' caches into one validated geometry and one namespace."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from sglang.srt.runtime_context import get_model, get_parallel, get_serving

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.sharing import host_of, namespace_of, random_key
from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.engines.sglang.chat import learn_marks
from vllm_kvplug.engines.sglang.identity import Namespace, model_key
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.transfer.copier import Pages

logger = logging.getLogger(__name__)
Value = TypeVar("Value")

RECOMMENDED_PAGE_TOKENS = 64
MIN_FAST_PAGE_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Deployment:
    """As one rank sees it."""

    schema: Schema
    scope: Scope
    namespace: Namespace
    leads_host: bool
    """Whether this rank speaks for all that share its pool."""
    marks: ChatMarks | None
    """The first rank's, so that all ranks plan alike."""


def deploy(
    model_config: Any, settings: Settings, held: Sequence[tuple[Shard, Pages]], ranks: Any
) -> Deployment:
    """A collective of the process group `ranks`, which share one radix tree."""
    parallel, shards, host = get_parallel(), [shard for shard, _ in held], host_of(settings)
    geometry = choose_geometry(
        [shard.group for shard in shards],
        model_config.hf_config.to_dict(),
        settings,
        tp=parallel.attn_tp_size,
        dcp=parallel.attn_dcp_size,
        pp=1,
        kv_cache_dtype=get_model().kv_cache_dtype,
        vllm_blocks=False,
    )
    hosts, all_shards = zip(*_gather((host, shards), ranks), strict=True)
    schema = Schema.of(geometry, (shard for its in all_shards for shard in its))
    local = {
        shard for at, its in zip(hosts, all_shards, strict=True) if at == host for shard in its
    }
    leads_host = hosts.index(host) == parallel.attn_tp_rank

    # While no linker was attached, weights may have been replaced unseen.
    vouches = leads_host and compat.REATTACHMENT.get() is None
    key = model_key(model_config, held[0][1].buffers[0].device) if vouches else None
    keys = [its for leads, its in _gather((leads_host, key), ranks) if leads]
    public, secret = _gather((namespace_of(schema, keys), random_key()), ranks)[0]
    marks = None
    if parallel.attn_tp_rank == 0:
        _log(geometry)
        marks = learn_marks(model_config)
    marks = _gather(marks, ranks)[0]
    scope = schema.scope(str(get_serving().served_model_name), local)
    return Deployment(schema, scope, Namespace(public, secret), leads_host, marks)


def _gather(value: Value, ranks: Any) -> list[Value]:
    values = [value] * get_parallel().attn_tp_size
    if len(values) > 1:
        dist.all_gather_object(values, value, group=ranks)
    return values


def _log(geometry: Geometry) -> None:
    full = geometry.groups[0]
    logger.info(
        "kvplug geometry: %s, in pages of %d tokens and chunks of %d",
        " + ".join(group.kind for group in geometry.groups),
        full.tokens_per_block,
        geometry.chunk_tokens,
    )
    if full.tokens_per_block // full.dcp < MIN_FAST_PAGE_TOKENS:
        logger.warning(
            "kvplug copies small pages slowly; --page-size %d is recommended",
            RECOMMENDED_PAGE_TOKENS,
        )
