"""The GPU under test: all that the checks ask of it beyond a copier."""

import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

from vllm_kvplug.transfer.driver import Driver
from vllm_kvplug.transfer.select import driver_for

_BUSY_CYCLES = 10**9
_NVIDIA_VERSION = Path("/proc/driver/nvidia/version")


class Machine:
    """The first visible GPU."""

    device = torch.device("cuda", 0)

    def describe(self) -> dict[str, object] | None:
        if not torch.cuda.is_available():
            return None
        card = torch.cuda.get_device_properties(self.device)
        installed = {each.name: each.version for each in metadata.distributions()}
        return {
            "name": card.name,
            "capability": f"{card.major}.{card.minor}",
            "sms": card.multi_processor_count,
            "memory_bytes": card.total_memory,
            "driver": _NVIDIA_VERSION.read_text().strip() if _NVIDIA_VERSION.exists() else None,
            "runtime": torch.version.hip or torch.version.cuda,
            "platform": platform.platform(),
            **{n: installed.get(n) for n in ("vllm-kvplug", "torch", "triton", "cuda-bindings")},
        }

    def driver(self) -> Driver:
        return driver_for(self.device)

    def fill_late(self, buffer: torch.Tensor, value: int) -> None:
        """Queue about half a second of work on the compute stream, and the fill behind it."""
        torch.cuda._sleep(_BUSY_CYCLES)  # type: ignore[no-untyped-call]
        buffer.fill_(value)

    def is_busy(self) -> bool:
        return not torch.cuda.current_stream(self.device).query()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Capture `work` in a graph, in the strict mode that engines use, and return its replay."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def decode_step(self) -> Callable[[], object]:
        """Like an engine's: a graph that reads 8 GiB of weights, then a small copy to the host."""
        weights = torch.randn(8, 8192, 8192, dtype=torch.bfloat16, device=self.device)
        hidden = torch.randn(8, 8192, dtype=torch.bfloat16, device=self.device)
        output = torch.empty_like(hidden)

        def forward() -> None:
            for layer in range(64):
                torch.mm(hidden, weights[layer % 8], out=output)

        forward()  # cuBLAS sets itself up, which it cannot do in a capture.
        replay = self.capture(forward)

        def step() -> object:
            replay()
            return output[0, :8].cpu(), weights, hidden  # A graph does not keep its inputs alive.

        return step
