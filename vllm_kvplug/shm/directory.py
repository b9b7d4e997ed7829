"""Which deployments of each model exist. Its encoding is a stored format: see docs/formats.md.

Two directories merge by keeping the latest adverts of both. So pools can swap theirs in any order,
any number of times, and end up equal. A lost or late advert costs only hits.
"""

import secrets
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec

from vllm_kvplug.prefix.entries import MAX_ADVERTS, Advert, Scope
from vllm_kvplug.prefix.keys import Key

MAX_MODELS = 64
MAX_DIRECTORY_BYTES = (32 << 10) - 512
"""Of one model's, encoded. An advert takes 1 to 3 KiB of it."""
_MAX_DECODED_BYTES = 16 << 20
_DAY_S = 86_400
RENEWAL_S, LIFETIME_S = _DAY_S, 30 * _DAY_S


class Row(msgspec.Struct, frozen=True):
    advert: Advert
    announced_at: int
    """In Unix time. It is renewed only once a day, so that tiers are seldom rewritten."""


class Directory:
    def __init__(self) -> None:
        self.version = 1 + secrets.randbits(48)
        """Changes with the set of adverts. Its random start tells one pool from another."""
        self.scopes: dict[Key, Scope] = {}
        """By namespace."""
        self.on_change: list[Callable[[], None]] = []
        self._rows: dict[Key, list[Row]] = {}
        self._encoded: dict[Key, bytes] = {}

    @property
    def models(self) -> list[Key]:
        """Those that this pool's engines have announced."""
        return list(self._rows)

    def adverts(self, model: Key) -> list[Advert]:
        return [row.advert for row in self._rows.get(model, ())]

    def follow(self, model: Key) -> None:
        """Keep this model's directory. Past `MAX_MODELS`, the one announced longest ago goes."""
        self._rows[model] = self._rows.pop(model, [])
        if len(self._rows) > MAX_MODELS:
            self._keep(oldest := next(iter(self._rows)), [])
            del self._rows[oldest], self._encoded[oldest]

    def announce(self, model: Key, advert: Advert, may_displace: bool = True) -> None:
        """Without `may_displace`, it only fills a directory that has room. Engines that answered
        each change by displacing another would never stop."""
        self.follow(model)
        now, rows = int(time.time()), self._rows[model]
        known = next((row for row in rows if row.advert.namespace == advert.namespace), None)
        if known is None or now - known.announced_at >= RENEWAL_S:
            latest_at = max((row.announced_at for row in rows), default=0)
            row = Row(advert, max(now, latest_at + 1))
            needed = [row] if may_displace or known else [*rows, row]
            if len(needed) <= MAX_ADVERTS and len(_encode(needed)) <= MAX_DIRECTORY_BYTES:
                self._keep(model, [*rows, row])

    def merge(self, model: Key, encoded: bytes) -> bool:
        """Take in another pool's or a tier's directory. True if that one lacks something."""
        if model not in self._rows or encoded == self.encode(model):
            return False
        theirs = _decode(encoded)
        self._keep(model, [*self._rows[model], *theirs])
        return _stamps(self._rows[model]) != _stamps(theirs)

    def encode(self, model: Key) -> bytes:
        return self._encoded.get(model, b"")

    def _keep(self, model: Key, rows: Iterable[Row]) -> None:
        now, before = time.time(), self._rows[model]
        latest: dict[Key, Row] = {}
        for row in sorted(rows, key=lambda row: (-row.announced_at, row.advert.namespace)):
            if abs(row.announced_at - now) < LIFETIME_S:
                latest.setdefault(row.advert.namespace, row)
        kept = list(latest.values())[:MAX_ADVERTS]
        while len(encoded := _encode(kept)) > MAX_DIRECTORY_BYTES:
            kept.pop()
        self._rows[model], self._encoded[model] = kept, encoded
        self.scopes = {a.namespace: a.scope for each in self._rows for a in self.adverts(each)}
        self.version += _stamps(kept).keys() != _stamps(before).keys()
        if _stamps(kept) != _stamps(before):
            for listener in self.on_change:
                listener()


def _stamps(rows: Iterable[Row]) -> dict[Key, int]:
    return {row.advert.namespace: row.announced_at for row in rows}


def _encode(rows: list[Row]) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(rows))


def _decode(encoded: bytes) -> list[Row]:
    """Bytes after the compressed stream are padding. One that cannot be read counts as empty."""
    try:
        packed = zlib.decompressobj().decompress(encoded, _MAX_DECODED_BYTES)
        rows = Annotated[list[Row], msgspec.Meta(max_length=MAX_ADVERTS)]
        return list(msgspec.msgpack.decode(packed, type=rows))
    except (zlib.error, msgspec.DecodeError, RecursionError):
        return []
