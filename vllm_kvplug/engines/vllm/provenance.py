"""Whether the rows that vLLM's own cache gives a request were computed under its root.

Our keys cover an adapter's contents, an image's size and each reset of the connector. vLLM's block
hashes cover only names. Once a name has stood for two things, vLLM may serve the old one's rows for
the new one, and those must not reach the pool under the new one's keys.
"""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

logger = logging.getLogger(__name__)

MAX_NAMES = 1 << 16
_AMBIGUOUS = object()

Names = Mapping[Hashable, Hashable]
"""For each name by which one of vLLM's caches knows a request's inputs, what it stands for."""


class Meanings:
    """What each name has stood for in one of vLLM's caches, since that cache was last empty."""

    def __init__(self) -> None:
        self._meanings: dict[Hashable, object] = {}

    def note(self, names: Names) -> None:
        """A request with these names is about to fill the cache."""
        for name, meaning in names.items():
            known = self._meanings.pop(name, meaning)
            self._meanings[name] = meaning if known == meaning else _AMBIGUOUS
        while len(self._meanings) > MAX_NAMES:
            del self._meanings[next(iter(self._meanings))]  # The least recently used.

    def are_clear(self, names: Names) -> bool:
        return all(self._meanings.get(name, meaning) == meaning for name, meaning in names.items())

    def forget(self) -> None:
        self._meanings.clear()


class Provenance:
    def __init__(self, block_pool: Any) -> None:
        self._block_pool = block_pool
        self._blocks, self._encoder = Meanings(), Meanings()
        self._warned = False

    def check_for_reset(self) -> None:
        """vLLM does not tell a connector when it resets its prefix cache alone."""
        blocks = self._block_pool
        in_use = blocks.num_gpu_blocks - 1 - blocks.get_num_free_blocks()  # Less the null block.
        if not in_use and not len(blocks.cached_block_hash_to_block):
            self._blocks.forget()
            self._warned = False

    def note(self, block_names: Names, encoder_names: Names) -> None:
        self._blocks.note(block_names)
        self._encoder.note(encoder_names)

    def vouches_for(self, block_names: Names, encoder_names: Names) -> bool:
        """Leave `block_names` empty for a request that got no rows from vLLM's cache."""
        if self._blocks.are_clear(block_names) and self._encoder.are_clear(encoder_names):
            return True
        if not self._warned:
            self._warned = True
            logger.warning(
                "An adapter, a named image or the weights changed, and vLLM's own cache may still "
                "serve what the old one computed. kvplug stores no request that reuses it: reset "
                "vLLM's prefix cache, or (if it adapts an encoder) give the new adapter a new name"
            )
        return False
