"""The `vllm` command of 0.35, which has no build for the CPU. `Vllm35` runs it.

All of its Python is 0.35's, the GPU's model runner included, whose Triton kernels run in Triton's
interpreter. The C++ kernels for attention and states are those of 0.32's CPU build.
"""

import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

import torch

_CPU_BUILD = Path(sysconfig.get_path("purelib")) / "vllm"


class CpuKernels:
    @staticmethod
    def find_spec(name, *_):
        return PathFinder.find_spec(name, [str(_CPU_BUILD)]) if name == "vllm._C_AVX2" else None


def main():
    # 0.35 calls some of the kernels for wider processors with arguments that 0.32's lack.
    torch.cpu._is_avx512_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.cpu._is_amx_tile_supported = lambda: False
    sys.meta_path.append(CpuKernels)

    from vllm import envs
    from vllm.entrypoints.cli.main import main

    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"  # So that the engine need not import it all again.
    main()


if __name__ == "__main__":
    main()
