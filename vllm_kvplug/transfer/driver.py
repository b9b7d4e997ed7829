"""What the GPU copier needs from a vendor's driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, NewType

import torch

from vllm_kvplug.transfer.plan import Table
from vllm_kvplug.transfer.tiles import Launch

Stream = NewType("Stream", int)
Event = NewType("Event", int)
Kernel = Callable[[Stream, Launch], None]


class PinnedBuffer(NamedTuple):
    address: int
    device_address: int
    size_bytes: int


class Driver(ABC):
    """One device. A call that fails raises `OSError`, and one that blocks releases the GIL.

    Any thread may call any method inside `current()`, also while another captures a CUDA graph.
    """

    has_dma = True
    """Whether `copy` is implemented."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Select the device for this thread, in relaxed capture mode. In the other modes, calls
        such as pinning would invalidate a graph that another thread is capturing."""

    @abstractmethod
    def stream(self) -> Stream:
        """A private stream. torch's come from a shared pool, which graph capture also uses."""

    @abstractmethod
    def event(self) -> Event:
        """A blocking-sync event. Synchronizing the stream instead would busy-wait."""

    @abstractmethod
    def record(self, event: Event, stream: Stream) -> None:
        """Record `event` after everything that is queued on `stream`."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Sleep until `event` completes. An event that was never recorded is complete."""

    @abstractmethod
    def wait_on_stream(self, stream: Stream, event: Event) -> None:
        """Make later work on `stream` wait for `event`."""

    @abstractmethod
    def pin(self, address: int, size_bytes: int) -> int:
        """Register host memory, and return the address at which the device sees it."""

    @abstractmethod
    def unpin(self, address: int) -> None: ...

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """Device memory, never freed. torch might return a block that queued kernels still use."""

    @abstractmethod
    def allocate_pinned(self, size_bytes: int) -> PinnedBuffer:
        """Host memory, never freed. This works even where the platform refuses every `pin`."""

    @abstractmethod
    def upload(self, stream: Stream, target: int, host_address: int, size_bytes: int) -> None:
        """Queue one copy from pinned memory to the device."""

    @abstractmethod
    def copy(
        self, stream: Stream, targets: Table, sources: Table, lengths_bytes: Table, is_store: bool
    ) -> None:
        """Queue a batch of DMA copies, which the device may do in any order."""

    def load_kernel(self) -> Kernel:
        from vllm_kvplug.transfer.gpu_kernel import GpuKernel  # Needs Triton, and compiles.

        return GpuKernel()

    def mark(self) -> object:
        """An event on the engine's current stream."""
        return torch.cuda.current_stream(self.device).record_event()

    def spare_bytes(self) -> int:
        """Free device memory that torch cannot claim. vLLM 0.35 caps torch to leave 512 MiB."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        if (fraction := torch.cuda.get_per_process_memory_fraction(self.device)) >= 1:
            return free_bytes
        unclaimed_bytes = int(fraction * total_bytes) - torch.cuda.memory_reserved(self.device)
        return free_bytes - max(unclaimed_bytes, 0)
