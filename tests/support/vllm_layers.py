"""Cache layers that vLLM's own model code builds, so that their specs and backends are not ours.

A layer that holds only a cache is constructed as its model does. One that also holds weights or
GPU kernels gets just the attributes that its spec and its binding read.
"""

import contextlib
import inspect
import sys
from dataclasses import dataclass, field
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock


@dataclass(frozen=True)
class Module:
    cls: str | tuple
    """As `package.module:Class`. With several, the first that this vLLM has."""
    values: dict = field(default_factory=dict)
    """Its arguments, or its attributes. A `dtype` is the name of one."""
    backend: str | tuple | None = None
    """For a layer that is not constructed: the backend that a GPU would get."""

    def is_available(self):
        return resolve(self.cls) is not None

    def build(self, prefix, config):
        """Registers itself in `config`'s forward context."""
        import torch
        from vllm.config import set_current_vllm_config

        cls, values = resolve(self.cls), dict(self.values)
        if "dtype" in values:
            values["dtype"] = getattr(torch, values["dtype"])
        if self.backend:
            concrete = type(cls.__name__, (cls,), dict.fromkeys(cls.__abstractmethods__))
            module = concrete.__new__(concrete)
            torch.nn.Module.__init__(module)
            vars(module).update(self._attributes(prefix, config) | values)
            config.compilation_config.static_forward_context[prefix] = module
            return module
        offered = {"prefix": prefix, "cache_config": config.cache_config, "vllm_config": config}
        taken = inspect.signature(cls).parameters
        with set_current_vllm_config(config):
            return cls(**values, **{k: v for k, v in offered.items() if {k, "kwargs"} & {*taken}})

    def _attributes(self, prefix, config):
        from vllm.model_executor.layers.attention.chunked_local_attention import (
            create_chunked_local_attention_backend,
        )
        from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype

        backend, cache_dtype = resolve(self.backend), config.cache_config.cache_dtype
        if size := self.values.get("attention_chunk_size"):
            backend = create_chunked_local_attention_backend(backend, size)
        return {
            "layer_name": prefix,
            "attn_backend": backend,
            "backend_cls": backend,
            "attn_type": "decoder",
            "kv_cache_dtype": cache_dtype,
            "kv_cache_torch_dtype": kv_cache_dtype_str_to_dtype(cache_dtype, config.model_config),
            "sliding_window": None,
            "non_causal_multi_token_decode": False,
            "topk_buffer_width": 2048,
            "indexer": SimpleNamespace(output_width=2048),
            "impl": SimpleNamespace(get_fp8_ds_mla_row_bytes=lambda: 656),
            "_vllm_config": SimpleNamespace(kernel_config=SimpleNamespace(enable_jit_warmup=False)),
        }


def cache_specs(config):
    """What vLLM's model runner reports for the layers that have been built in `config`."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu import attn_utils

    collect = getattr(attn_utils, "get_kv_cache_layer_configs", None)
    with set_current_vllm_config(config):
        return (collect or attn_utils.get_kv_cache_spec)(config)


def resolve(names):
    """The first of `names` that this vLLM has, or None."""
    for name in [names] if isinstance(names, str) else names:
        try:
            with _without_torchvision():
                return resolve_name(name)
        except (AttributeError, ModuleNotFoundError) as error:
            if error.name not in name:
                raise  # It exists, but something that it imports does not.
    return None


@contextlib.contextmanager
def _without_torchvision():
    """Some models import their image processor, which needs it. None of that code runs here."""
    parts = ("", ".transforms", ".transforms.v2", ".transforms.functional")
    names = [name for part in parts if (name := f"torchvision{part}") not in sys.modules]
    sys.modules.update(dict.fromkeys(names, mock.MagicMock(__spec__=mock.Mock())))
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
