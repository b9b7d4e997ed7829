"""What the CUDA copier asks of a driver. `test_gpu.py` runs it on a real one."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.copies import one_row_pages, random_bytes
from tests.support.host_driver import HostDriver
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import SEGMENT_BYTES, create_memory
from vllm_kvplug.shm.slots import Extent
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
    assert driver.batches == [[1_005, 1_555]]


def test_a_long_job_goes_in_bounded_calls_with_few_in_flight(copier, driver):
    rows = 60_000  # A driver is known to crash at 51,828 copies in one call.
    buffer = torch.from_numpy(random_bytes(16 * rows))
    pages = Pages(PageLayout("padded", (Plane(0, 0, 16, 8),), 1, rows), (buffer,))
    spans = tuple(Span(row, 0, row, 1) for row in range(rows))
    memory, copy = create_memory(1 << 20), Copy(pages, Region(spans, rows), (Extent(0, 8 * rows),))
    payload = buffer.view(rows, 16)[:, :8]
    expected = payload.clone()

    copier.store(memory, [copy])
    assert memory.view[: 8 * rows] == expected.numpy().tobytes()
    copier.load(memory, [], [Blank(pages, spans)])
    assert not payload.any()
    copier.load(memory, [copy])
    assert payload.equal(expected)
    assert max(map(len, driver.batches)) <= 4096
    assert driver.most_in_flight == 2


def test_a_call_is_bounded_in_bytes_but_takes_at_least_one_copy(copier, driver, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.transfer.cuda._MAX_BATCH_BYTES", 30)
    extents = Extent(0, 10), Extent(10, 20), Extent(30, 50), Extent(80, 5), Extent(85, 15)
    memory, copy = create_memory(65_536), Copy(*one_row_pages(100), extents)
    copier.store(memory, [copy])
    assert driver.batches == [[10, 20], [50], [5, 15]]
    assert memory.view[:100] == row_of(copy)


def test_no_copy_is_queued_behind_a_step_that_may_take_any_time(copier, driver):
    """A killed worker's slots are held back only briefly once its process is gone."""
    queued_during_step = []
    step = SimpleNamespace(cuda_event=lambda: queued_during_step.append(len(driver.batches)))
    copier.store(create_memory(65_536), [copy_at(0)], after=step)
    assert queued_during_step == [0]
