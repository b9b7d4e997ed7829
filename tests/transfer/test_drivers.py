"""Our calls, against libraries that are compiled from the vendors' own declarations."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import vendor_libraries
from tests.support.copies import one_row_pages
from tests.support.host_driver import HostDriver, pinned_memory
from tests.support.vendor_libraries import count
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Copy
from vllm_kvplug.transfer.driver import Driver
from vllm_kvplug.transfer.select import gpu_copier

ROOT = Path(__file__).parents[2]
SOURCE_IN_STREAM_ORDER, SOURCE_IN_ANY_ORDER = 1, 3


def check_a_round_trip(driver, library, copier):
    before = {name: count(library, name) for name in ("pinned_bytes", "waits")}
    memory = pinned_memory(copier, 65_536)
    copy = Copy(*one_row_pages(100), (Extent(500, 40), Extent(7, 60)))
    row = copy.pages.buffers[0][100:]
    expected = row.numpy().tobytes()

    copier.store(memory, [copy], copier.mark())
    assert bytes(memory.view[500:540]) + bytes(memory.view[7:67]) == expected
    row.zero_()
    copier.load(memory, [copy], after=copier.mark())
    assert row.numpy().tobytes() == expected
    assert count(library, "pinned_bytes") - before["pinned_bytes"] == 65_536
    assert count(library, "waits") - before["waits"] == 2

    unpins, pinning = count(library, "unpins"), copier.pinned(memory).thread
    del memory
    pinning.join()
    assert count(library, "unpins") > unpins
    assert library.is_restored()

    with pytest.raises(OSError, match=r"StreamWaitEvent failed with \w+ error 1"), driver.current():
        driver.wait_on_stream(driver.stream(), 0)
    assert library.is_restored()


def check_nvidia(folder):
    from vllm_kvplug.transfer.cuda_driver import CudaDriver

    driver, library = vendor_libraries.cuda_driver(folder)
    for method, used, unused in (("dma", "batches", "launches"), ("kernel", "launches", "batches")):
        before = count(library, used), count(library, unused)
        check_a_round_trip(driver, library, gpu_copier(driver, method))
        assert count(library, used) > before[0]
        assert count(library, unused) == before[1]

    copier = gpu_copier(driver)
    copies = [Copy(*one_row_pages(1 << 16), (Extent(0, 1 << 16),))]
    source_order = ctypes.c_int.in_dll(library, "last_source_order")
    copier.store(memory := pinned_memory(copier, 1 << 16), copies)
    assert source_order.value == SOURCE_IN_STREAM_ORDER
    copier.load(memory, copies)
    assert source_order.value == SOURCE_IN_ANY_ORDER

    ctypes.c_int.in_dll(library, "has_batches").value = 0
    old = vendor_libraries.over_host_memory(CudaDriver(vendor_libraries.GPU))
    with pytest.raises(RuntimeError, match=r"12\.8"):
        gpu_copier(old, "dma")
    check_a_round_trip(old, library, gpu_copier(old))


@pytest.mark.slow
def test_cuda_is_called_as_it_is_declared_by_us_and_by_tritons_launcher(tmp_path):
    script = "import sys, pathlib, tests.transfer.test_drivers as t; "
    script += "t.check_nvidia(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=ROOT)


@pytest.mark.slow
def test_hip_is_called_as_it_is_declared(tmp_path, caplog):
    driver, library = vendor_libraries.hip_driver(tmp_path)
    check_a_round_trip(driver, library, gpu_copier(driver))
    assert not caplog.records


@pytest.mark.parametrize(
    ("fraction", "reserved_gib", "spare_gib"), [(1.0, 2, 6), (0.125, 4.5, 0.5), (0.125, 11, 6)]
)
def test_memory_that_a_capped_torch_may_claim_is_not_spare(
    monkeypatch, fraction, reserved_gib, spare_gib
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6 << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: int(reserved_gib * 2**30))
    assert Driver.spare_bytes(HostDriver()) == spare_gib * 2**30
