"""SGLang's keys, which chain its hashes of pages. Another engine derives those from the tokens."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

from blake3 import blake3

from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.projection.geometry import Geometry

_RESERVED_SALTS = "sglang-"
"""SGLang escapes a client's salt that starts like the ones it makes for media."""


class PageChain(Chain):
    """Keys from the hashes of a sequence's pages, the first page first.

    A page's hash covers all tokens up to its end, with their media, adapter and salt.
    """

    def __init__(self, root: Key, hashes: Sequence[str], geometry: Geometry) -> None:
        super().__init__(root, (), geometry.chunk_tokens)
        self.root, self.hashes = root, hashes
        self._page_tokens = geometry.position_step_tokens

    @property
    def last_position(self) -> int:
        return len(self.hashes) * self._page_tokens

    def _hash(self, role: bytes, parent_depth: int, position: int) -> Key:
        if position % self._page_tokens or not 0 < position <= self.last_position:
            raise ValueError(f"no known page ends at position {position}")
        page_hash = self.hashes[position // self._page_tokens - 1]
        return Key(blake3(self._keys[parent_depth] + role + bytes.fromhex(page_hash)).digest())


class PageHashes(Sequence[str]):
    """What SGLang gives the pages of a plain prompt, with no media or adapter. It hashes lazily."""

    def __init__(self, tokens: Sequence[int], page_tokens: int, salt: str | None) -> None:
        self._tokens, self._page_tokens = tokens, page_tokens
        self._digests = [_seed(salt)]
        is_known = not (salt or "").startswith(_RESERVED_SALTS)
        self._pages = len(tokens) // page_tokens if is_known else 0

    def __len__(self) -> int:
        return self._pages

    def __getitem__(self, page: Any) -> Any:
        if not 0 <= page < self._pages:
            raise IndexError(page)
        digests, size = self._digests, self._page_tokens
        packed = array("I", self._tokens[(len(digests) - 1) * size : (page + 1) * size]).tobytes()
        for start in range(0, len(packed), 4 * size):
            digests.append(hashlib.sha256(digests[-1] + packed[start : start + 4 * size]).digest())
        return digests[page + 1].hex()


def _seed(salt: str | None) -> bytes:
    if not salt:
        return b""
    text = salt.encode(errors="surrogatepass")
    no_extra_key, has_salt = b"\x00", b"\x01" + len(text).to_bytes(8, "little")
    return hashlib.sha256(b"sglang-cache-namespace-v1" + no_extra_key + has_salt + text).digest()
