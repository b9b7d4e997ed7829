"""Keeps stale KV in vLLM's own caches out of the pool.

Our keys cover an adapter's contents, an image's size and each reset of the connector. vLLM's block
hashes cover only names. If a name is reused for new contents, vLLM may serve KV that was computed
with the old ones, and that must not be stored under the new contents' keys.
"""

import logging
from collections.abc import Hashable, Mapping

from vllm_kvplug.engines.vllm.interfaces import BlockPool

logger = logging.getLogger(__name__)

MAX_NAMES = 1 << 16
_AMBIGUOUS = object()

Names = Mapping[Hashable, Hashable]
"""Maps the names that one of vLLM's caches uses for a request's inputs to their contents."""


class _NameHistory:
    """The contents that each name has had in one of vLLM's caches, since it was last empty."""

    def __init__(self) -> None:
        self._contents: dict[Hashable, object] = {}

    def note(self, names: Names) -> None:
        """A request with these names is about to fill the cache."""
        for name, content in names.items():
            known = self._contents.pop(name, content)
            self._contents[name] = content if known == content else _AMBIGUOUS
        while len(self._contents) > MAX_NAMES:
            del self._contents[next(iter(self._contents))]  # The least recently used.

    def match(self, names: Names) -> bool:
        return all(self._contents.get(name, content) == content for name, content in names.items())


class StaleBlockGuard:
    def __init__(self, block_pool: BlockPool) -> None:
        self._block_pool = block_pool
        self._blocks, self._encoder = _NameHistory(), _NameHistory()
        self._warned = False

    def check_for_reset(self) -> None:
        """vLLM does not tell a connector when it resets its prefix cache alone."""
        blocks = self._block_pool
        in_use = blocks.num_gpu_blocks - 1 - blocks.get_num_free_blocks()  # Less the null block.
        if not in_use and not len(blocks.cached_block_hash_to_block):
            self._blocks = _NameHistory()
            self._warned = False

    def note(self, block_names: Names, encoder_names: Names) -> None:
        self._blocks.note(block_names)
        self._encoder.note(encoder_names)

    def is_fresh(self, block_names: Names, encoder_names: Names) -> bool:
        """Whether no name has had other contents. With no hit in vLLM, pass no `block_names`."""
        if self._blocks.match(block_names) and self._encoder.match(encoder_names):
            return True
        if not self._warned:
            self._warned = True
            logger.warning(
                "An adapter, a named image or the weights changed, and vLLM's own cache may still "
                "serve what the old one computed. kvplug stores no request that reuses it: reset "
                "vLLM's prefix cache, or (if it adapts an encoder) give the new adapter a new name"
            )
        return False
