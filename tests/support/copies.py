"""Holds a copier against the token-by-token account of `caches`, byte for byte."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from msgspec.structs import astuple

from tests.support.caches import UNUSED, RandomCache
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import PAGE_BYTES, create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Blank, Copy, Pages

noise = np.random.default_rng(0)


def random_bytes(size):
    """None is zero, so a stray zero shows."""
    return noise.integers(1, 256, size, np.uint8)


def one_row_pages(row_bytes, device="cpu"):
    """Two pages, and a region that is all of the second."""
    buffer = torch.from_numpy(random_bytes(2 * row_bytes)).to(device)
    layout = PageLayout("one row", (Plane(0, 0, row_bytes, row_bytes),), 1, 2)
    return Pages(layout, (buffer,)), Region((Span(1, 0, 0, 1),), 1)


def check_random_copies(copier, device, rng, word_bytes=1):
    """Store a few groups' slots in one call, then load them; nothing else may change.

    Every size and offset is a multiple of `word_bytes`.
    """

    def random_words(count):
        return random_bytes(count * word_bytes).reshape(count, word_bytes)

    caches = [RandomCache(rng) for _ in range(rng.randint(1, 2))]
    pages = {
        c: Pages(
            _widened(c.layout, word_bytes),
            (torch.from_numpy(random_words(c.size_bytes).ravel()).to(device),),
        )
        for c in caches
    }
    slots, pool_words = [], 0
    for cache in [rng.choice(caches) for _ in range(rng.randint(1, 3))]:
        stored, only = cache.random_ranges()
        paged = cache.slot_addresses(stored, only)
        extents, pool_words = _random_extents(rng, len(paged), pool_words)
        pooled = np.concatenate([e.offset_bytes + np.arange(e.length_bytes) for e in extents])
        extents = tuple(Extent(*(word_bytes * field for field in astuple(e))) for e in extents)
        region = cache.projector.project(cache.table, stored, only)
        if rng.randrange(4) == 3:
            region = Region(region.spans[::-1], region.slot_rows)
        used = paged != UNUSED
        slots.append((cache, Copy(pages[cache], region, extents), paged[used], pooled[used]))
    copies = [copy for _, copy, _, _ in slots]

    memory = create_memory(pool_words * word_bytes + PAGE_BYTES)
    pool = np.frombuffer(memory.view, np.uint8).reshape(-1, word_bytes)
    pool[:] = expected_pool = random_words(len(pool))
    copier.prepare(memory)

    def contents(cache):
        return pages[cache].buffers[0].cpu().numpy().reshape(-1, word_bytes).copy()

    expected = {cache: contents(cache) for cache in caches}

    def assert_all_bytes_are_as_expected():
        assert np.array_equal(pool, expected_pool)
        for cache in caches:
            assert np.array_equal(contents(cache), expected[cache])

    copier.store(memory, copies, copier.mark())
    for cache, _, paged, pooled in slots:
        expected_pool[pooled] = expected[cache][paged]
    assert_all_bytes_are_as_expected()

    # The slots still agree where they overlap, so the order of the copies cannot matter.
    blanks = []
    for cache in caches:
        expected[cache] = random_words(cache.size_bytes)
        pages[cache].buffers[0].copy_(torch.from_numpy(expected[cache].ravel()))
    for cache, _, paged, pooled in slots:
        expected[cache][paged] = expected_pool[pooled]
    for cache in caches:
        position = cache.random_ranges()[0].stop
        blanks.append(Blank(pages[cache], cache.projector.rest_of_block(cache.table, position)))
        expected[cache][cache.rest_of_block_addresses(position)] = 0
    copier.load(memory, copies, blanks, copier.mark())
    assert_all_bytes_are_as_expected()


def _widened(layout, factor):
    sizes = "offset_bytes", "page_stride_bytes", "row_bytes", "lane_stride_bytes"
    planes = [replace(p, **{s: factor * getattr(p, s) for s in sizes}) for p in layout.planes]
    return replace(layout, planes=tuple(planes))


def _random_extents(rng, size_bytes, offset):
    """Cut anywhere, laid out in any order, and often touching."""
    cuts = sorted(rng.randint(0, size_bytes) for _ in range(rng.randint(0, 4)))
    lengths = [stop - start for start, stop in pairwise([0, *cuts, size_bytes])]
    extents = [None] * len(lengths)
    for index in rng.sample(range(len(lengths)), len(lengths)):
        offset += rng.choice([0, 1, 63, -offset % 64])
        extents[index] = Extent(offset, lengths[index])
        offset += lengths[index]
    return tuple(extents), offset
