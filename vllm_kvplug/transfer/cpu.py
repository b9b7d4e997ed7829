"""The copier for pages in host memory: one compiled call for all the copies of a group."""

from collections.abc import Sequence
from pathlib import Path

import torch

from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer import kernel
from vllm_kvplug.transfer.copier import Blank, Copier, Copy
from vllm_kvplug.transfer.plan import plan_blanks, plan_copies

_CPU = torch.device("cpu")


def _gains_from_tracks() -> bool:
    """Intel's prefetchers stop at the end of a page, so reading several at once keeps them busy.

    AMD's processors lose up to a third of their speed that way, when a run's source and target
    lie at about the same place in their pages.
    """
    with Path("/proc/cpuinfo").open() as lines:
        return "GenuineIntel" in next((line for line in lines if "vendor_id" in line), "")


class CpuCopier(Copier):
    def __init__(self, in_tracks: bool | None = None) -> None:
        self._in_tracks = _gains_from_tracks() if in_tracks is None else in_tracks

    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        for plan in plan_copies(memory, copies, _CPU):
            kernel.follow(kernel.STORE, *plan, self._in_tracks)

    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        loads, zeros = plan_copies(memory, copies, _CPU), plan_blanks(blanks, _CPU)
        for plan in loads:
            kernel.follow(kernel.LOAD, *plan, self._in_tracks)
        for plan in zeros:
            kernel.follow(kernel.ZERO, *plan, self._in_tracks)
