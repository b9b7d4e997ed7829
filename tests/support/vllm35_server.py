"""A real server of vLLM 0.35 on the CPU. `vllm35_main` says what it runs on."""

import sys
from pathlib import Path

from tests.support.vision_models import TORCHVISION
from tests.support.vllm_server import VllmServer

_SOURCE = Path(__file__).parents[2] / ".venv-vllm35"
_ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts a Triton with no driver.
    "OMP_NUM_THREADS": "1",
}


class Vllm35(VllmServer):
    def __init__(self, model, *flags, platform=None, has_vision=False, **sizes):
        """`platform` is the folder of a plugin that takes the place of vLLM's CPU platform."""
        env = {"PYTHONPATH": str(_SOURCE), "VLLM_TARGET_DEVICE": "cpu"}
        if has_vision:
            env["PYTHONPATH"] += f":{TORCHVISION}"
        if platform:
            env = {"PYTHONPATH": f"{_SOURCE}:{platform}"}
        no_warm_up = "--kernel-config", '{"enable_jit_warmup": false}'
        super().__init__(model, *flags, *no_warm_up, env=_ENVIRONMENT | env, **sizes)

    def _start(self, command, env):
        main = [sys.executable, "-P", str(Path(__file__).with_name("vllm35_main.py"))]
        return super()._start([*main, *command[1:]], env)
