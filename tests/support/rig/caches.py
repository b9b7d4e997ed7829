"""One layer's cache on one rank: what it should hold, and where. Shares no code with kvplug."""

import math

import numpy as np
import torch

from tests.support.rig.blueprint import DRAFT_TOKENS, OPAQUE

POISON = np.uint64(2**64 - 1)
"""NaN in every float format. It fills each block that the engine has just allocated."""
JUNK = np.uint64(0x5DEECE66D)


class WrongBytes(AssertionError):
    """The model would have read what it never computed."""


class LayerCache:
    """A row holds a digest of the tokens up to its own, times a number for each of its words."""

    def __init__(self, blueprint, index, group, tp_rank, view, blocks):
        self.layer = layer = blueprint.all_layers[index]
        self.group = group
        self._name = f"layer {index} ({layer.kind}) of rank {tp_rank}"
        self.words = view.view(torch.int64).numpy().view(np.uint64)
        self._blocks = view.view(torch.int64).unflatten(0, (blocks, -1)).numpy().view(np.uint64)
        self._page_rows = self.words.shape[2]
        self._block_rows = blueprint.block
        self._dcp, self._interleave = blueprint.dcp, blueprint.interleave
        self._conv_words = math.prod(layer.state_shapes[0]) // 4
        self._conv_offsets = 1 + (DRAFT_TOKENS if blueprint.speculation else 0)
        self._dcp_rank = tp_rank % blueprint.dcp
        self._factors = self._draw_factors(blueprint, index, tp_rank)

    def _draw_factors(self, blueprint, index, tp_rank):
        _, heads, _, words = self.words.shape
        if self.layer.kind == "state":  # Nothing says how it is sharded, so it fits one TP size.
            return _odd_words([index, tp_rank, blueprint.tp], heads, words)
        first = tp_rank * self.layer.heads // blueprint.tp  # Ranks beyond the heads repeat them.
        return _odd_words([index], self.layer.heads, words)[first : first + heads]

    def fill_blocks(self, blocks, word):
        self._blocks[blocks] = word

    def copy_block(self, source, target):
        self._blocks[target] = self._blocks[source]

    def is_poison(self, block):
        return bool((self._blocks[block] == POISON).all())

    def write_conv(self, block, digests, count):
        """The conv window after each of the last `count` digests, at successive offsets. The rest
        is junk."""
        words = self.words[block, :, 0]
        words[:, : self._conv_words] = JUNK
        for offset, digest in enumerate(digests[-count:]):
            words[:, self._conv(offset)] = digest * self._factors[:, self._conv(offset)]

    def write_temporal(self, block, digest):
        temporal = slice(self._conv_words, None)
        self.words[block, :, 0, temporal] = digest * self._factors[:, temporal]

    def write_state(self, block, digests):
        """The state after the last of `digests`."""
        self.write_conv(block, digests, 1)
        self.write_temporal(block, digests[-1])

    def check_state(self, blocks, accepted, digests, position):
        """After `accepted` drafts, the temporal state is that many of `blocks` further on, and the
        conv window is in the first, at that offset."""
        parts = (blocks[0], self._conv(accepted)), (blocks[accepted], slice(self._conv_words, None))
        for block, words in parts:
            if (self.words[block, :, 0, words] != digests[-1] * self._factors[:, words]).any():
                raise WrongBytes(f"{self._name} has a wrong state at {position}, in block {block}")

    def write_rows(self, table, start, digests):
        tokens, pages, rows = self._place(table, start, start + len(digests))
        self._write(pages, rows, digests[tokens - start, None, None] * self._factors)

    def check_rows(self, table, start, digests, unchecked_tokens=0):
        """All but the last `unchecked_tokens` of each block."""
        tokens, pages, rows = self._place(table, start, start + len(digests))
        wrong = self._read(pages, rows) != digests[tokens - start, None, None] * self._factors
        if unchecked_tokens:
            wrong[~tokens % (self._block_rows * self._dcp) < unchecked_tokens] = False
        if wrong.any():
            tokens = tokens[wrong.any(axis=(1, 2))]
            raise WrongBytes(f"{self._name} has {len(tokens)} wrong rows, from token {tokens[0]}")

    def check_rest_of_block(self, table, position):
        """Kernels read whole pages, and a NaN spreads even from a masked row."""
        stop = position + -position % (self._block_rows * self._dcp)
        _, pages, rows = self._place(table, position, stop)
        if (self._read(pages, rows) == POISON).any():
            raise WrongBytes(f"{self._name} has NaN after token {position}")

    def _read(self, pages, rows):
        return self.words[pages, :, rows]

    def _write(self, pages, rows, words):
        self.words[pages, :, rows] = words

    def _conv(self, offset):
        return slice(offset, self._conv_words, self._conv_offsets)

    def _place(self, table, start, stop):
        """Those of the tokens that this rank holds, and each one's page and row."""
        tokens = held = np.arange(start, stop)
        if self._dcp > 1:
            tokens = tokens[tokens // self._interleave % self._dcp == self._dcp_rank]
            turns = tokens // (self._interleave * self._dcp)
            held = turns * self._interleave + tokens % self._interleave
        columns, rows = np.divmod(held, self._block_rows)
        pages, rows = np.divmod(table[columns] * self._block_rows + rows, self._page_rows)
        if self.layer.backend == OPAQUE.backend:
            rows = self._page_rows - 1 - rows  # Its shape is not the truth.
        return tokens, pages, rows


class TransposedKeysCache(LayerCache):
    """As vLLM's CPU backend keeps a head: keys as `[dim, row]`, then values as `[row, dim]`."""

    def _read(self, pages, rows):
        halves = [half[pages, :, rows] for half in keys_and_values(self.words.view(np.uint16))]
        return np.ascontiguousarray(np.concatenate(halves, axis=2)).view(np.uint64)

    def _write(self, pages, rows, words):
        keys, values = keys_and_values(self.words.view(np.uint16))
        keys[pages, :, rows], values[pages, :, rows] = np.split(words.view(np.uint16), 2, axis=2)


def keys_and_values(cache):
    """Two `[page, head, row, dim]` views of the CPU backend's array or tensor."""
    pages, heads, rows, content = cache.shape
    keys = cache.reshape(pages, heads, 2, content // 2, rows)[:, :, 0].swapaxes(2, 3)
    return keys, cache.reshape(pages, heads, 2, rows, content // 2)[:, :, 1]


def _odd_words(seed, *shape):
    return np.random.default_rng(seed).integers(2**63, size=shape, dtype=np.uint64) * 2 + 1
