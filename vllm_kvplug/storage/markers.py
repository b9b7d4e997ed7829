"""Markers: tiny records that let a tier be searched with `exists` alone. A stored format.

A tier has no listing, and a resume point may lie at any token. So a point marks the keys of the
prefixes that lead to it, from coarse to fine: 256 chunks, 16 chunks, its chunk, and its cell. Only
a prompt that shares such a prefix ever asks for its marker.

Markers are hints, and are never read. A false one costs one query, and a lost one a miss.
"""

from vllm_kvplug.prefix.entries import MARKER_PREFIX, PointKind, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.storage.tier import RecordId

EMPTY_CHUNK = ""
"""The label of the marker that stands for a chunk with no bytes."""
SPANS = (1, 16, 256)
"""The numbers of chunks that one marker can speak for."""


def chunk_labels(scope: Scope) -> list[str]:
    """What a tier holds under the key of a chunk, for this host."""
    return [part.label for part in scope.parts if part.local and part.chunk_bytes] or [EMPTY_CHUNK]


def point_labels(scope: Scope) -> list[str]:
    """The same for a resume point. A marker stands for each part in which it has no bytes."""
    return [part.label for part in scope.parts if part.local] or [EMPTY_CHUNK]


def span_marker(chunk: Key, span: int) -> RecordId:
    """Says that a point hangs off this chunk, or off one of the `span - 1` chunks after it."""
    return RecordId(chunk, MARKER_PREFIX if span == 1 else f"{MARKER_PREFIX}x{span}")


def cell_marker(cell: Key) -> RecordId:
    return RecordId(cell, f"{MARKER_PREFIX}cell")


def kind_marker(point: Key, kind: PointKind) -> RecordId:
    """The marker, under a point's own key, that says what kind of point it is."""
    return RecordId(point, f"{MARKER_PREFIX}{kind}")


# Version 1 had no cells. It spelled the length of a point's tail in hexadecimal under the parent's
# key, one marker per digit: "@2", "@2a" and "@2a7". Such markers are still found, but not written.


def next_digit_markers(marker: RecordId, chunk_tokens: int) -> list[RecordId]:
    """The markers that may follow this one; none if it spells a whole tail."""
    digits_left = len(f"{chunk_tokens - 1:x}") - len(marker.label)
    if digits_left < 0:
        return []
    below = (marker._replace(label=f"{marker.label}{digit:x}") for digit in range(16))
    return [child for child in below if spelled_tokens(child) * 16**digits_left < chunk_tokens]


def spelled_tokens(marker: RecordId) -> int:
    return int(marker.label.removeprefix(MARKER_PREFIX), 16)
