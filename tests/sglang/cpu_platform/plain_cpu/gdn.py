"""Runs SGLang's own Triton kernels for GDN layers in Triton's interpreter."""

import contextlib
import sys
from types import SimpleNamespace

import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk_delta_h, op, utils
from sglang.kernels.ops.mamba import causal_conv1d_triton
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from plain_cpu import bfloat16


def apply():
    _do_without_a_device()
    _keep_masks_boolean()
    _bind_math_late()
    bfloat16.apply()
    chunk_delta_h.range = lambda *bounds: map(_Counter, range(*bounds))


def _do_without_a_device():
    utils.custom_device_ctx = lambda index: contextlib.nullcontext()
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    convolution = type(causal_conv1d_triton._CAUSAL_CONV1D_OP)
    convolution.register_oot_forward(convolution, convolution.forward_triton, "native")
    # There is nothing to time on, so every configuration ties.
    Autotuner._bench = lambda self, *args, **kwargs: [0.0, 0.0, 0.0]
    Autotuner.check_disk_cache = lambda self, key, configs, bench: bench()


def _keep_masks_boolean():
    """The interpreter can widen a mask to an integer, which its own load and store refuse."""
    real = interpreter._interpreter
    mended = {name: getattr(real, name) for name in dir(real) if not name.startswith("__")}
    mended["load"] = lambda pointer, mask, *rest: real.load(pointer, mask.astype(bool), *rest)
    mended["store"] = lambda pointer, value, mask: real.store(pointer, value, mask.astype(bool))
    interpreter._interpreter = SimpleNamespace(**mended)


def _bind_math_late():
    """Aliases of `triton.language` functions taken at import miss the interpreter's versions."""
    kernels = [module for name, module in sys.modules.items() if name.startswith("sglang.kernels.")]
    for name in ("exp", "exp2", "log", "log2"):
        early = getattr(op, name)
        for module in kernels:
            if vars(module).get(name) is early:
                setattr(module, name, lambda x, name=name: getattr(tl, name)(x))


class _Counter(int):
    """Loop counters are plain integers in the interpreter, but one kernel converts them."""

    def to(self, dtype):
        return int(self)
