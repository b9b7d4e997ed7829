"""The Triton kernel with no GPU: run in Triton's interpreter, and compiled for real targets."""

import random
import re
from dataclasses import replace

import pytest
import torch

from tests.support.copies import check_random_copies, one_row_pages
from tests.support.host_driver import HostDriver, emulated_copier, pinned_memory
from vllm_kvplug.cli.bench.copy_cases import CASES, CopyCase, Workload
from vllm_kvplug.cli.bench.copy_speed import verify
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.kinds import FullAttention
from vllm_kvplug.projection.layout import Plane
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer import gpu, pins, stream, tiles
from vllm_kvplug.transfer.copier import Copy

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture
def driver():
    return HostDriver()


@pytest.fixture
def copier(driver):
    return emulated_copier(driver, "kernel")


@pytest.mark.parametrize("alignment", [16, 1])
def test_the_projected_bytes_move_and_no_others(copier, driver, alignment):
    for seed in range(40):
        check_random_copies(copier, CPU, random.Random(seed), alignment)
    assert min(launch.alignment for launch in driver.launches) == alignment
    assert not driver.batches


def test_plans_are_cut_at_registrations_uploads_and_launches(driver, monkeypatch):
    for module in (gpu, pins, stream):
        monkeypatch.setattr(module, "PIN_BYTES", 8192)
    monkeypatch.setattr(stream, "MAX_BATCH_BYTES", 64 << 10)

    class SmallPlan(tiles.KernelPlan):
        def __init__(self, plan):
            super().__init__(plan)
            self.fits = len(plan.spans) <= 2 and len(plan.pieces) <= 2

    monkeypatch.setattr(tiles, "KernelPlan", SmallPlan)
    copier = emulated_copier(driver, "kernel")
    for seed in range(100, 106):
        check_random_copies(copier, CPU, random.Random(seed), 16)
    assert max(launch.stop_tile - launch.first_tile for launch in driver.launches) == 2
    assert driver.most_in_flight == 2


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.runs_on("cuda")], ids=lambda case: case.name
)
def test_a_real_models_cache_is_copied_as_the_plain_copier_copies_it(copier, driver, case):
    workload = Workload(replace(case, layers=1 if case.group.is_recurrent else 3), 1, CPU)
    verify(copier, workload, pinned_memory(copier, workload.pool_bytes))
    assert {launch.alignment for launch in driver.launches} == {16}


def test_a_job_with_more_spans_than_one_upload_holds(driver, monkeypatch):
    for module in (stream, tiles):
        monkeypatch.setattr(module, "TABLES_BYTES", 64 << 10)
    copier = emulated_copier(driver, "kernel")
    case = CopyCase("page size 1", FullAttention(1), 256, 1, (Plane(0, 0, 32, 16),))
    workload = Workload(case, 16 * 2_304, CPU)
    copier.store(memory := pinned_memory(copier, workload.pool_bytes), workload.copies())
    rows = workload.pages.buffers[0].view(-1, 32)[workload.table, :16]
    assert memory.view == rows.numpy().tobytes()
    assert len(driver.launches) == 2


def store_three_plans(copier):
    memory = pinned_memory(copier, 4096)
    copies = [Copy(*one_row_pages(96), (Extent(96 * index, 96),)) for index in range(3)]
    copier.store(memory, copies)
    assert memory.view[:288] == b"".join(c.pages.buffers[0][96:].numpy().tobytes() for c in copies)


def test_reusing_tables_before_their_upload_has_run_is_caught(copier, driver):
    store_three_plans(copier)
    record = driver.record
    driver.record = lambda event, stream: len(driver.launches) == 6 and record(event, stream)
    with pytest.raises(AssertionError):
        store_three_plans(copier)


def test_tables_that_can_never_fit_are_refused(copier, monkeypatch):
    monkeypatch.setattr(tiles, "TABLES_BYTES", 100)
    with pytest.raises(GeometryError, match="too large for the kernel"):
        store_three_plans(copier)


@pytest.mark.parametrize(
    ("target", "wide_load", "wide_store"),
    [
        (("cuda", 90, 32), r"ld\.global\S*\.v4\.b32", r"st\.global\S*\.v4\.b32"),
        (("cuda", 100, 32), r"ld\.global\S*\.v4\.b32", r"st\.global\S*\.v4\.b32"),
        (("hip", "gfx942", 64), "global_load_dwordx4", "global_store_dwordx4"),
    ],
    ids=["sm_90", "sm_100", "gfx942"],
)
def test_it_compiles_to_16_byte_accesses_only_where_aligned(
    target, wide_load, wide_store, tmp_path, monkeypatch
):
    from triton.backends.compiler import GPUTarget

    from vllm_kvplug.transfer.gpu_kernel import compile_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    aligned, unaligned = (compile_kernel(each, GPUTarget(*target)) for each in (16, 1))
    language = "ptx" if target[0] == "cuda" else "amdgcn"
    assert re.search(wide_load, aligned.asm[language])
    assert re.search(wide_store, aligned.asm[language])
    assert not re.search(wide_store, unaligned.asm[language])
    for kernel in (aligned, unaligned):
        assert kernel.kernel.startswith(b"\x7fELF")
        assert kernel.metadata.shared == 0
