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
from vllm_kvplug.storage.tier import Record, RecordId

MAGIC = b"KVPLUG\r\n"
VERSION = 1

# Every version starts with the magic and a checksum of the rest of the header. That is what
# tells a newer record, which is left alone, from one whose version field is damaged.
_PREFIX = struct.Struct("<8s8s")
# Version, label bytes, payload bytes, payload checksum, key, label.
_FIELDS = struct.Struct(f"<IIQ16s32s{MAX_LABEL_BYTES}s32x")


class Verdict(StrEnum):
    VALID = "valid"
    DAMAGED = "damaged"
    """Short, altered, or stored under another record's name."""
    NEWER = "newer"
    """Written by a later release."""


def record_name(id: RecordId) -> str:
    """A record's name in a flat store: 64 hexadecimal digits."""
    return blake3(b"record" + id.key + id.label.encode()).hexdigest()


def seal(view: memoryview, record: Record) -> None:
    """Write the header for the record's payload. `view` is all of the pool's memory.

    Sealing again changes no byte, so it is safe while the record is being read.
    """
    fields = _fields(view, record)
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
    return Verdict.VALID if fields == _fields(view, record) else Verdict.DAMAGED


def spoil(view: memoryview, record: Record) -> None:
    """Make `check` find the record damaged, whatever its memory held before."""
    start = record.extents[0][0]
    view[start : start + len(MAGIC)] = bytes(len(MAGIC))


def _fields(view: memoryview, record: Record) -> bytes:
    label = record.id.label.encode()
    if len(label) > MAX_LABEL_BYTES:
        raise ValueError(f"a label of {len(label)} bytes is over the limit of {MAX_LABEL_BYTES}")
    start, length = record.extents[0]
    hasher = xxh3_128(view[start + HEADER_BYTES : start + length])
    for offset, length in record.extents[1:]:
        hasher.update(view[offset : offset + length])
    payload_bytes = record.size_bytes - HEADER_BYTES
    return _FIELDS.pack(VERSION, len(label), payload_bytes, hasher.digest(), record.id.key, label)
