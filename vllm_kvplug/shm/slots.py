"""Where an object lies in the pool's memory."""

from msgspec import Struct

from vllm_kvplug.sizes import whole_pages

HEADER_BYTES = 512
"""Reserved before each payload, so that a tier can read and write a whole record in place."""


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """A contiguous range of the pool's memory."""

    offset_bytes: int
    length_bytes: int


Extents = tuple[Extent, ...]
"""A slot's payload. The record's header lies just before the first extent."""


class Slot(Struct, frozen=True, array_like=True, gc=False):
    """One part of one chunk or resume point. Its extents add up to exactly its size."""

    index: int
    """A chunk's depth in the chain, or a resume point's place in the request's points."""
    part: int
    extents: Extents


def slot_bytes(payload_bytes: int) -> int:
    """The pool memory that a payload occupies, with its header and in whole pages."""
    return whole_pages(HEADER_BYTES + payload_bytes) if payload_bytes else 0


def record_extents(extents: Extents) -> tuple[tuple[int, int], ...]:
    """The offsets and lengths of a slot's whole record: its header, then its payload."""
    head = (extents[0].offset_bytes - HEADER_BYTES, extents[0].length_bytes + HEADER_BYTES)
    if len(extents) == 1:  # The usual case, and several times faster.
        return (head,)
    return (head, *((extent.offset_bytes, extent.length_bytes) for extent in extents[1:]))
