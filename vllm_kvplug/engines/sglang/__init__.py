"""The adapter for SGLang. `kvplug flags sglang` prints the flags that select it."""

from vllm_kvplug.engines.sglang.linker import KVPlugLinker

__all__ = ["KVPlugLinker"]
