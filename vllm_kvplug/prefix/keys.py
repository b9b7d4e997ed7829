"""Keys: a BLAKE3 chain over a request's tokens, from a root that covers all else.

Keys reach storage tiers, so the derivation is a stored format: see docs/formats.md.
"""

import json
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NewType

from blake3 import blake3

Key = NewType("Key", bytes)
KEY_BYTES = 32


def derive_key(*facts: object) -> Key:
    """A key that covers `facts`, which are JSON values."""
    text = json.dumps(["kvplug/1", *facts], sort_keys=True, separators=(",", ":"))
    return Key(blake3(text.encode()).digest())


def token_root(namespace: Key, adapter: object, salt: str | None) -> Key:
    """The root of a chain over tokens."""
    return derive_key(namespace.hex(), adapter, salt or None)


class Extra(NamedTuple):
    """Something beside token ids that decides the KV of some tokens, such as an image."""

    tokens: range
    digest: Key


class Chain:
    """The keys of one growing token sequence. Each chunk is hashed once.

    `tokens` is read, never copied, and may only be appended to. With `lookahead_tokens`, a key
    also covers that many tokens past its position, as a draft layer's KV does.
    """

    tenant = b""
    """The hash of the request's `cache_salt`, under which the pool files these keys' entries."""

    def __init__(
        self,
        root: Key,
        tokens: Sequence[int],
        chunk_tokens: int,
        extras: Iterable[Extra] = (),
        lookahead_tokens: int = 0,
    ) -> None:
        self._keys = [root]
        self._tokens = tokens
        self._extras = tuple(extras)
        self._lookahead_tokens = lookahead_tokens
        self._packed_start, self._packed_tokens = 0, b""
        self.chunk_tokens = chunk_tokens

    @property
    def last_position(self) -> int:
        """The deepest position that has a key."""
        return max(len(self._tokens) - self._lookahead_tokens, 0)

    def keys(self, position: int) -> list[Key]:
        """The root, then the key of each whole chunk before `position`."""
        depth = position // self.chunk_tokens
        self._extend(depth)
        return self._keys[: depth + 1]

    def point_key(self, position: int) -> Key:
        """The key of the resume point that continues at `position`."""
        depth = position // self.chunk_tokens
        self._extend(depth)
        return self._hash(b"point", depth, position)

    def cell_key(self, start: int) -> Key:
        """The key of the prefix before the cell that starts at `start`."""
        if start % self.chunk_tokens:
            return self.point_key(start)
        self._extend(depth := start // self.chunk_tokens)
        return self._keys[depth]

    def _extend(self, depth: int) -> None:
        for parent in range(len(self._keys) - 1, depth):
            self._keys.append(self._hash(b"chunk", parent, (parent + 1) * self.chunk_tokens))

    def _hash(self, role: bytes, parent_depth: int, position: int) -> Key:
        if position > self.last_position:
            raise ValueError(f"position {position} is past the known tokens")
        start, stop = parent_depth * self.chunk_tokens, position + self._lookahead_tokens
        hasher = blake3(self._keys[parent_depth] + role + (stop - start).to_bytes(4, "little"))
        hasher.update(self._packed(start, stop))
        for extra in self._extras:
            if extra.tokens.start < stop and start < extra.tokens.stop:
                hasher.update(extra.tokens.start.to_bytes(8, "little") + extra.digest)
        return Key(hasher.digest())

    def _packed(self, start: int, stop: int) -> bytes:
        # A lookup may try hundreds of tails under one chunk, the longest first.
        size_bytes = 4 * (stop - start)
        if start != self._packed_start or size_bytes > len(self._packed_tokens):
            self._packed_start = start
            self._packed_tokens = array("I", self._tokens[start:stop]).tobytes()
        return self._packed_tokens[:size_bytes]
