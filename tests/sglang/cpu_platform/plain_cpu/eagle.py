"""Runs EAGLE and MTP on the Triton kernels that SGLang has for Intel GPUs, in the interpreter."""

from unittest.mock import patch

import torch
from sglang.kernels.ops.mamba import mamba_state_scatter_triton as scatter
from sglang.kernels.ops.speculative import cache_locs, spec_tree

from plain_cpu import gdn


def apply():
    gdn.apply()
    cache_locs._is_xpu = spec_tree._is_xpu = True
    as_on_a_gpu = patch.object(torch.Tensor, "is_xpu", True)
    for name in ("fused_mamba_state_scatter_with_mask", "fused_conv_window_scatter_with_mask"):
        setattr(scatter, name, as_on_a_gpu(getattr(scatter, name)))
