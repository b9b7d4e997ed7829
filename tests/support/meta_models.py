"""The caches of whole models that vLLM 0.35 builds on the meta device, as if for a Hopper GPU.

Run it as a module, with `vllm serve` commands as its arguments. It prints a JSON list, with each
command's layers. It changes vLLM's platform for good, so it needs a process of its own.
"""

import json
import os
import shlex
import sys
import tempfile
from dataclasses import asdict
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_KIMI_K3_GEMM_AR": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}

import torch
import vllm.config.vllm
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, Platform
from vllm.utils import deep_gemm
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backends
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.workspace import init_workspace_manager

PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
TEXT_ONLY = ["--skip-tokenizer-init", "--language-model-only", "--enforce-eager"]


class AbsentLibraries(Loader):
    """Some models import image processors or GPU kernels, which never run here."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torchvision", "cutlass", "quack"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module): ...


def choose_backend(platform, selected, attn_selector_config, num_heads=None):
    asked = attn_selector_config
    if asked.use_mla:
        return (Backend.FLASHMLA_SPARSE if asked.use_sparse else Backend.TRITON_MLA).get_path()
    return Backend.TRITON_ATTN.get_path()


def pretend_hopper():
    """Answer what constructors ask of a GPU. No kernel runs."""
    for name, method in {
        "check_and_update_config": lambda platform, config: None,
        "get_attn_backend_cls": choose_backend,
        "get_device_capability": lambda platform, device_id=0: DeviceCapability(9, 0),
        "num_compute_units": lambda platform, device_id=0: 132,
        "update_block_size_for_backend": Platform.update_block_size_for_backend.__func__,
    }.items():
        setattr(type(current_platform), name, classmethod(method))
    vllm.config.vllm.HAS_TRITON = True
    deep_gemm.has_deep_gemm = lambda: True
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = lambda: None
    moe.select_unquantized_moe_backend = lambda **_: (moe.UnquantizedMoeBackend.TRITON, MagicMock())
    registry._run_in_subprocess = lambda inspect: inspect()
    # The one family that has other code for a CPU.
    v4 = "DeepseekV4ForCausalLM"
    registry.ModelRegistry.register_model(v4, f"vllm.models.deepseek_v4.nvidia.model:{v4}")
    sys.meta_path.append(AbsentLibraries())
    init_workspace_manager(torch.device("meta"))


def build(command, scratch):
    """The engine's config and cache groups."""
    _, _, folder, *flags = shlex.split(command)
    flags = flags[: flags.index("--kv-transfer-config")]
    parsed = PARSER.parse_args(["--model", folder, "--max-model-len", "16384", *TEXT_ONLY, *flags])
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        layouts = backends.get_supported_kv_cache_layouts(get_current_attn_backends(config))
        names = [layout.name for layout in layouts]
        layout = backends.resolve_kv_cache_layout(config, [names], layers.values())
        config.cache_config.kv_cache_layout = layout.name
        return config, get_kv_cache_groups(config, layers)


def describe(config, groups):
    modules = config.compilation_config.static_forward_context
    return [
        {
            "manager": group.manager_cls.__name__,
            "policy": asdict(group.manager_config.params),
            "block": group.block_size,
            "tokens_per_row": max(spec.tokens_per_state, 1),
            "heads": spec.num_heads,
            "head_bytes": spec.state_content_size_bytes,
            "backend": modules[name].get_attn_backend().__name__,
            "dtype": getattr(modules[name], "kv_cache_dtype", config.cache_config.cache_dtype),
        }
        for group in groups
        for name, spec in group.kv_cache_specs.items()
    ]


if __name__ == "__main__":
    pretend_hopper()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps([describe(*build(command, scratch)) for command in sys.argv[1:]]))
