"""The interface of a copier: it moves rows between an engine's pages and the pool's slots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec import Struct

from vllm_kvplug.projection.layout import PageLayout
from vllm_kvplug.projection.regions import Projector, Region, Span
from vllm_kvplug.projection.tiles import Band
from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.shm.slots import Extent


@dataclass(frozen=True, eq=False)
class Pages:
    """One KV cache group's tensors on one rank. Reuse the object: its validation is cached."""

    layout: PageLayout
    buffers: tuple[torch.Tensor, ...]
    """Flat `uint8` views of the allocations that the layout's planes refer to."""


@dataclass(frozen=True, slots=True)
class TiledPages:
    """A shard's pages by token, even if its records hold whole pages, and what their rows mean."""

    group_index: int
    projector: Projector
    pages: Pages
    bands: tuple[Band, ...]


class Copy(Struct, frozen=True, gc=False):
    """One slot of the pool, and the rows of the engine's pages that it is copied to or from.

    The slot holds each plane's lanes in order, each `region.slot_rows` rows long.
    """

    pages: Pages
    region: Region
    extents: tuple[Extent, ...]


@dataclass(frozen=True, slots=True)
class Blank:
    """Rows of the engine's pages to fill with zeros, such as the rest of a partly loaded block."""

    pages: Pages
    spans: tuple[Span, ...]


class Copier(ABC):
    """`store` and `load` release the GIL, and return when the copy is complete.

    One thread may store while another loads. Both raise `GeometryError`, before any byte moves,
    if a copy reaches outside its pages or the pool, or its extents are not exactly its slot.
    """

    relative_speed = 1
    """Its rough speed, as a multiple of one core's `memcpy`. It scales the slices of a load."""

    def prepare(self, memory: PoolMemory) -> None:  # noqa: B027
        """At start-up: do the slow work, such as pinning, that makes copies of `memory` fast."""

    def mark(self) -> object:
        """Record an event on the current stream. Call it on the engine's thread.

        A copy that is given the event as `after` starts once the GPU has reached it.
        """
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
