"""The interface of a copier: it moves rows between an engine's pages and the pool's slots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from vllm_kvplug.projection.layout import PageLayout
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.slots import Extent


@dataclass(frozen=True, eq=False)
class Pages:
    """One group's cache on one rank. Make it once: copiers check it at its first use."""

    layout: PageLayout
    buffers: tuple[torch.Tensor, ...]
    """Flat `uint8` views of the allocations that the layout's planes refer to."""


@dataclass(frozen=True, slots=True)
class Copy:
    """One slot and its rows in pages.

    The slot holds each plane's lanes in order, each `region.slot_rows` rows long.
    """

    pages: Pages
    region: Region
    extents: tuple[Extent, ...]


@dataclass(frozen=True, slots=True)
class Blank:
    """Rows to fill with zeros."""

    pages: Pages
    spans: tuple[Span, ...]


class Copier(ABC):
    """`store` and `load` block without the GIL until the bytes have landed.

    One thread may store while another loads. Both raise `GeometryError`, before any byte moves,
    if a copy reaches outside its pages or the pool, or its extents are not exactly its slot.
    """

    def mark(self) -> object:
        """On the engine's thread: name the device work queued so far, for `after`."""
        return None

    @abstractmethod
    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        """Copy pages to slots."""

    @abstractmethod
    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        """Copy slots to pages, and zero `blanks`."""
