import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from typer.testing import CliRunner

from vllm_kvplug.cli.bench import copy_cases as cases
from vllm_kvplug.cli.bench import copy_speed as timing
from vllm_kvplug.cli.main import app
from vllm_kvplug.errors import ConfigError, KVPlugError
from vllm_kvplug.transfer.cpu import CpuCopier

CPU = torch.device("cpu")


def bench_copy(*arguments):
    return CliRunner().invoke(app, ["bench", "copy", *arguments], catch_exceptions=False).stdout


def test_every_case_is_reported_as_json_and_as_a_table(monkeypatch):
    monkeypatch.setattr(cases, "CASES", [replace(case, layers=1) for case in cases.CASES])
    monkeypatch.setattr(timing, "measure", partial(timing.measure, min_bytes=1))
    rows, table = json.loads(bench_copy("--json")), bench_copy()
    assert len(rows) == 4
    for row in rows:
        assert row["case"] in table
        assert min(row["store_vs_memcpy"], row["load_vs_memcpy"]) > 0


def test_a_k3_chunk_has_its_published_size():
    assert cases.Workload(cases.CASES[0], 1, CPU).slot_bytes == 2_654_208


@pytest.mark.parametrize("direction", ["store", "load"])
def test_a_copier_that_skips_a_slot_gets_no_figure(direction):
    copier = CpuCopier()
    move = getattr(copier, direction)
    setattr(copier, direction, lambda memory, copies, after=None: move(memory, copies[1:]))
    with pytest.raises(KVPlugError, match="wrong bytes"):
        timing.measure(replace(cases.CASES[0], layers=1), copier, CPU, 1 << 20)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:-1", ""])
def test_a_device_that_is_not_here_is_refused(device):
    with pytest.raises(ConfigError, match="--device"):
        bench_copy("--device", device)


def test_without_torch_the_error_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import vllm_kvplug.cli.main as m; m.main()"
    command = [sys.executable, "-c", script, "bench", "copy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "pip install torch" in result.stderr
