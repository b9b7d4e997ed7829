"""What the GPU copier asks of a driver. `test_gpu.py` runs it on a real one."""

import os
import random
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from tests.support.copies import check_random_copies, one_row_pages, random_bytes
from tests.support.host_driver import HostDriver, emulated_copier, pinned_memory
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.memory import backed_memory, create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer import gpu, pins, stream
from vllm_kvplug.transfer.copier import Blank, Copy, Pages
from vllm_kvplug.transfer.strided import StridedPlan

PIN_BYTES = 8192


@pytest.fixture(autouse=True)
def small_pins(monkeypatch):
    for module in (gpu, pins, stream):
        monkeypatch.setattr(module, "PIN_BYTES", PIN_BYTES)


@pytest.fixture
def driver():
    return HostDriver()


@pytest.fixture
def copier(driver):
    return emulated_copier(driver, "dma")


@pytest.fixture
def memory(copier):
    return pinned_memory(copier, 8 * PIN_BYTES)


def copy_at(offset, size_bytes=100):
    return Copy(*one_row_pages(size_bytes), (Extent(offset, size_bytes),))


def row_of(copy):
    return copy.pages.buffers[0].view(2, -1)[1].numpy().tobytes()


def pinned_of(driver, memory):
    offsets = {address - memory.address: size for address, (size, _) in driver.pinned.items()}
    return {offset: size for offset, size in offsets.items() if 0 <= offset < memory.size_bytes}


def refuse_pins_after(driver, count):
    allowed = iter(range(count))

    def pin(address, size_bytes):
        if next(allowed, None) is None:
            raise OSError("out of memory")
        return HostDriver.pin(driver, address, size_bytes)

    driver.pin = pin


def check_round_trip_of(copier, memory, offset, size_bytes):
    copy = copy_at(offset, size_bytes)
    expected = row_of(copy)
    copier.store(memory, [copy])
    assert memory.view[offset : offset + size_bytes] == expected
    copy.pages.buffers[0].zero_()
    copier.load(memory, [copy])
    assert row_of(copy) == expected


def test_a_pool_is_pinned_in_pieces_at_start_up_and_unpinned_once_it_is_gone(copier, driver):
    before = dict(driver.pinned)
    for _ in range(2):
        memory = pinned_memory(copier, 2 * PIN_BYTES + 4096)
        assert pinned_of(driver, memory) == {
            0: PIN_BYTES,
            PIN_BYTES: PIN_BYTES,
            2 * PIN_BYTES: 4096,
        }
        check_round_trip_of(copier, memory, 5, 2 * PIN_BYTES)
        pinning = copier.pinned(memory).thread
        del memory
        pinning.join()
        assert driver.pinned == before


def test_no_copy_pins_or_waits_for_a_pin(copier, driver):
    """As when the pool was restarted under a running engine."""
    may_pin, pinners = threading.Event(), set()

    def slow_pin(address, size_bytes):
        pinners.add(threading.current_thread().name)
        may_pin.wait()
        return HostDriver.pin(driver, address, size_bytes)

    driver.pin = slow_pin
    memory = backed_memory(4 * PIN_BYTES)
    check_round_trip_of(copier, memory, 5, 3 * PIN_BYTES)
    may_pin.set()
    copier.prepare(memory)
    assert len(pinned_of(driver, memory)) == 4
    assert pinners == {"kvplug-pin"}


def test_pinning_pauses_only_while_the_engine_serves(copier, monkeypatch):
    pauses = []
    monkeypatch.setattr(
        pins, "time", SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append)
    )
    at_start_up = pinned_memory(copier, 4 * PIN_BYTES)
    assert not pauses
    later = backed_memory(at_start_up.size_bytes)
    copier.pinned(later).wait(10)
    assert len(pauses) == 4


def test_pinning_stays_behind_the_pools_own_allocation(copier, driver, monkeypatch, caplog):
    monkeypatch.setattr(pins, "_GIVE_UP_S", 0.05)
    memory = create_memory(4 * PIN_BYTES)
    os.posix_fallocate(memory.fd, 0, 2 * PIN_BYTES + 4096)
    copier.prepare(memory)
    assert list(pinned_of(driver, memory)) == [0, PIN_BYTES]
    assert not caplog.records


