"""The copier for pages in host memory: one compiled call for all the copies of a group."""

from collections.abc import Sequence
from pathlib import Path

import torch

from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer import kernel
from vllm_kvplug.transfer.copier import Blank, Copier, Copy
from vllm_kvplug.transfer.plan import plan_blanks, plan_copies

_CPU = torch.device("cpu")


def _gains_from_interleaving() -> bool:
    """Intel's prefetchers stop at a 4 KiB boundary, so reading several pages at once is faster.

    On AMD it is up to a third slower when source and target have similar offsets in their pages.
    """
    with Path("/proc/cpuinfo").open() as lines:
        return "GenuineIntel" in next((line for line in lines if "vendor_id" in line), "")


class CpuCopier(Copier):
    def __init__(self, interleaved: bool | None = None) -> None:
        self._interleaved = _gains_from_interleaving() if interleaved is None else interleaved

    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        for plan in plan_copies(memory, copies, _CPU):
            kernel.execute(kernel.STORE, *plan, self._interleaved)

    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        loads, zeros = plan_copies(memory, copies, _CPU), plan_blanks(blanks, _CPU)
        for plan in loads:
            kernel.execute(kernel.LOAD, *plan, self._interleaved)
        for plan in zeros:
            kernel.execute(kernel.ZERO, *plan, self._interleaved)
