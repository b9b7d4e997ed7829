"""Our calls, against a library that is compiled from NVIDIA's own declarations."""

import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.copies import one_row_pages
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer.copier import Copy
from vllm_kvplug.transfer.cuda import CudaCopier
from vllm_kvplug.transfer.cuda_driver import CudaDriver


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    headers = [
        *Path("/usr/local").glob("cuda*/include/cudaTypedefs.h"),
        *Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cudaTypedefs.h"),
    ]
    headers = [h for h in headers if "cuMemcpyBatchAsync_v12080" in h.read_text()]
    if not headers or not shutil.which("gcc"):
        pytest.skip("needs `apt install gcc` and `pip install nvidia-cuda-runtime`")
    path = tmp_path_factory.mktemp("cuda") / "libcuda.so"
    source = Path(__file__).with_name("host_libcuda.c")
    flags = ["-shared", "-fPIC", "-Werror=incompatible-pointer-types", f"-I{headers[0].parent}"]
    subprocess.run(["gcc", *flags, source, "-o", path], check=True)
    return str(path)


def test_a_round_trip_calls_the_driver_as_it_is_declared(library):
    libcuda = ctypes.CDLL(library)
    pinned_bytes, unpins, waits = (
        ctypes.c_size_t.in_dll(libcuda, name) for name in ("pinned_bytes", "unpins", "waits")
    )
    copier = CudaCopier(torch.device("cpu"), CudaDriver(3, library))
    pinned_bytes.value = 0
    memory, after = create_memory(65_536), SimpleNamespace(cuda_event=0x400000004)
    copy = Copy(*one_row_pages(100), (Extent(500, 40), Extent(7, 60)))
    row = copy.pages.buffers[0][100:]
    expected = row.numpy().tobytes()

    copier.store(memory, [copy], after)
    assert bytes(memory.view[500:540]) + bytes(memory.view[7:67]) == expected
    row.zero_()
    copier.load(memory, [copy], after=after)
    assert row.numpy().tobytes() == expected
    del memory
    assert (pinned_bytes.value, unpins.value, waits.value) == (65_536, 1, 2)
    assert libcuda.is_restored()


def test_a_failing_call_is_named_and_leaves_the_thread_as_it_was(library):
    driver = CudaDriver(3, library)
    with pytest.raises(OSError, match="cuStreamWaitEvent failed with CUDA error 1"):
        driver.wait_on_stream(driver.stream(), 0)
    assert ctypes.CDLL(library).is_restored()


def test_a_driver_without_batched_copies_is_refused():
    with pytest.raises(OSError, match=r"12\.8"):
        CudaDriver(0, "libc.so.6")
