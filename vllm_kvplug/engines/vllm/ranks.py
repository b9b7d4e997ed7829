"""What one worker holds of each cache group: its shards, and their pages."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from vllm_kvplug.connector.deployment import kv_heads_of_every_layer
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.bindings import bound_tensors, require_coverage, spread_pages
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.engines.vllm.layouts import (
    Order,
    listed_order,
    rows_are_tokens,
    split_pages,
    whole_pages,
)
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.projection.kinds import Group, SlidingWindow
from vllm_kvplug.transfer.copier import Pages

_FORMAT_FIELDS = (
    "cache_dtype_str",
    "dtype",
    "dtypes",
    "head_size",
    "head_size_v",
    "num_kv_heads",
    "shapes",
    "state_content_size_bytes",
    "tokens_per_state",
)


@dataclass(frozen=True, slots=True)
class _Layer:
    name: str
    spec: Any
    view: torch.Tensor
    module: Any

    @property
    def blocks(self) -> torch.Tensor:
        """The view as `[blocks, pages, heads, rows, content]`."""
        pages_per_block = self.spec.num_states // self.view.shape[2]
        return self.view.unfold(0, pages_per_block, pages_per_block).movedim(-1, 1)

    @property
    def spread(self) -> torch.Tensor | None:
        """`blocks` as the kernels see them, if their pages are not where the view says."""
        return spread_pages(self.blocks, bound_tensors(self.module))

    @property
    def backend(self) -> str:
        get_backend = getattr(self.module, "get_attn_backend", None)
        return str(get_backend().__name__) if get_backend else "unknown"

    @property
    def format(self) -> list[str]:
        """Everything that decides what the layer's bytes mean. It goes into the shard's label."""
        fields = [str(getattr(self.spec, field, None)) for field in _FORMAT_FIELDS]
        if (spread := self.spread) is not None:
            fields.append(f"{spread.shape[1]} kernel pages")
        return [self.name, self.backend, *fields]


def read_shards(
    vllm_config: Any, groups: list[EngineGroup], views: Mapping[str, torch.Tensor]
) -> list[tuple[Shard, Pages]]:
    modules = vllm_config.compilation_config.static_forward_context
    shards = []
    for index, group in enumerate(groups):
        if layers := list(_own_layers(group, views, modules)):
            shards.append(_read_shard(vllm_config, index, group, layers))
    return shards


def probe(module: Any, view: torch.Tensor, order: Order) -> bool:
    """Check `order` against an attention layer's own cache writer, on scratch pages."""
    _, heads, rows, content = view.shape
    marks = torch.randn(2, rows, heads, content // 2, generator=torch.Generator().manual_seed(0))
    keys, values = marks.to(view.device, module.dtype)

    def write(cache: torch.Tensor, slots: torch.Tensor) -> None:
        module.impl.do_kv_cache_update(module, keys, values, cache, slots)

    return rows_are_tokens(view, order, write)


def _own_layers(
    group: EngineGroup, views: Mapping[str, torch.Tensor], modules: Mapping[str, Any]
) -> Iterator[_Layer]:
    """The group's layers, without those that only read another layer's cache."""
    seen = set()
    for name, spec in group.specs.items():
        view = views.get(name)
        if not isinstance(view, torch.Tensor) or view.dim() != 4:
            raise GeometryError(f"the cache of layer {name} is not one four-dimensional tensor")
        size_bytes = view[0].numel() * view.element_size()
        if size_bytes != spec.num_heads * view.shape[2] * spec.state_content_size_bytes:
            raise GeometryError(f"the cache of layer {name} is not the size that its spec declares")
        if _may_spread(spec, view) and not bound_tensors(modules.get(name)):
            raise GeometryError(
                f"layer {name} has padded pages, and does not show how it uses them"
            )
        if view.data_ptr() not in seen:
            seen.add(view.data_ptr())
            yield _Layer(name, spec, view, modules.get(name))


def _may_spread(spec: Any, view: torch.Tensor) -> bool:
    """Whether vLLM could give the layer kernel pages that reach into its page's padding."""
    addresses_itself = spec.tokens_per_state > 1 or not spec.uses_slot_mapping
    return addresses_itself and view.shape[2] > 1 and spec.page_size_padded is not None


def _read_shard(
    vllm_config: Any, index: int, engine_group: EngineGroup, layers: list[_Layer]
) -> tuple[Shard, Pages]:
    parallel, kind = vllm_config.parallel_config, engine_group.kind
    orders = _orders(layers, vllm_config.cache_config.cache_dtype, kind)
    if orders:
        pages = split_pages([(layer.view, o) for layer, o in zip(layers, orders, strict=True)])
    else:
        pages = whole_pages([x.blocks if x.spread is None else x.spread for x in layers])
    require_coverage(pages, {x.name: (x.blocks, bound_tensors(x.module)) for x in layers})

    dcp = parallel.decode_context_parallel_size if engine_group.dcp_sharded else 1
    group = kind(
        tokens_per_block=engine_group.block_size * dcp,
        dcp=dcp,
        interleave=parallel.cp_kv_cache_interleave_size if dcp > 1 else 1,
        opaque=not orders and not kind.is_recurrent,
    )
    if isinstance(group, SlidingWindow):
        group = replace(group, window_tokens=engine_group.window_tokens)
    tp = parallel.tensor_parallel_size
    tp_rank = parallel.rank % tp
    replicas = math.gcd(*(_replicas(vllm_config, layer.spec) for layer in layers))
    cut_by_block = group.opaque or kind is SlidingWindow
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


def _orders(layers: list[_Layer], cache_dtype: str, kind: type[Group]) -> list[Order] | None:
    """Each layer's order, or None if the group's blocks cannot be split."""
    if kind.is_recurrent or len({layer.view.shape[2] for layer in layers}) > 1:
        return None
    orders: list[Order] = []
    for layer in layers:
        order = listed_order(layer.backend, getattr(layer.module, "kv_cache_dtype", cache_dtype))
        if order is Order.OPAQUE or layer.spec.tokens_per_state != 1 or layer.spread is not None:
            return None
        # The CPU backend's packing follows the processor, so the table alone cannot know it.
        if order is Order.TRANSPOSED_KEYS and not probe(layer.module, layer.view, order):
            return None
        orders.append(order)
    return orders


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
