"""Chooses the fastest copier that works on a device."""

import torch

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.transfer.copier import Copier
from vllm_kvplug.transfer.cpu import CpuCopier


def copier_for(device: torch.device) -> Copier:
    """A copier that is ready to use: whatever it compiles is compiled by now."""
    if device.type != "cpu":
        raise ConfigError(f"no copier for {device}")
    return CpuCopier()
