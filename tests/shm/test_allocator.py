import itertools
import random

from vllm_kvplug.shm.allocator import FEW_EXTENTS, Allocator
from vllm_kvplug.shm.memory import PAGE_BYTES, SEGMENT_BYTES
from vllm_kvplug.shm.slots import HEADER_BYTES, record_extents


def test_records_are_aligned_disjoint_and_within_a_segment_under_churn():
    rng, allocator, slots = random.Random(0), Allocator(3 * SEGMENT_BYTES + 5000), []
    for _ in range(3000):
        payload_bytes = int(2 ** rng.uniform(0, 30.5))
        while (extents := allocator.allocate(payload_bytes)) is None:
            allocator.free(slots.pop(rng.randrange(len(slots))))
        assert sum(extent.length_bytes for extent in extents) == payload_bytes
        assert len(extents) <= FEW_EXTENTS
        slots.append(extents)
        assert all(length % PAGE_BYTES == 0 for _, length in record_extents(extents)[:-1])
        for start, length in record_extents(extents):
            assert start % PAGE_BYTES == 0
            assert start // SEGMENT_BYTES == (start + length - 1) // SEGMENT_BYTES
    runs = sorted(run for slot in slots for run in record_extents(slot))
    assert any(len(slot) > 1 for slot in slots)
    for (start, length), (following, _) in itertools.pairwise([*runs, (allocator.size_bytes, 0)]):
        assert start + length <= following

    for slot in slots:
        allocator.free(slot)
    assert len(allocator.allocate(allocator.size_bytes - HEADER_BYTES)) == 4


def test_slots_start_in_the_segment_that_is_backed_first():
    allocator = Allocator(3 * SEGMENT_BYTES - PAGE_BYTES)
    slots = [allocator.allocate(SEGMENT_BYTES // 3) for _ in range(6)]
    assert [slot[0].offset_bytes // SEGMENT_BYTES for slot in slots] == [0, 0, 1, 1, 2, 2]


def test_retired_pages_are_never_handed_out():
    allocator = Allocator(10 * PAGE_BYTES)
    allocator.allocate(1)
    allocator.retire(4 * PAGE_BYTES)
    assert [bool(allocator.allocate(1)) for _ in range(4)] == [True, True, True, False]
    assert allocator.size_bytes == 4 * PAGE_BYTES
