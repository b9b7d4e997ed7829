"""A KV cache for hybrid models on vLLM and SGLang.

The public surface is the `kvplug` command, the settings, and the two engine adapters.
Every other module is internal.
"""

from vllm_kvplug.errors import ConfigError, GeometryError, KVPlugError

__all__ = ["ConfigError", "GeometryError", "KVPlugError"]
