"""Real models' caches on one rank, and a scattered workload for each."""

import math
import random
from dataclasses import dataclass, replace

import torch

from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Projector
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.sizes import whole_pages
from vllm_kvplug.transfer.copier import Copy, Pages


@dataclass(frozen=True, slots=True)
class CopyCase:
    name: str
    group: Group
    slot_tokens: int
    layers: int
    layer: tuple[Plane, ...]
    """The planes of one layer, in a buffer of its own."""
    only_on: str | None = None
    """A type of device."""

    def runs_on(self, device_type: str) -> bool:
        return self.only_on in (None, device_type)


def _cpu_backend_layer(heads: int, dim: int, tokens: int) -> tuple[Plane, ...]:
    """For each head, 16-bit K as [dim, token], then V as [token, dim]."""
    half_bytes = tokens * dim * 2
    page_bytes = heads * 2 * half_bytes
    return tuple(
        plane
        for start in range(0, page_bytes, 2 * half_bytes)
        for plane in (
            Plane(0, start, page_bytes, 2, dim, tokens * 2),
            Plane(0, start + half_bytes, page_bytes, dim * 2),
        )
    )


KIMI_K3 = CopyCase(
    "Kimi-K3 at DCP8",
    FullAttention(12_288, dcp=8),
    slot_tokens=1_536,
    layers=24,
    layer=(Plane(0, 0, 1_536 * 576, 576),),
)
QWEN_STATE = CopyCase(
    "Qwen3.5-27B state",
    RecurrentState(784),
    slot_tokens=784,
    layers=48,
    layer=(Plane(0, 0, 784 * 4_096, 3 * 10_240 * 2 + 48 * 128 * 128 * 4),),
)
LLAMA_70B = CopyCase(
    "Llama-3.1-70B at TP8, blocks of 16",
    FullAttention(16),
    slot_tokens=256,
    layers=80,
    layer=(Plane(0, 0, 16 * 512, 512),),
    only_on="cuda",
)
CASES = (
    KIMI_K3,
    QWEN_STATE,
    LLAMA_70B,
    CopyCase(
        "Llama-3.1-8B, blocks of 16",
        FullAttention(16),
        slot_tokens=256,
        layers=32,
        layer=(Plane(0, 0, 16 * 4_096, 4_096),),
    ),
    CopyCase(
        "Llama-3.1-8B, CPU backend's layout",
        FullAttention(128),
        slot_tokens=256,
        layers=32,
        layer=_cpu_backend_layer(heads=8, dim=128, tokens=128),
        only_on="cpu",
    ),
)


class Workload:
    """One request of at least `min_bytes`, in shuffled blocks of pages full of random bytes."""

    def __init__(self, case: CopyCase, min_bytes: int, device: torch.device) -> None:
        group = case.group
        planes = tuple(replace(p, buffer=layer) for layer in range(case.layers) for p in case.layer)
        layout = PageLayout(case.name, planes, group.rows_per_block, pages=0)
        self.slot_bytes = len(group.rows(range(case.slot_tokens), 0)) * layout.row_bytes
        slots = math.ceil(min_bytes / self.slot_bytes)
        self.size_bytes = slots * self.slot_bytes
        self._slot_stride_bytes = whole_pages(self.slot_bytes)
        self.pool_bytes = slots * self._slot_stride_bytes
        self.tokens = slots * case.slot_tokens
        self._slot_starts = range(0, self.tokens, case.slot_tokens)

        blocks = len(group.columns(range(self.tokens)))
        self.table = random.Random(0).sample(range(1, blocks + 1), blocks)
        layer_bytes = (blocks + 1) * case.layer[0].page_stride_bytes
        buffers = tuple(_random_bytes(layer_bytes, device) for _ in range(case.layers))
        self.pages = Pages(replace(layout, pages=blocks + 1), buffers)
        self._projector = Projector(group, self.pages.layout)

    def copies(self) -> list[Copy]:
        projector, starts = self._projector, self._slot_starts
        if projector.group.in_chunks:
            regions = projector.project_chunks(self.table, starts)
        else:
            regions = [projector.project(self.table, range(at, at + 1)) for at in starts]
        return [
            Copy(self.pages, region, (Extent(slot * self._slot_stride_bytes, self.slot_bytes),))
            for slot, region in enumerate(regions)
        ]


def _random_bytes(size_bytes: int, device: torch.device) -> torch.Tensor:
    words = torch.empty(size_bytes // 8, dtype=torch.int64, device=device)
    return words.random_(-(2**63), None).view(torch.uint8)
