import sys
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tests.support.copies import check_random_copies, one_row_pages
from tests.support.host_driver import HostDriver, emulated_copier
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Blank, Copy, Pages
from vllm_kvplug.transfer.cpu import CpuCopier
from vllm_kvplug.transfer.plain import PlainCopier

CPU = torch.device("cpu")
COPIERS = {
    "compiled": lambda: CpuCopier(interleaved=False),
    "compiled, interleaved": lambda: CpuCopier(interleaved=True),
    "plain": lambda: PlainCopier(CPU),
    "batched": lambda: emulated_copier(HostDriver(), "dma"),
}


@pytest.fixture(scope="module", params=COPIERS)
def copier(request):
    return COPIERS[request.param]()


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(rng=st.randoms(use_true_random=True))
def test_the_projected_bytes_move_and_no_others(copier, rng):
    check_random_copies(copier, CPU, rng)


@pytest.mark.parametrize("size", [1, 63, 64, 255, 256, 321, 16_383, 16_384, 16_448, 50_001])
def test_a_run_of_any_length_is_copied_at_any_alignment(copier, size):
    pages, region = one_row_pages(size)
    buffer = pages.buffers[0]
    before = buffer.clone()
    for offset in range(1, 65):
        memory, copy = create_memory(1 << 16), Copy(pages, region, (Extent(offset, size),))
        copier.store(memory, [copy])
        expected = bytes(offset) + before[size:].numpy().tobytes()
        assert bytes(memory.view) == expected.ljust(1 << 16, b"\0")
        buffer[size:] = 0
        copier.load(memory, [copy])
        assert buffer.equal(before)


def test_a_blank_of_many_megabytes_is_all_zeros(copier):
    pages, region = one_row_pages(9_000_001)
    copier.load(create_memory(1 << 16), [], [Blank(pages, region.spans)])
    first, second = pages.buffers[0].view(2, -1)
    assert first.all()
    assert not second.any()


def test_pages_made_in_inference_mode_can_be_loaded(copier):
    with torch.inference_mode():
        pages, region = one_row_pages(100)
    copier.load(create_memory(1 << 16), [Copy(pages, region, (Extent(0, 100),))])
    assert not pages.buffers[0][100:].any()


def with_span(*span):
    return lambda copy: structs.replace(copy, region=Region((Span(*span),), 1))


def with_extents(*extents):
    return lambda copy: structs.replace(copy, extents=tuple(Extent(*extent) for extent in extents))


def with_plane(**fields):
    def change(copy):
        layout = copy.pages.layout
        layout = replace(layout, planes=(replace(layout.planes[0], **fields),))
        return structs.replace(copy, pages=Pages(layout, copy.pages.buffers))

    return change


def with_buffer(*arguments, **keywords):
    buffer = torch.ones(*arguments, **{"dtype": torch.uint8, **keywords})
    return lambda copy: structs.replace(copy, pages=Pages(copy.pages.layout, (buffer,)))


BAD_PAGES = {
    "page past the last": with_span(2, 0, 0, 1),
    "negative page": with_span(-1, 0, 0, 1),
    "page past 64 bits": with_span(1 << 64, 0, 0, 1),
    "row past the page": with_span(1, 1, 0, 1),
    "negative row": with_span(1, -1, 0, 1),
    "negative count": with_span(1, 1, 1, -1),
    "plane past the buffer": with_plane(offset_bytes=1),
    "plane before the buffer": with_plane(offset_bytes=-1),
    "negative stride": with_plane(page_stride_bytes=-100),
    "lane past the buffer": with_plane(lanes=2, row_bytes=50, lane_stride_bytes=51),
    "no such buffer": with_plane(buffer=1),
    "short buffer": with_buffer(199),
    "not bytes": with_buffer(200, dtype=torch.int16),
    "not flat": with_buffer(2, 100),
    "another device": with_buffer(200, device="meta"),
}
BAD_SLOTS = {
    "row past the slot": with_span(1, 0, 1, 1),
    "row before the slot": with_span(1, 0, -1, 1),
    "short slot": with_extents((0, 99)),
    "long slot": with_extents((0, 101)),
    "extent past the pool": with_extents(((1 << 16) - 99, 100)),
    "extent before the pool": with_extents((-1, 100)),
    "negative extent": with_extents((0, 110), (200, -10)),
}


@pytest.mark.parametrize("fault", BAD_PAGES | BAD_SLOTS)
def test_a_copy_out_of_bounds_is_refused_before_any_byte_moves(copier, fault):
    memory = create_memory(1 << 16)
    good = Copy(*one_row_pages(100), (Extent(0, 100),))
    bad = (BAD_PAGES | BAD_SLOTS)[fault](good)
    for move in (copier.store, copier.load):
        with pytest.raises(GeometryError):
            move(memory, [good, bad])
    if fault in BAD_PAGES:
        with pytest.raises(GeometryError):
            copier.load(memory, [good], [Blank(bad.pages, bad.region.spans)])
    assert bytes(memory.view) == bytes(1 << 16)
    assert good.pages.buffers[0].all()


def test_the_compiled_copy_lets_other_threads_run():
    memory, copier = create_memory(1 << 20), CpuCopier()
    copies = [Copy(*one_row_pages(1 << 20), (Extent(0, 1 << 20),))]
    started, seen = threading.Event(), threading.Event()
    stores = []

    def store_until_seen():
        started.set()
        while not seen.is_set() and len(stores) < 50_000:
            stores.append(copier.store(memory, copies))

    copier.store(memory, copies)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1_000)  # Now a thread runs only when the other gives up the GIL.
    try:
        thread = threading.Thread(target=store_until_seen)
        thread.start()
        started.wait()
        seen.set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(stores) < 50_000
