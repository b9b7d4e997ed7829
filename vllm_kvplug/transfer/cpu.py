"""The copier for pages in host memory: one compiled call for all the copies of a group."""

from collections.abc import Sequence

import torch

from vllm_kvplug.shm.memory import PoolMemory
from vllm_kvplug.transfer import kernel
from vllm_kvplug.transfer.copier import Blank, Copier, Copy
from vllm_kvplug.transfer.plan import plan_blanks, plan_copies

_CPU = torch.device("cpu")


class CpuCopier(Copier):
    def store(self, memory: PoolMemory, copies: Sequence[Copy], after: object = None) -> None:
        for plan in plan_copies(memory, copies, _CPU):
            kernel.follow(kernel.STORE, *plan)

    def load(
        self,
        memory: PoolMemory,
        copies: Sequence[Copy],
        blanks: Sequence[Blank] = (),
        after: object = None,
    ) -> None:
        loads, zeros = plan_copies(memory, copies, _CPU), plan_blanks(blanks, _CPU)
        for plan in loads:
            kernel.follow(kernel.LOAD, *plan)
        for plan in zeros:
            kernel.follow(kernel.ZERO, *plan)
