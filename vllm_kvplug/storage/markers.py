"""Markers: tiny records that let a tier be searched with `exists` alone. A stored format.

A resume point may lie at any token, and a tier has no listing. So the length of a point's tail
is spelled out in hexadecimal under its parent's key, one marker for each prefix: a tail of 0x2a7
tokens leaves "@", "@2", "@2a" and "@2a7". A reader walks down that trie, one round a digit.

Markers are hints, and are never read. A false one costs a query, and a lost one a miss.
"""

from vllm_kvplug.prefix.entries import MARKER_PREFIX, PointKind, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.tier import RecordId

EMPTY_CHUNK = ""
"""The label of the marker that stands for a chunk with no bytes."""
ANY_POINT = MARKER_PREFIX
"""The label at the top of a trie."""


def chunk_labels(scope: Scope) -> list[str]:
    """What a tier holds under the key of a chunk, for this host."""
    return [part.label for part in scope.parts if part.local and part.chunk_bytes] or [EMPTY_CHUNK]


def point_labels(scope: Scope) -> list[str]:
    """The same for a resume point. A marker stands for each part in which it has no bytes."""
    return [part.label for part in scope.parts if part.local] or [EMPTY_CHUNK]


def point_markers(parent: Key, position: int, chunk_tokens: int) -> list[RecordId]:
    """The markers that lead to a point at `position`, under the chunk or root `parent`."""
    label = f"{ANY_POINT}{position % chunk_tokens:0{_digits(chunk_tokens)}x}"
    return [RecordId(parent, label[:stop]) for stop in range(1, len(label) + 1)]


def kind_marker(point: Key, kind: PointKind) -> RecordId:
    """The marker, under a point's own key, that says what kind of point it is."""
    return RecordId(point, f"@{kind}")


def markers_below(marker: RecordId, chunk_tokens: int) -> list[RecordId]:
    """The markers that may follow this one in its trie; none if it spells a whole tail."""
    unspelled = _digits(chunk_tokens) - len(marker.label)
    if unspelled < 0:
        return []
    below = (marker._replace(label=f"{marker.label}{digit:x}") for digit in range(16))
    return [child for child in below if spelled(child) * 16**unspelled < chunk_tokens]


def spelled(marker: RecordId) -> int:
    """The number that a marker below the top spells: at the bottom, a tail's tokens."""
    return int(marker.label.removeprefix(ANY_POINT), 16)


def _digits(chunk_tokens: int) -> int:
    return len(f"{chunk_tokens - 1:x}")
