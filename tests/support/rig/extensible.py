"""vLLM 0.35's extensible cache, on host memory. Touching an unmapped block is a segfault."""

import copy
import ctypes
import mmap
from unittest import mock

import torch

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class HostAddressSpace:
    """Stands in for the GPU driver's virtual memory calls."""

    def reserve(self, size):
        self._view = memoryview(mmap.mmap(-1, size))
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._view))
        assert _mprotect(self._address, size, 0) == 0
        return self._address

    def set_access(self, address, size, device_index):
        assert _mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0

    def tensor(self, address, size, device_index):
        """It keeps the whole reservation mapped."""
        return torch.frombuffer(self._view[address - self._address :][:size], dtype=torch.uint8)

    def _nothing_to_do(self, *args): ...

    ensure_context = create = map = unmap = release = free_reserved = _nothing_to_do


def allocate(config, layout, kernel_blocks, blocks):
    """The config and the views that a connector gets, by the steps of vLLM's `extend_kv_cache`."""
    from vllm.utils import extensible_tensor
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache, pad_kv_cache_segments

    space = HostAddressSpace()
    with mock.patch.multiple(
        extensible_tensor,
        get_vmm_driver=lambda: space,
        granule_size=lambda device_index: mmap.PAGESIZE,
        uint8_tensor_from_ptr=space.tensor,
    ):
        config = copy.copy(pad_kv_cache_segments(config, layout, mmap.PAGESIZE))
        cache = ExtensibleKVCache(config, torch.device("cuda", 0), layout)
        cache.allocate(cache.size)
        config.num_blocks = blocks
        cache.commit(blocks, shrink=True)
        views = cache.committed_views(config, layout, kernel_blocks)
        config.kv_cache_tensors = cache.committed_kv_cache_tensors(config, layout, blocks)
        return config, views
