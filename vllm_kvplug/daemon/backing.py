"""Backs the pool's memory with pages ahead of use: huge ones, spread over the NUMA nodes."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_kvplug.config import parsers
from vllm_kvplug.daemon.headroom import SPARE_BYTES, available_bytes
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.shm.linux import MADV_COLLAPSE, MADV_POPULATE_WRITE, interleave, madvise
from vllm_kvplug.shm.memory import HUGE_PAGE_BYTES, PAGE_BYTES, PoolMemory, create_memory
from vllm_kvplug.sizes import format_size

logger = logging.getLogger(__name__)

_STEP_BYTES = 64 << 20


def usable_nodes(root: Path = Path("/")) -> list[int]:
    """The nodes that have CPUs and memory. That leaves out GPUs' memory and CXL expanders."""
    folder = root / "sys/devices/system/node"
    status = (root / "proc/self/status").read_text()
    try:
        lists = [(folder / name).read_text() for name in ("has_cpu", "has_memory")]
    except OSError:  # A kernel without NUMA.
        return []
    lists += re.findall(r"^Mems_allowed_list:\s+(\S+)", status, re.MULTILINE)
    return sorted(set.intersection(*(set(parsers.numa_nodes(each)) for each in lists)))


class Backing:
    def __init__(
        self, memory: PoolMemory, huge_pages: bool, numa_nodes: Sequence[int] | None
    ) -> None:
        """Raises `ConfigError` if `numa_nodes` cannot be had. None spreads the memory if it can."""
        self._memory, self._huge_pages = memory, huge_pages
        usable = usable_nodes()
        self.nodes = list(numa_nodes or usable)
        """Those that the memory is spread over. Empty if the kernel decides."""
        if unusable := sorted(set(self.nodes) - set(usable)):
            raise ConfigError(f"numa_nodes: the pool can use {usable}, and not {unusable}")
        try:
            interleave(memory.address, memory.size_bytes, self.nodes)
        except OSError as error:
            if numa_nodes:
                reason = f"{error.strerror}. A container needs the capability SYS_NICE"
                raise ConfigError(f"numa_nodes: cannot place the pool: {reason}") from None
            self.nodes = []

    def fill(self, on_short: Callable[[int], None]) -> None:
        """Blocks. If the host runs short, it reports how far it came. It changes no byte."""
        memory = self._memory
        for offset in range(0, memory.size_bytes, _STEP_BYTES):
            if not self._back_if_free(offset, min(_STEP_BYTES, memory.size_bytes - offset)):
                logger.warning("memory ran short, so the pool keeps to %s", format_size(offset))
                on_short(offset)
                return

    def _back_if_free(self, offset: int, size_bytes: int) -> bool:
        with contextlib.suppress(OSError):
            is_inherited = self._memory.backed_bytes >= offset + size_bytes
            if is_inherited or available_bytes() >= size_bytes + SPARE_BYTES:
                if self._huge_pages:
                    self._make_huge(offset, size_bytes)
                os.posix_fallocate(self._memory.fd, offset, size_bytes)
                return True
        return False

    def _make_huge(self, offset: int, size_bytes: int) -> None:
        """From Linux 6.1 on. It needs no reserved pages, and no change to `shmem_enabled`.

        The kernel grows a huge page from a small one, on that page's node. So the small pages are
        picked to fall on each node in turn.
        """
        address, nodes = self._memory.address, len(self.nodes) or 1
        starts = range(offset, offset + size_bytes - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES)
        for start in starts:
            page = (start // HUGE_PAGE_BYTES - start // PAGE_BYTES) % nodes
            madvise(address + start + page * PAGE_BYTES, PAGE_BYTES, MADV_POPULATE_WRITE)
        madvise(address + offset, len(starts) * HUGE_PAGE_BYTES, MADV_COLLAPSE)


def offers_huge_pages() -> bool:
    """Whether this kernel gives a pool a huge page now."""
    memory = create_memory(HUGE_PAGE_BYTES)
    memory.view[0] = 1
    return madvise(memory.address, HUGE_PAGE_BYTES, MADV_COLLAPSE)
