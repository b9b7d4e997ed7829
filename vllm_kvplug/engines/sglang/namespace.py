"""The root key, and the check that keeps stale KV in SGLang's own caches out of the pool.

Our root key changes when the weights may have changed. SGLang's radix keys do not, so until a flush
its tree, its running requests and its cache of encoded media serve what the old weights computed.
Neither that nor anything computed on top of it may be stored under the new root.
"""

import logging
from typing import Any

from sglang.srt.runtime_context import get_context

from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.prefix.keys import Key, derive_key

logger = logging.getLogger(__name__)


class Namespace:
    """The root of every chain. Once the weights may have changed, it is this engine's alone.

    The ranks share `secret`, and see the same events and free pages, so they give the same answers.
    """

    def __init__(self, public: Key, secret: Key, allocator: Any, is_multimodal: bool) -> None:
        self._public, self._secret, self._is_multimodal = public, secret, is_multimodal
        self._first_updates, self._resets = _weight_updates(), 0
        self._pages = getattr(allocator, "full_attn_allocator", allocator)
        self._filled_under = None if compat.REATTACHMENT.get() else public
        """The root when SGLang's caches were last empty."""
        self._warned = False

    @property
    def root(self) -> Key:
        changes = self._resets + _weight_updates() - self._first_updates
        return derive_key(self._secret.hex(), changes) if changes else self._public

    @property
    def has_moved(self) -> bool:
        return self.root != self._public

    def reset(self) -> None:
        """SGLang has flushed its caches."""
        self._resets += 1
        self._filled_under, self._warned = self.root, False

    def check_for_empty(self) -> None:
        """Notice an empty cache: a flush may have come before an update, or with no linker.

        Free pages say nothing about encoded media, so a multimodal model needs a flush after it.
        """
        if not self._is_multimodal and self._pages.available_size() == self._pages.size:
            self._filled_under, self._warned = self.root, False

    def is_fresh(self) -> bool:
        """Whether all that SGLang has cached was computed under the current root."""
        if self._filled_under == self.root:
            return True
        if not self._warned:
            self._warned = True
            logger.warning(
                "The weights may have changed, and SGLang's own cache may still serve what the old "
                "ones computed. kvplug stores nothing until /flush_cache"
            )
        return False


def _weight_updates() -> int:
    """How many weight updates SGLang has recorded. An update need not be followed by a flush."""
    log = get_context().overrides_log()
    return sum("model_path" in fields or "weight_version" in fields for _, fields in log)
