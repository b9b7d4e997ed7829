"""The grid of SGLang's pages and states, and its slot indices as block tables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, mamba_checkpoint_grid

from vllm_kvplug.projection.geometry import Geometry


def grid_tokens(geometry: Geometry) -> int:
    """SGLang tracks one state per prefill step: the last on this grid, from the step's start."""
    if geometry.has_states and get_exec().mamba.enable_mamba_extra_buffer:
        return int(mamba_checkpoint_grid(geometry.position_step_tokens))
    return geometry.position_step_tokens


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
