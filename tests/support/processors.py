"""Chooses the processor that torch reports, since a root key covers it and vLLM adapts to it."""

from contextlib import contextmanager
from unittest import mock

from tests.support.forked_vllm import ForkedVllm, _Fork


@contextmanager
def processor(capability, *, bf16=False, amx=False):
    """Where kernels run, claim no more than every x86-64 machine has: AVX2."""
    import torch

    with (
        mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value=capability),
        mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", return_value=bf16),
        mock.patch.object(torch.cpu, "_is_amx_tile_supported", return_value=amx),
    ):
        yield


class VllmOnAvx2(ForkedVllm):
    """Its workers are forks, so they see the same processor."""

    def _start(self, command, env):
        return _Fork(target=_serve_on_avx2, args=(command, env, self._log.name))


def _serve_on_avx2(*arguments):
    from tests.support.vllm_preloaded import serve

    with processor("AVX2"):
        serve(*arguments)
