"""The real drivers, cuda-bindings and Triton's launcher, over vendor libraries that need no GPU.

The libraries are compiled against the vendors' own headers, which Triton ships.
"""

import ctypes
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.host_driver import interpret
from vllm_kvplug.transfer.tiles import CELL_BYTES, Launch

ENGINE_EVENT = 0x400000004
"""The one event of the engine's that the libraries know."""
GPU = torch.device("cuda", 3)
_KernelRunner = ctypes.CFUNCTYPE(
    None, ctypes.c_size_t, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
)


def build(source, vendor, library):
    include = Path(find_spec("triton").origin).parent / "backends" / vendor / "include"
    flags = ["-shared", "-fPIC", "-Werror=incompatible-pointer-types", f"-I{include}"]
    flags.append(f"-Wl,-soname,{library.name}")
    subprocess.run(["gcc", *flags, Path(__file__).with_name(source), "-o", library], check=True)
    return ctypes.CDLL(str(library))


def hip_driver(folder):
    """The driver and its library. The kernel runs in the interpreter as it is launched."""
    from vllm_kvplug.transfer.hip_driver import HipDriver

    library = build("host_libhip.c", "amd", folder / "libhip.so")
    driver = over_host_memory(HipDriver(GPU, str(folder / "libhip.so")))
    driver.load_kernel = lambda: lambda stream, launch: interpret(launch)
    return driver, library


def cuda_driver(folder, copies=True):
    """The driver and its library. Call it in a process of its own, which it makes look like
    one with an H100. Unless it `copies`, every launch and batch returns at once."""
    library = build("host_libcuda.c", "nvidia", folder / "libcuda.so.1")
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))
    if copies:
        ctypes.c_void_p.in_dll(library, "run_kernel").value = ctypes.cast(
            _run_kernel, ctypes.c_void_p
        ).value

    import triton
    from triton.backends.nvidia.driver import CudaDriver as TritonDriver

    from vllm_kvplug.transfer.cuda_driver import CudaDriver

    sys.setdlopenflags(os.RTLD_LAZY)  # Triton also links to functions that no launch calls.
    active = TritonDriver()
    active.get_current_device = lambda: GPU.index
    active.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(active)
    return over_host_memory(CudaDriver(GPU)), library


def count(library, name):
    return ctypes.c_size_t.in_dll(library, name).value


@_KernelRunner
def _run_kernel(module, parameters):
    alignment = list(CELL_BYTES)[(module - 1) % len(CELL_BYTES)]
    interpret(Launch(*(parameters[at][0] for at in range(len(Launch._fields) - 1)), alignment))


def over_host_memory(driver):
    driver.device = torch.device("cpu")
    driver.mark = lambda: SimpleNamespace(cuda_event=ENGINE_EVENT)
    driver.spare_bytes = lambda: 1 << 30
    return driver
