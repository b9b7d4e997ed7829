import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.copies import one_row_pages
from tests.support.host_driver import HostDriver, pinned_memory
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.transfer import kernel, select
from vllm_kvplug.transfer.copier import Copy
from vllm_kvplug.transfer.cpu import CpuCopier
from vllm_kvplug.transfer.plain import PlainCopier
from vllm_kvplug.transfer.select import copier_for, gpu_copier

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["cpu", "cpu:0"])
def test_host_memory_gets_the_compiled_copier(name, caplog):
    assert isinstance(copier_for(torch.device(name)), CpuCopier)
    assert not caplog.records


@pytest.mark.parametrize("broken", [kernel.STORE, kernel.LOAD, kernel.ZERO])
def test_a_copier_that_gets_a_byte_wrong_is_not_used(broken, monkeypatch, caplog):
    execute = kernel.execute
    monkeypatch.setattr(kernel, "execute", lambda a, *plan: a == broken or execute(a, *plan))
    assert isinstance(copier_for(CPU), PlainCopier)
    assert "wrong bytes" in caplog.text


def test_without_numba_plain_torch_copies(monkeypatch, caplog):
    for module in ("vllm_kvplug.transfer.cpu", "vllm_kvplug.transfer.kernel"):
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.delattr("vllm_kvplug.transfer.kernel", raising=False)
    monkeypatch.setitem(sys.modules, "numba", None)
    assert isinstance(copier_for(CPU), PlainCopier)
    assert "numba" in caplog.text


def test_a_device_that_cannot_be_copied_stops_start_up():
    with pytest.raises(ConfigError, match="meta"):
        copier_for(torch.device("meta"))


def broken_driver(*methods):
    """Each of `methods` reports success, and copies nothing."""
    driver = HostDriver()
    if "dma" in methods:
        driver.copy = lambda *arguments: None
    if "kernel" in methods:
        driver.run_kernel = lambda launch: None
    return driver


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_copy", "broken", "used"),
    [
        ("auto", [], (True, True)),
        ("auto", ["dma"], (False, True)),
        ("auto", ["kernel"], (True, False)),
        ("dma", ["kernel"], (True, False)),
        ("kernel", ["dma"], (False, True)),
    ],
)
def test_a_gpu_uses_the_methods_that_are_wanted_and_work(gpu_copy, broken, used, caplog):
    copier = gpu_copier(broken_driver(*broken), gpu_copy)
    assert (copier.use_dma, copier.kernel is not None) == used
    assert len(caplog.records) == (len(broken) if gpu_copy == "auto" else 0)


def test_a_platform_that_refuses_every_pin_is_staged_with_one_warning(caplog):
    def refuse(address, size_bytes):
        raise OSError("not supported")

    driver = HostDriver()
    driver.pin = refuse
    copier = gpu_copier(driver, "dma")
    memory, copy = pinned_memory(copier, 1 << 20), Copy(*one_row_pages(100), (Extent(0, 100),))
    copier.store(memory, [copy])
    assert memory.view[:100] == copy.pages.buffers[0][100:].numpy().tobytes()
    [warning] = caplog.messages
    assert "1 MiB" in warning


def test_a_forced_method_that_fails_stops_start_up(monkeypatch):
    monkeypatch.setattr(select, "driver_for", lambda device: broken_driver("dma"))
    monkeypatch.setattr(select.torch, "empty", lambda size, device: SimpleNamespace(device=device))
    with pytest.raises(ConfigError, match=r"gpu_copy=dma does not work on cuda:0.*wrong bytes"):
        copier_for(torch.device("cuda", 0), "dma")


def test_a_gpu_on_which_no_method_works_names_both_faults():
    with pytest.raises(RuntimeError, match=r"dma: .*wrong bytes; kernel: .*wrong bytes"):
        gpu_copier(broken_driver("dma", "kernel"))


@pytest.mark.slow
def test_a_damaged_compiler_cache_only_costs_time(tmp_path):
    script = "from vllm_kvplug.transfer.kernel import execute; assert execute.signatures"
    command, env = [sys.executable, "-c", script], {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=env, check=True)
    [code] = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    subprocess.run(command, env=env, check=True)
