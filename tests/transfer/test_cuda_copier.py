"""What the CUDA copier asks of a driver. `test_gpu.py` runs it on a real one."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.copies import one_row_pages
from tests.support.host_driver import HostDriver
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import SEGMENT_BYTES, create_memory
from vllm_kvplug.shm.protocol import Extent
from vllm_kvplug.transfer.copier import Blank, Copy, Pages
from vllm_kvplug.transfer.cuda import CudaCopier


@pytest.fixture
def driver():
    return HostDriver()


@pytest.fixture
def copier(driver):
    return CudaCopier(torch.device("cpu"), driver)


def copy_at(offset):
    return Copy(*one_row_pages(100), (Extent(offset, 100),))


def row_of(copy):
    return copy.pages.buffers[0][100:].numpy().tobytes()


def test_a_segment_is_pinned_at_its_first_use_and_unpinned_with_its_pool(copier, driver):
    before = dict(driver.pinned)
    for _ in range(2):
        memory = create_memory(2 * SEGMENT_BYTES + 65_536)
        copier.store(memory, [copy_at(0), copy_at(SEGMENT_BYTES - 100)])
        copy = copy_at(2 * SEGMENT_BYTES + 5)
        copier.load(memory, [copy_at(0), copy], [Blank(copy.pages, copy.region.spans)])
        pinned = {memory.address: SEGMENT_BYTES, memory.address + 2 * SEGMENT_BYTES: 65_536}
        assert driver.pinned == before | pinned
        del memory
        assert driver.pinned == before
    assert driver.pageable_copies == 0


def test_memory_that_cannot_be_pinned_is_still_copied_with_one_warning(copier, driver, caplog):
    def refuse(address, size_bytes):
        raise OSError("out of memory")

    driver.pin = refuse
    memory = create_memory(2 * SEGMENT_BYTES)
    for offset in (0, SEGMENT_BYTES):
        copier.store(memory, [copy := copy_at(offset)])
        assert memory.view[offset : offset + 100] == row_of(copy)
    assert len(caplog.records) == 1


def test_copies_wait_for_the_work_that_was_marked(copier):
    memory, copy = create_memory(65_536), copy_at(0)
    step = SimpleNamespace(cuda_event=lambda: copy.pages.buffers[0].add_(1))
    copier.store(memory, [copy], after=step)
    stored = row_of(copy)
    assert memory.view[:100] == stored
    copier.load(memory, [copy], after=step)
    assert row_of(copy) == stored


def test_no_copy_is_left_in_flight_when_a_batch_fails(copier, driver):
    def copy_once(stream, *columns):
        if stream:
            raise OSError("invalid value")
        HostDriver.copy(driver, stream, *columns)

    driver.copy = copy_once
    memory, first = create_memory(65_536), copy_at(0)
    with pytest.raises(OSError, match="invalid value"):
        copier.store(memory, [first, copy_at(100)])
    assert memory.view[:200] == row_of(first) + bytes(100)


def test_neighbouring_pages_become_one_run_but_neighbouring_extents_do_not(copier, driver):
    layout = PageLayout("page size 1", (Plane(0, 0, 10, 10),), 1, 300)
    pages = Pages(layout, (torch.ones(3_000, dtype=torch.uint8),))
    region = Region(tuple(Span(7 + row, 0, row, 1) for row in range(256)), 256)
    copy = Copy(pages, region, (Extent(0, 1_005), Extent(1_005, 1_555)))
    copier.store(create_memory(65_536), [copy])
    assert sorted(driver.lengths) == [1_005, 1_555]
