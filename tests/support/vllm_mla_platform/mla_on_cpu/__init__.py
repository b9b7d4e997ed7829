"""A vLLM platform plugin, active where its folder is on PYTHONPATH. For tests only.

vLLM has the CPU code for an MLA prefill that starts in mid-prompt, but its CPU platform turns that
off. This one leaves it on. It also selects `TritonMLABackend`, whose pages kvplug knows, with
vLLM's reference CPU implementation in place of the GPU's cache writer and attention kernels.

So the model, its RoPE, the cache manager, the scheduler and every kernel are vLLM's own, but no
GPU kernel runs. `tests/support/triton_readers.py` shows that the GPU's reads the same rows.
"""


def activate():
    return "mla_on_cpu.platform.MlaCpuPlatform"
