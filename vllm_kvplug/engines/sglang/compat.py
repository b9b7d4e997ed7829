"""What SGLang knows but does not pass to a linker.

A linker is given page hashes and slots, with no position, parent or request. Chains and chunks
need all three, and they are arguments of the SGLang methods that call the linker. So they are
read from the call stack, here and nowhere else.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import sglang
from sglang.srt.mem_cache.unified_cache.linker_attachment import LinkerAttachment
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from vllm_kvplug.errors import ConfigError

logger = logging.getLogger(__name__)

TESTED_VERSION = "1.0.1"


class Argument:
    """One parameter of one of SGLang's methods."""

    def __init__(self, owner: type, method: str, name: str) -> None:
        function: Callable[..., object] | None = getattr(owner, method, None)
        if function is None or name not in inspect.signature(function).parameters:
            raise ConfigError(
                f"SGLang {sglang.__version__} has no {owner.__name__}.{method}({name}); "
                f"kvplug works with SGLang {TESTED_VERSION}"
            )
        self._code, self._name = inspect.unwrap(function).__code__, name

    def get(self) -> Any:
        """Its value in the innermost call that is running on this thread, or None."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not self._code:
            frame = frame.f_back
        return None if frame is None else frame.f_locals[self._name]


LOOKUP_REQUEST = Argument(UnifiedCacheLinkerWrapper, "prefetch", "req")
INSERTING_REQUEST = Argument(UnifiedRadixCache, "checkpoint_into_tree", "req")
OFFLOADED_NODE = Argument(UnifiedCacheLinkerWrapper, "_offload_node", "node_id")
PUBLISHED_NODE = Argument(UnifiedCacheLinkerWrapper, "publish_inserted_kv", "node_id")
LAUNCH = Argument(LinkerAttachment, "launch", "self")
REATTACHMENT = Argument(LinkerAttachment, "attach", "self")


def radix_cache() -> Any:
    """The cache that the linker under construction is for."""
    if (attachment := LAUNCH.get() or REATTACHMENT.get()) is None:
        raise ConfigError("KVPlugLinker is built by SGLang; `kvplug flags sglang` prints its flags")
    return attachment._cache


def warn_if_untested() -> None:
    if sglang.__version__ != TESTED_VERSION:
        logger.warning(
            "kvplug is tested with SGLang %s, not %s", TESTED_VERSION, sglang.__version__
        )
