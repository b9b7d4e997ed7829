"""The record format: a header, then the payload. It is a stored format: see docs/formats.md.

Every slot has room for the header before its payload, so records are sealed and checked where
they lie in the pool's memory.
"""

import struct
from enum import StrEnum

from blake3 import blake3
from xxhash import xxh3_64_digest, xxh3_128

from vllm_kvplug.prefix.entries import MAX_LABEL_BYTES
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage.tier import UNKNOWN_ORIGIN, Origin, Record, RecordId

MAGIC = b"KVPLUG\r\n"
VERSION = 2
"""Version 1 has no origin."""

# Every version starts with the magic and a checksum of the rest of the header. That is what
# tells a newer record, which is left alone, from one whose version field is damaged.
_PREFIX = struct.Struct("<8s8s")
# Version, label bytes, payload bytes, payload checksum, key, label, origin.
_FIELDS = struct.Struct(f"<IIQ16s32s{MAX_LABEL_BYTES}s32s")
_ORIGIN = struct.Struct("<16sQQ")
_ORIGIN_AT = HEADER_BYTES - _ORIGIN.size
_NO_ORIGIN = _ORIGIN.pack(*UNKNOWN_ORIGIN)


class Verdict(StrEnum):
    VALID = "valid"
    DAMAGED = "damaged"
    """Short, altered, or stored under another record's name."""
    NEWER = "newer"
    """Written by a later release."""
    STALE = "stale"
    """Valid, but cleared since it was written, or past the ttl."""


def record_name(id: RecordId) -> str:
    """A record's name in a flat store: 64 hexadecimal digits."""
    return blake3(b"record" + id.key + id.label.encode()).hexdigest()


def seal(view: memoryview, record: Record) -> None:
    """Write the header for the record's payload. `view` is all of the pool's memory.

    Sealing again changes no byte, so it is safe while the record is being read.
    """
    fields = _fields(view, record, _ORIGIN.pack(*record.origin))
    start = record.extents[0][0]
    view[start : start + HEADER_BYTES] = _PREFIX.pack(MAGIC, xxh3_64_digest(fields)) + fields


def check(view: memoryview, record: Record) -> Verdict:
    """Judge whether the record's memory holds what its id and size call for."""
    start = record.extents[0][0]
    fields = bytes(view[start + _PREFIX.size : start + HEADER_BYTES])
    if _PREFIX.unpack_from(view, start) != (MAGIC, xxh3_64_digest(fields)):
        return Verdict.DAMAGED
    if _FIELDS.unpack(fields)[0] > VERSION:
        return Verdict.NEWER
    expected = _fields(view, record, fields[-_ORIGIN.size :])
    return Verdict.VALID if fields == expected else Verdict.DAMAGED


def origin_of(view: memoryview, record: Record) -> Origin:
    """What the header of a valid record says."""
    return Origin._make(_ORIGIN.unpack_from(view, record.extents[0][0] + _ORIGIN_AT))


def origin_in(header: bytes) -> Origin | None:
    """None unless these bytes start a record of a version that we know."""
    if len(header) < HEADER_BYTES or not header.startswith(MAGIC):
        return None
    is_known = _FIELDS.unpack_from(header, _PREFIX.size)[0] <= VERSION
    return Origin._make(_ORIGIN.unpack_from(header, _ORIGIN_AT)) if is_known else None


def spoil(view: memoryview, record: Record) -> None:
    """Make `check` find the record damaged, whatever its memory held before."""
    start = record.extents[0][0]
    view[start : start + len(MAGIC)] = bytes(len(MAGIC))


def _fields(view: memoryview, record: Record, origin: bytes) -> bytes:
    label = record.id.label.encode()
    if len(label) > MAX_LABEL_BYTES:
        raise ValueError(f"a label of {len(label)} bytes is over the limit of {MAX_LABEL_BYTES}")
    start, length = record.extents[0]
    hasher = xxh3_128(view[start + HEADER_BYTES : start + length])
    for offset, length in record.extents[1:]:
        hasher.update(view[offset : offset + length])
    payload_bytes = record.size_bytes - HEADER_BYTES
    if (version := 1 if origin == _NO_ORIGIN else VERSION) > 1:
        hasher.update(origin)
    checksum = hasher.digest()
    return _FIELDS.pack(version, len(label), payload_bytes, checksum, record.id.key, label, origin)
