"""`kvplug doctor --gpu`, on the emulated driver."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.pools import KVPLUG
from vllm_kvplug.cli.gpu_check import run
from vllm_kvplug.cli.main import app
from vllm_kvplug.errors import ConfigError

pytestmark = pytest.mark.slow
NOT_OURS = ("vllm", "sglang", "lmcache", "zmq", "numba")


@pytest.fixture
def run_part(pool, monkeypatch):
    from tests.support.emulated_machine import EmulatedMachine, shrink
    from vllm_kvplug.cli.gpu_check import parts

    shrink(monkeypatch.setattr)
    return lambda part, fault=None: list(parts.run(part, pool.socket, EmulatedMachine(fault)))


def statuses(findings):
    return [(finding.check, finding.status) for finding in findings]


@pytest.mark.parametrize("part", ["dma", "staged"])
def test_a_sound_copier_passes_and_is_measured(run_part, part):
    findings = run_part(part)[:3]
    assert statuses(findings) == [(f"{part} {step}", "ok") for step in ("order", "bytes", "speed")]
    assert findings[-1].figures["case"] == "runs of 4 KiB"
    assert findings[-1].figures["size_bytes"] == 8 * 16 * 4096


def test_a_missed_target_is_a_warning_with_its_figures(run_part):
    order, bytes_, speed, *decodes = run_part("auto")
    assert (bytes_.status, order.status, speed.status) == ("ok", "ok", "warning")
    assert "1000 is expected" in speed.detail
    assert [each.figures["step_ms"] >= 1 for each in decodes] == [True, True]


def test_pinning_is_measured_at_start_up_and_while_serving(run_part):
    findings = run_part("pinning")
    assert [each.figures["pinned_bytes"] for each in findings] == [64 << 20, 64 << 20]


@pytest.mark.parametrize(
    ("fault", "check", "detail"),
    [
        ("ignores the event", "mapped order", "before the compute stream had written"),
        ("waits for the device", "mapped order", "waited for later work"),
        ("drops a copy from long batches", "mapped bytes", "wrong bytes were stored"),
    ],
)
def test_a_planted_fault_is_found(run_part, fault, check, detail):
    [finding] = [each for each in run_part("mapped", fault) if each.check == check]
    assert finding.status == "failed"
    assert detail in finding.detail


def test_a_crash_costs_only_the_rest_of_its_part(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[2])
    script = f"import sys, runpy; sys.modules.update(dict.fromkeys({NOT_OURS})); "
    script += "runpy.run_module('tests.support.emulated_machine', run_name='__main__')"
    monkeypatch.setattr(run, "PART_COMMAND", (sys.executable, "-c", script))
    monkeypatch.setattr(run, "PARTS", ("device", "kernel", "mapped"))
    monkeypatch.setattr(run, "POOL_SIZE", "64MiB")
    path = tmp_path / "report.json"
    result = CliRunner().invoke(app, ["doctor", "--gpu", "--report", str(path)])
    report = json.loads(path.read_text())
    assert (result.exit_code, report["ok"]) == (1, False)
    assert [(each["check"], each["status"]) for each in report["checks"]] == [
        ("device", "ok"),
        ("kernel order", "ok"),
        ("kernel", "failed"),
        ("mapped order", "ok"),
        ("mapped bytes", "ok"),
    ]
    assert "Killed" in result.stdout


def test_a_part_that_hangs_is_ended_and_reported(monkeypatch):
    monkeypatch.setattr(run, "PART_COMMAND", (sys.executable, "-c", "import time; time.sleep(99)"))
    monkeypatch.setattr(run, "TOTAL_S", 0.1)
    [finding] = run.run_gpu_checks()
    assert finding.status == "failed"
    assert "did not finish" in finding.detail


def test_with_no_gpu_it_says_so_and_exits_1(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*KVPLUG, "doctor", "--gpu", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    [check] = json.loads(result.stdout)["checks"]
    assert check["detail"].startswith("no GPU")
    assert (tmp_path / "kvplug-gpu.json").read_text().strip() == result.stdout.strip()


def test_a_report_that_cannot_be_written_is_refused_before_the_checks(tmp_path):
    arguments = ["doctor", "--gpu", "--report", str(tmp_path / "no" / "report.json")]
    with pytest.raises(ConfigError, match="No such file"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
