"""The collectives by which SGLang's ranks arrive at one deployment."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from sglang.srt.arg_groups.overrides import supports_mamba_cache_extra_buffer
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.deployment import (
    Deployment,
    WorkerInfo,
    host_of,
    kv_heads_of_every_layer,
)
from vllm_kvplug.connector.identity import random_key
from vllm_kvplug.connector.points import load_chat_marks
from vllm_kvplug.connector.portable import RankTiles, reason_for
from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.engines.sglang.chat import learn_marks
from vllm_kvplug.engines.sglang.identity import model_key, model_weights
from vllm_kvplug.engines.sglang.paging import grid_tokens
from vllm_kvplug.engines.sglang.provenance import provenance_of
from vllm_kvplug.engines.sglang.tiles import tiled_pages
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.models.derive import derive
from vllm_kvplug.models.portability import state_shape
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.prefix.tiling import Keying
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.transfer.copier import Pages, TiledPages

logger = logging.getLogger(__name__)
Value = TypeVar("Value")

MIN_FAST_PAGE_TOKENS = 16


class Deployed(NamedTuple):
    """All ranks get the first one's keys and chat marks, so that they make the same points."""

    deployment: Deployment
    secret: Key
    marks: ChatMarks | None
    tiled: list[TiledPages]
    """This rank's shards, if they can be filled from a sibling's entries."""


def deploy(
    model_config: Any,
    settings: Settings,
    held: Sequence[tuple[Shard, Pages]],
    device: torch.device,
    params: Any,
) -> Deployed:
    """A collective of the ranks that share one radix tree."""
    group, shards = params.attn_tp_cache_group, tuple(shard for shard, _ in held)
    groups, host = list(dict.fromkeys(shard.group for shard in shards)), host_of(settings)
    geometry = choose_geometry(groups, model_config.hf_config.to_dict(), settings, flags=None)
    # One rank per host hashes the weights. After a reattachment none does, since the weights may
    # have been replaced while no linker was there to see it.
    rank, first_on_host = get_parallel().attn_tp_rank, all_gather(host, group).index(host)
    hashes = rank == first_on_host and compat.REATTACHMENT.get() is None
    own_weights = model_weights(has_draft=params.is_eagle) if hashes else None
    own_key = model_key(model_config, device, own_weights) if own_weights else None
    weights, key = all_gather((own_weights, own_key), group)[first_on_host]
    tiles, tiled = _tile(model_config, held, device, params, weights)
    workers = all_gather(WorkerInfo(rank, host, key, shards, tiles=tiles), group)
    keying = Keying(geometry.position_step_tokens, 0, grid_tokens(geometry))
    name = str(get_serving().served_model_name)
    deployment = Deployment.of(geometry, workers, name, keying if settings.portable else None)
    marks = None
    if rank == 0:
        deployment.log()
        marks = load_chat_marks(lambda: learn_marks(model_config))
        _advise_page_size(geometry, model_config.hf_config)
    public, secret, marks = all_gather((deployment.namespace, random_key(), marks), group)[0]
    return Deployed(replace(deployment, namespace=public), secret, marks, tiled)


def _tile(
    model_config: Any,
    held: Sequence[tuple[Shard, Pages]],
    device: torch.device,
    params: Any,
    weights: list[Key] | None,
) -> tuple[RankTiles | str, list[TiledPages]]:
    if not weights:
        return "its weights are unknown", []
    served = derive(model_config.hf_config.to_dict())
    kv_heads = kv_heads_of_every_layer([model_config.hf_text_config.to_dict()])
    try:
        kv_pool, state = params.token_to_kv_pool_allocator.get_kvcache(), state_shape(served)
        provenance = provenance_of(model_config, served, device, kv_pool)
        tiled = [tiled_pages(params, shard, pages, kv_heads, state) for shard, pages in held]
        return RankTiles.of(weights[0], provenance, held, tiled), tiled
    except Exception as error:
        return reason_for(error), []


def _advise_page_size(geometry: Geometry, hf_config: Any) -> None:
    """A hybrid with no `extra_buffer` strategy starts only with pages of one token."""
    full = geometry.groups[0]
    if full.tokens_per_block // full.dcp >= MIN_FAST_PAGE_TOKENS:
        return
    if not geometry.has_states or supports_mamba_cache_extra_buffer(get_exec().mamba, hf_config):
        logger.warning("kvplug copies small pages slowly; --page-size 64 is recommended")


def all_gather(value: Value, group: Any) -> list[Value]:
    values = [value] * get_parallel().attn_tp_size
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group=group)
    return values
