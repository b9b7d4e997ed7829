from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend


class TritonMLABackend(triton_mla.TritonMLABackend):
    """It keeps the name, by which kvplug knows the order of a page's bytes."""

    get_impl_cls = staticmethod(CPUMLABackend.get_impl_cls)
    get_builder_cls = staticmethod(CPUMLABackend.get_builder_cls)
    get_supported_kernel_block_sizes = staticmethod(CPUMLABackend.get_supported_kernel_block_sizes)