def test_memory_that_cannot_be_pinned_is_still_copied_with_one_warning(copier, driver, caplog):
    refuse_pins_after(driver, 1)
    memory = pinned_memory(copier, 8 * PIN_BYTES)
    for offset in (0, PIN_BYTES - 1, 2 * PIN_BYTES):
        check_round_trip_of(copier, memory, offset, 5 * PIN_BYTES)
    [warning] = caplog.messages
    assert "staging buffer" in warning
    assert "out of memory" in warning


def test_pinning_leaves_the_engine_some_gpu_memory(copier, driver, caplog):
    def costly_pin(address, size_bytes):
        driver.free_bytes -= 100 << 20
        return HostDriver.pin(driver, address, size_bytes)

    driver.pin, driver.free_bytes = costly_pin, 512 << 20
    memory = pinned_memory(copier, 8 * PIN_BYTES)
    assert len(pinned_of(driver, memory)) == 3
    assert "212 MiB to spare" in caplog.text
    check_round_trip_of(copier, memory, 0, memory.size_bytes)


@pytest.mark.parametrize("pieces_pinned", [0, 1, 100])
def test_the_projected_bytes_move_across_registrations_and_staging(copier, driver, pieces_pinned):
    for seed in range(20):
        refuse_pins_after(driver, pieces_pinned)
        check_random_copies(copier, driver.device, random.Random(seed), word_bytes=4)


def test_copies_wait_for_the_work_that_was_marked(copier, memory):
    copy = copy_at(0)
    step = SimpleNamespace(cuda_event=lambda: copy.pages.buffers[0].add_(1))
    before = row_of(copy)
    copier.store(memory, [copy], after=step)
    stored = row_of(copy)
    assert memory.view[:100] == stored != before
    copier.load(memory, [copy], after=step)
    assert row_of(copy) == stored


def test_no_copy_is_left_in_flight_when_a_batch_fails(copier, driver, memory):
    def copy_once(stream, *columns):
        if stream:
            raise OSError("invalid value")
        HostDriver.copy(driver, stream, *columns)

    driver.copy = copy_once
    first = copy_at(0)
    with pytest.raises(OSError, match="invalid value"):
        copier.store(memory, [first, copy_at(100)])
    assert memory.view[:200] == row_of(first) + bytes(100)


def test_neighbouring_pages_become_one_run_but_neighbouring_extents_do_not(copier, driver, memory):
    layout = PageLayout("page size 1", (Plane(0, 0, 10, 10),), 1, 300)
    pages = Pages(layout, (torch.ones(3_000, dtype=torch.uint8),))
    region = Region(tuple(Span(7 + row, 0, row, 1) for row in range(256)), 256)
    copy = Copy(pages, region, (Extent(0, 1_005), Extent(1_005, 1_555)))
    copier.store(memory, [copy])
    assert driver.batches == [[1_005, 1_555]]


def padded_rows(rows):
    """A copy that has a run per row, and a view of those rows."""
    buffer = torch.from_numpy(random_bytes(16 * rows))
    pages = Pages(PageLayout("padded", (Plane(0, 0, 16, 8),), 1, rows), (buffer,))
    region = Region(tuple(Span(row, 0, row, 1) for row in range(rows)), rows)
    return Copy(pages, region, (Extent(0, 8 * rows),)), buffer.view(rows, 16)[:, :8]


@pytest.mark.slow
def test_a_long_job_goes_in_bounded_calls_with_few_in_flight(copier, driver):
    rows = 60_000  # A driver is known to crash at 51,828 copies in one call.
    memory, (copy, payload) = pinned_memory(copier, 1 << 20), padded_rows(rows)
    expected = payload.clone()

    copier.store(memory, [copy])
    assert memory.view[: 8 * rows] == expected.numpy().tobytes()
    copier.load(memory, [], [Blank(copy.pages, copy.region.spans)])
    assert not payload.any()
    copier.load(memory, [copy])
    assert payload.equal(expected)
    assert max(map(len, driver.batches)) <= 4096
    assert driver.most_in_flight == 2


