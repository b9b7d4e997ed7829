"""`kvplug doctor --gpu` on the emulated driver, at small sizes. As a script, one of its parts."""

import os
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import torch

from tests.support.host_driver import HostDriver
from vllm_kvplug.cli.bench import copy_speed
from vllm_kvplug.cli.gpu_check import correctness, measurements, parts
from vllm_kvplug.cli.gpu_check.machine import Machine


class EmulatedMachine(Machine):
    """Its compute stream runs nothing until something waits for it."""

    device = torch.device("cpu")

    def __init__(self, fault=None):
        self._fault, self._queued = fault, []

    def describe(self):
        return {"name": "an emulated GPU"}

    def driver(self):
        driver = HostDriver()
        driver.mark = self._mark
        if self._fault == "ignores the event":
            driver.wait_on_stream = lambda stream, event: None
        elif self._fault == "waits for the device":
            driver.wait_on_stream = lambda stream, event: self.synchronize()
        elif self._fault == "drops a copy from long batches":
            copy = driver.copy
            driver.copy = lambda stream, *columns: copy(
                stream, *(c[len(c) > 20 :] for c in columns[:3]), columns[3]
            )
        return driver

    def fill_late(self, buffer, value):
        self._queued.append(lambda: buffer.fill_(value))

    def is_busy(self):
        return bool(self._queued)

    def synchronize(self):
        self._run(len(self._queued))

    def capture(self, work):
        return work

    def decode_step(self):
        return lambda: time.sleep(0.001)

    def _mark(self):
        earlier = len(self._queued)
        return SimpleNamespace(cuda_event=lambda: self._run(earlier))

    def _run(self, count):
        for _ in range(count):
            self._queued.pop(0)()


def shrink(patch):
    """`patch` is like `setattr`."""
    llama = replace(parts.LLAMA_70B, layers=2)
    state = replace(parts.QWEN_STATE, layers=1, layer=llama.layer)
    k3 = replace(parts.KIMI_K3, layers=1)
    for name, value in {
        "GPU_CASES": [k3, state, llama],
        "SPEED_TARGETS": {llama: 1000},
        "LLAMA_70B": llama,
        "QWEN_STATE": state,
        "RUN_SIZES": [4096],
        "MODEL_BYTES": 1,
        "SWEEP_BYTES": dict.fromkeys(parts.SWEEP_BYTES, 1),
        "POOL_BYTES": dict.fromkeys(parts.POOL_BYTES, 64 << 20),
    }.items():
        patch(parts, name, value)
    patch(correctness, "BYTES_PER_CASE", 1 << 17)
    patch(copy_speed, "ROUNDS", 1)
    patch(measurements, "ROUNDS", 1)


if __name__ == "__main__":
    shrink(setattr)
    if sys.argv[1] == "kernel":  # A driver that crashes once some results are in.
        parts._order = lambda *_: (True, "skipped", {})
        parts.check_bytes = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    parts.main(EmulatedMachine())
