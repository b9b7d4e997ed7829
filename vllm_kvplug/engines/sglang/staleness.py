"""Keeps stale KV in SGLang's own caches out of the pool.

Our root key changes when the weights may have changed. SGLang's radix keys do not, so until a flush
its tree, its running requests and its cache of encoded media serve what the old weights computed.
Neither that nor anything computed on top of it may be stored under the new root.
"""

import logging
from typing import Any

from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.engines.sglang.identity import Namespace

logger = logging.getLogger(__name__)


class StaleTreeGuard:
    """Every rank sees the same events and the same free pages, and so gives the same answers."""

    def __init__(self, namespace: Namespace, allocator: Any, is_multimodal: bool) -> None:
        self._namespace, self._is_multimodal = namespace, is_multimodal
        self._pages = getattr(allocator, "full_attn_allocator", allocator)
        # The root when SGLang's caches were last empty.
        self._filled_under = None if compat.REATTACHMENT.get() else namespace.root
        self._warned = False

    def note_empty(self) -> None:
        self._filled_under, self._warned = self._namespace.root, False

    def check_for_empty(self) -> None:
        """Notice an empty cache: a flush may have come before an update, or with no linker.

        Free pages say nothing about encoded media, so a multimodal model needs a flush after it.
        """
        if not self._is_multimodal and self._pages.available_size() == self._pages.size:
            self.note_empty()

    def is_fresh(self) -> bool:
        if self._filled_under == self._namespace.root:
            return True
        if not self._warned:
            self._warned = True
            logger.warning(
                "The weights may have changed, and SGLang's own cache may still serve what the old "
                "ones computed. kvplug stores nothing until /flush_cache"
            )
        return False
