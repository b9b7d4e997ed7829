"""Run with `pytest tests/transfer/test_gpu.py`. Needs no engine, numba or hypothesis."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.copies import check_random_copies, one_row_pages
from tests.support.host_driver import pinned_memory
from vllm_kvplug.shm.memory import SEGMENT_BYTES, backed_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Copy
from vllm_kvplug.transfer.gpu import GpuCopier
from vllm_kvplug.transfer.plain import PlainCopier
from vllm_kvplug.transfer.select import copier_for

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
GPU = torch.device("cuda", 0)
ROW_BYTES = 1 << 20
SLOW_KERNEL_CYCLES = 10**9


@functools.cache
def forced(method):
    if method == "dma" and torch.version.hip:
        pytest.skip("not an NVIDIA GPU")
    copier = copier_for(GPU, method)
    assert isinstance(copier, GpuCopier)
    return copier


@pytest.fixture(params=["dma", "kernel"])
def batched(request):
    return forced(request.param)


@pytest.fixture(params=["dma", "kernel", "plain"])
def copier(request):
    return PlainCopier(GPU) if request.param == "plain" else forced(request.param)


@pytest.fixture
def copy():
    return Copy(*one_row_pages(ROW_BYTES, GPU), (Extent(0, ROW_BYTES),))


def row_of(copy):
    return copy.pages.buffers[0][ROW_BYTES:].cpu().numpy().tobytes()


def on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *arguments).result()


def test_the_projected_bytes_move_and_no_others(copier):
    for seed in range(200):
        check_random_copies(copier, GPU, random.Random(seed), word_bytes=16 if seed % 2 else 1)


def test_copies_wait_for_the_work_that_was_marked(copier, copy):
    memory, buffer = pinned_memory(copier, ROW_BYTES), copy.pages.buffers[0]
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        buffer.fill_(7)
        on_a_thread(copier.store, memory, [copy], copier.mark())
        assert bytes(memory.view) == b"\7" * ROW_BYTES
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        buffer.fill_(9)
        on_a_thread(copier.load, memory, [copy], (), copier.mark())
        assert row_of(copy) == b"\7" * ROW_BYTES


def test_copies_neither_wait_for_later_work_nor_take_device_memory(batched, copy):
    memory = pinned_memory(batched, ROW_BYTES)
    torch.cuda.reset_peak_memory_stats(GPU)
    mark = batched.mark()
    torch.cuda._sleep(5 * SLOW_KERNEL_CYCLES)
    batched.store(memory, [copy], mark)
    batched.load(memory, [copy], after=mark)
    assert not torch.cuda.current_stream(GPU).query()
    assert torch.cuda.max_memory_allocated(GPU) == torch.cuda.memory_allocated(GPU)
    assert bytes(memory.view) == row_of(copy)


def test_pinning_and_copying_leave_a_graph_capture_valid(batched, copy):
    memory, graph = backed_memory(ROW_BYTES), torch.cuda.CUDAGraph()
    counter = torch.zeros(1, device=GPU).add_(1)
    with torch.cuda.graph(graph):
        on_a_thread(batched.prepare, memory)
        on_a_thread(batched.store, memory, [copy])
        counter.add_(1)
    graph.replay()
    assert counter.item() == 2
    assert bytes(memory.view) == row_of(copy)


def test_a_replaced_pool_gets_the_bytes_in_every_segment(batched, copy, caplog):
    offsets = SEGMENT_BYTES - ROW_BYTES, SEGMENT_BYTES
    copies = [Copy(copy.pages, copy.region, (Extent(offset, ROW_BYTES),)) for offset in offsets]
    for _ in range(3):
        memory = pinned_memory(batched, SEGMENT_BYTES + ROW_BYTES)
        batched.store(memory, copies, batched.mark())
        assert bytes(memory.view[offsets[0] :]) == 2 * row_of(copy)
        del memory
    assert not caplog.records
