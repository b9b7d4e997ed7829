"""What one worker holds of each cache group: its shards, and their pages."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from vllm_kvplug.connector.deployment import kv_heads_of_every_layer
from vllm_kvplug.engines.vllm import compat, splitting
from vllm_kvplug.engines.vllm.bindings import bound_tensors, require_coverage
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.engines.vllm.layers import Layer, own_layers
from vllm_kvplug.engines.vllm.layouts import whole_pages
from vllm_kvplug.engines.vllm.tiles import attention_band, state_band
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.projection.kinds import (
    ChunkedLocalAttention,
    Group,
    RingBuffer,
    SlidingWindow,
    Unstored,
)
from vllm_kvplug.projection.layout import PageLayout
from vllm_kvplug.projection.regions import Projector
from vllm_kvplug.projection.tiles import StateShape, TpRank, merge_bands
from vllm_kvplug.transfer.block_records import BlockRecords
from vllm_kvplug.transfer.copier import Pages, TiledPages


def read_shards(
    vllm_config: Any, groups: list[EngineGroup], views: Mapping[str, torch.Tensor]
) -> list[tuple[Shard, Pages]]:
    modules = vllm_config.compilation_config.static_forward_context
    shards = []
    for index, group in enumerate(groups):
        if issubclass(group.kind, Unstored):
            shards.append(_empty_shard(vllm_config, index, groups, group.kind))
        elif layers := list(own_layers(group, views, modules)):
            shards.append(_read_shard(vllm_config, index, group, layers))
    return shards


def tile_shard(
    vllm_config: Any,
    engine_group: EngineGroup,
    views: Mapping[str, torch.Tensor],
    held: tuple[Shard, Pages],
    state: StateShape | None,
) -> TiledPages:
    """Raises `GeometryError`, with the reason, if the shard's rows cannot be named."""
    (shard, pages), group = held, held[0].group
    if not group.is_stored or group.opaque or group.stores_blocks:
        raise GeometryError(f"its {group.kind} is not stored token by token")
    if isinstance(group, ChunkedLocalAttention) or engine_group.only_at_step_ends:
        raise GeometryError(f"its {group.kind} is not converted")
    size = vllm_config.parallel_config.tensor_parallel_size
    rank, bands = vllm_config.parallel_config.rank % size, []
    modules = vllm_config.compilation_config.static_forward_context
    for layer in own_layers(engine_group, views, modules):
        replicas = _replicas(vllm_config, layer.spec)
        tp = TpRank(rank // replicas, size // replicas)
        if group.is_recurrent:
            bands.append(state_band(layer, vllm_config, tp, state))
        else:
            bands.append(attention_band(layer, vllm_config, tp))
    projector = Projector(group, pages.layout, shard.dcp_rank)
    return TiledPages(shard.group_index, projector, pages, merge_bands(bands))


def _empty_shard(
    vllm_config: Any, index: int, groups: list[EngineGroup], kind: type[Unstored]
) -> tuple[Shard, Pages]:
    """A hit leaves such a group as one in vLLM's own cache would."""
    blocks = [group.block_size * _dcp(vllm_config, group) for group in groups]
    # A ring's size is a multiple of its compression ratio. vLLM replays only from a boundary of
    # every group's blocks, and rounds other hits down.
    step_tokens = blocks[index] if kind is RingBuffer else math.lcm(*blocks)
    group = kind(blocks[index], step_tokens=step_tokens)
    pages = Pages(PageLayout("empty", planes=(), rows_per_page=1, pages=0), buffers=())
    return Shard(f"{kind.kind}; group {index}", index, group, row_bytes=0), pages


def _read_shard(
    vllm_config: Any, index: int, engine_group: EngineGroup, layers: list[Layer]
) -> tuple[Shard, Pages]:
    parallel, dcp = vllm_config.parallel_config, _dcp(vllm_config, engine_group)
    group = engine_group.kind(
        tokens_per_block=engine_group.block_size * dcp,
        dcp=dcp,
        interleave=parallel.cp_kv_cache_interleave_size if dcp > 1 else 1,
    )
    if isinstance(group, SlidingWindow | ChunkedLocalAttention):
        group = replace(group, window_tokens=engine_group.window_tokens)
    group, pages = _read_pages(group, layers, vllm_config.cache_config.cache_dtype)
    tp = parallel.tensor_parallel_size
    tp_rank = parallel.rank % tp
    replicas = math.gcd(*(_replicas(vllm_config, layer.spec) for layer in layers))
    cut_by_block = group.opaque or group.stores_blocks or engine_group.window_tokens
    formats = derive_key(
        [layer.format for layer in layers],
        engine_group.window_tokens,
        group.tokens_per_block if cut_by_block else None,
    )
    label = (
        f"{group.kind}; {len(layers)} layers, {layers[0].name[-80:]} to {layers[-1].name[-80:]}; "
        f"heads {tp_rank // replicas} of {tp // replicas}; "
        f"tokens {tp_rank % dcp} of {dcp} by {group.interleave}; "
        f"{pages.layout.name[:80]}; format {formats.hex()[:32]}"
    )
    return Shard(label, index, group, pages.layout.row_bytes, tp_rank % dcp), pages


def _read_pages(group: Group, layers: list[Layer], cache_dtype: str) -> tuple[Group, Pages]:
    """The layers' pages, and `group` with what is known of their layout."""
    bindings = {layer.name: (layer.blocks, bound_tensors(layer.module)) for layer in layers}
    if not group.is_recurrent and (rows := splitting.token_rows(layers, cache_dtype)):
        require_coverage(rows, bindings)
        return group, rows
    blocks = whole_pages([layer.whole_blocks for layer in layers])
    require_coverage(blocks, bindings)
    if group.is_recurrent:
        return group, blocks
    tokens_per_row = splitting.row_tokens(layers, group.interleave)
    if sections := splitting.sections(layers, cache_dtype, tokens_per_row):
        group = replace(group, tokens_per_row=tokens_per_row, stores_blocks=True)
        return group, BlockRecords.of(blocks, sections, group.rows_per_block)
    return replace(group, opaque=True), blocks


def _dcp(vllm_config: Any, group: EngineGroup) -> int:
    return vllm_config.parallel_config.decode_context_parallel_size if group.dcp_sharded else 1


def _replicas(vllm_config: Any, spec: Any) -> int:
    """How many consecutive TP ranks hold the same heads of a layer. In doubt, 1."""
    tp: int = vllm_config.parallel_config.tensor_parallel_size
    if getattr(spec, "tp_replicated", False):
        return tp
    shards = getattr(spec, "max_tp_shards", None)
    if shards is None and getattr(spec, "num_kv_heads", None) == 1:
        models = filter(None, (vllm_config.model_config, compat.drafter(vllm_config)))
        shards = kv_heads_of_every_layer([model.hf_text_config.to_dict() for model in models])
    return tp // shards if shards and tp % shards == 0 else 1
