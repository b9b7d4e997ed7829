"""Records in a memfd of their own, for testing a tier with no pool in front of it."""

import os
import random

from msgspec.structs import replace

from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.shm.memory import PAGE_BYTES, PoolMemory
from vllm_kvplug.shm.slots import HEADER_BYTES
from vllm_kvplug.storage.record import Verdict, check, seal
from vllm_kvplug.storage.tier import Origin, Record, RecordId

ORIGIN = Origin(b"a model's tenant", 7, 1_800_000_000)


def record_id(name):
    return RecordId(derive_key(name), "layers 0-3, heads 0-1")


class Shelf:
    """Hands out memory and never takes it back, so each place starts as zeros."""

    def __init__(self, size_bytes=64 << 20):
        fd = os.memfd_create("shelf")
        os.ftruncate(fd, size_bytes)
        self.memory = PoolMemory(fd)
        self._used_bytes = 0

    def place(self, id, payload_bytes, pieces=1):
        """Room for a record. Its `pieces` extents lie backwards in memory, with gaps between."""
        size_bytes = HEADER_BYTES + payload_bytes
        step = -(-size_bytes // (pieces * PAGE_BYTES)) * PAGE_BYTES
        lengths = [min(step, size_bytes - start) for start in range(0, size_bytes, step)]
        self._used_bytes += len(lengths) * (step + PAGE_BYTES)
        offsets = (self._used_bytes - (n + 1) * (step + PAGE_BYTES) for n in range(len(lengths)))
        return Record(id, tuple(zip(offsets, lengths, strict=True)))

    def sealed(self, name, payload_bytes, pieces=1):
        """A record whose id and payload follow from `name`."""
        record = replace(self.place(record_id(name), payload_bytes, pieces), origin=ORIGIN)
        self.write(record, bytes(HEADER_BYTES) + random.Random(name).randbytes(payload_bytes))
        seal(self.memory.view, record)
        return record

    def blank(self, record, pieces=1):
        """Another place for the same record."""
        return self.place(record.id, record.size_bytes - HEADER_BYTES, pieces)

    def read(self, record):
        return b"".join(self.memory.view[start : start + size] for start, size in record.extents)

    def payload(self, record):
        """That of a valid record. A pool that passes a record on gives it its own origin."""
        assert check(self.memory.view, record) is Verdict.VALID
        return self.read(record)[HEADER_BYTES:]

    def write(self, record, data):
        for start, size in record.extents:
            self.memory.view[start : start + size], data = data[:size], data[size:]
