"""SGLang's page hashes as a chain, and its slot indices as block tables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from blake3 import blake3

from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.projection.geometry import Geometry


class PageChain(Chain):
    """Keys from the hashes of a sequence's pages, the first page first.

    A page's hash covers all tokens up to its end, with their media, adapter and salt.
    """

    def __init__(self, root: Key, hashes: Sequence[str], geometry: Geometry) -> None:
        super().__init__(root, (), geometry.chunk_tokens)
        self.root, self._hashes = root, hashes
        self._page_tokens = geometry.position_step_tokens

    @property
    def last_position(self) -> int:
        return len(self._hashes) * self._page_tokens

    def _hash(self, role: bytes, parent_depth: int, position: int) -> Key:
        if position % self._page_tokens or not 0 < position <= self.last_position:
            raise ValueError(f"no known page ends at position {position}")
        page_hash = self._hashes[position // self._page_tokens - 1]
        return Key(blake3(self._keys[parent_depth] + role + bytes.fromhex(page_hash)).digest())


class PageTables(Sequence[Sequence[int]]):
    """Each group's block table, from the slots of its tokens just before `position`.

    Slots lie on the device, and the scheduler must not wait for it. So the mover's thread
    waits, on its first access: for the slots, and for the forward pass that may use the pages.
    """

    def __init__(
        self,
        geometry: Geometry,
        position: int,
        slots: Sequence[torch.Tensor],
        record_ready: Callable[[], Any],
    ) -> None:
        page_tokens = geometry.position_step_tokens
        self._columns = position // page_tokens
        self._pages = [
            (its if group.is_recurrent else its[::page_tokens] // page_tokens).to(
                "cpu", non_blocking=True, copy=True
            )
            for group, its in zip(geometry.groups, slots, strict=False)
        ]
        self._groups = len(geometry.groups)
        self._ready = record_ready()

    def __len__(self) -> int:
        return self._groups

    def __getitem__(self, group_index: Any) -> Any:
        return self._tables[group_index]

    @cached_property
    def _tables(self) -> list[list[int]]:
        self._ready.synchronize()
        return [[0] * (self._columns - len(pages)) + pages.tolist() for pages in self._pages]
