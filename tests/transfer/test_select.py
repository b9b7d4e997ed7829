import os
import subprocess
import sys

import pytest
import torch

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.transfer import kernel
from vllm_kvplug.transfer.cpu import CpuCopier
from vllm_kvplug.transfer.plain import PlainCopier
from vllm_kvplug.transfer.select import copier_for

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


@pytest.mark.slow
def test_a_damaged_compiler_cache_only_costs_time(tmp_path):
    script = "from vllm_kvplug.transfer.kernel import execute; assert execute.signatures"
    command, env = [sys.executable, "-c", script], {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=env, check=True)
    [code] = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    subprocess.run(command, env=env, check=True)