def test_a_call_is_bounded_in_bytes_but_takes_at_least_one_copy(
    copier, driver, memory, monkeypatch
):
    monkeypatch.setattr(stream, "MAX_BATCH_BYTES", 30)
    extents = Extent(0, 10), Extent(10, 20), Extent(30, 50), Extent(80, 5), Extent(85, 15)
    copy = Copy(*one_row_pages(100), extents)
    copier.store(memory, [copy])
    assert driver.batches == [[10, 20], [50], [5, 15]]
    assert memory.view[:100] == row_of(copy)


def test_no_copy_is_queued_behind_a_step_that_may_take_any_time(copier, driver, memory):
    """A killed worker's slots are held back only briefly once its process is gone."""
    queued_during_step = []
    step = SimpleNamespace(cuda_event=lambda: queued_during_step.append(len(driver.batches)))
    copier.store(memory, [copy_at(0)], after=step)
    assert queued_during_step == [0]


@pytest.mark.parametrize(
    ("method", "blocks", "by_kernel"),
    [
        ("auto", [1, 3, 5, 7], True),
        ("auto", [4, 3, 2, 1], True),
        ("auto", [1, 2, 3, 4], False),
        ("dma", [1, 3, 5, 7], False),
        ("kernel", [1, 2, 3, 4], True),
    ],
)
def test_runs_under_32_kib_go_through_the_kernel(driver, method, blocks, by_kernel):
    driver.run_kernel = lambda launch: None
    copier = emulated_copier(driver, method)
    layout = PageLayout("8 KiB pages", (Plane(0, 0, 8192, 512),), 16, 8)
    pages = Pages(layout, (torch.ones(8 * 8192, dtype=torch.uint8),))
    region = Region(tuple(Span(block, 0, 16 * at, 16) for at, block in enumerate(blocks)), 64)
    copier.store(pinned_memory(copier, 32_768), [Copy(pages, region, (Extent(0, 32_768),))])
    assert (bool(driver.launches), bool(driver.batches)) == (by_kernel, not by_kernel)


def test_a_load_does_not_wait_for_a_store(copier, memory):
    waiting, may_end = threading.Event(), threading.Event()
    stuck = SimpleNamespace(cuda_event=lambda: waiting.set() or may_end.wait())
    store = threading.Thread(target=copier.store, args=(memory, [copy_at(0)], stuck))
    store.start()
    waiting.wait()
    copier.load(memory, [copy := copy_at(200)])
    assert row_of(copy) == bytes(100)
    may_end.set()
    store.join()


def test_a_copy_that_ignores_the_engines_event_is_caught(copier, driver, memory):
    driver.wait_on_stream = lambda stream, event: None
    with pytest.raises(AssertionError):
        test_copies_wait_for_the_work_that_was_marked(copier, memory)


@pytest.mark.parametrize("pieces_pinned", [0, 8])
def test_a_copy_that_does_not_wait_for_its_bytes_is_caught(
    copier, driver, monkeypatch, pieces_pinned
):
    refuse_pins_after(driver, pieces_pinned)
    monkeypatch.setattr(stream.CopyStream, "drain", lambda self: None)
    with pytest.raises(AssertionError):
        check_round_trip_of(copier, pinned_memory(copier, PIN_BYTES), 0, 100)


def test_a_copy_across_two_registrations_is_caught(copier, memory, monkeypatch):
    monkeypatch.setattr(StridedPlan, "cut", lambda plan, *_: plan)
    with pytest.raises(OSError, match="one registration"):
        copier.store(memory, [copy_at(PIN_BYTES - 1)])


def test_an_unbounded_batch_is_caught(copier, memory, monkeypatch):
    monkeypatch.setattr(stream, "MAX_BATCH_COPIES", 1 << 20)
    with pytest.raises(OSError, match="5000 copies"):
        copier.store(memory, [padded_rows(5_000)[0]])
