"""One layer's cache on one rank: its spec, its tensor, and the module that writes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vllm_kvplug.engines.vllm.bindings import bound_tensors, spread_pages
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.errors import GeometryError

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
class Layer:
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
    def whole_blocks(self) -> torch.Tensor:
        """Every byte of each block that the kernels can write."""
        return self.blocks if (spread := self.spread) is None else spread

    @property
    def kernel_pages(self) -> torch.Tensor | None:
        """`whole_blocks` with the kernels' rows per page. None if the layer does not show them."""
        blocks, bound = self.whole_blocks, bound_tensors(self.module)
        if len(bound) != 1 or blocks.shape[2] != 1:
            return None
        page_rows = bound[0][0].nbytes // blocks[0, 0, 0, 0].nbytes
        if page_rows == blocks.shape[3]:
            return blocks
        if blocks.shape[1] > 1 or not page_rows or blocks.shape[3] % page_rows:
            return None
        return torch.unflatten(blocks[:, 0], 2, (-1, page_rows)).movedim(2, 1)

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


def own_layers(
    group: EngineGroup, views: Mapping[str, torch.Tensor], modules: Mapping[str, Any]
) -> Iterator[Layer]:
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
            yield Layer(name, spec, view, modules.get(name))


def _may_spread(spec: Any, view: torch.Tensor) -> bool:
    """Whether vLLM could give the layer kernel pages that reach into its page's padding."""
    addresses_itself = spec.tokens_per_state > 1 or not spec.uses_slot_mapping
    return addresses_itself and view.shape[2] > 1 and spec.page_size_padded is not None
