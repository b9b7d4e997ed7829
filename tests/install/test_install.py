"""The package as users get it: in a clean environment, away from the checkout."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.engine.turns import assert_resumes
from tests.support.pools import PoolProcess
from tests.support.tiny_models import build_tiny_model
from tests.support.vllm_server import CONNECTOR, VllmServer, tokens

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*command, stdin=None):
    return subprocess.check_output(list(map(str, command)), input=stdin, text=True)


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--quiet", "--python", sys.executable, "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(params=["wheel", "git URL"])
def source(request, wheel):
    if request.param == "wheel":
        return wheel
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def engine_environment(tmp_path_factory):
    run(ROOT / "scripts/setup-vllm.sh", folder := tmp_path_factory.mktemp("engine"))
    return folder


def test_the_wheel_holds_the_package_and_its_licences_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"vllm_kvplug"}
    assert {"LICENSE", "NOTICE", "py.typed", "kimi-k3.toml"} <= {Path(n).name for n in names}


def test_it_plans_and_serves_with_no_engine_or_torch(source, tmp_path):
    run(UV, "venv", "--quiet", "--python", sys.executable, venv := tmp_path / "venv")
    run(UV, "pip", "install", "--quiet", "--python", venv, source)
    assert "torch" not in run(UV, "pip", "freeze", "--quiet", "--python", venv)

    kvplug, deployment = venv / "bin/kvplug", ["--tp", 8, "--dcp", 8, "--kv-cache-dtype", "fp8"]
    assert "Kimi-K3" in run(kvplug, "plan", "kimi-k3")
    plan = json.loads(run(kvplug, "plan", "kimi-k3", *deployment, "--json"))
    assert (plan["tokens_per_block"], plan["chunk_tokens"]) == (12_288, 1_536)
    with PoolProcess(command=[kvplug]) as pool:
        assert pool.stats().size_bytes == 64 << 20


def test_it_changes_no_pin_of_the_official_vllm():
    def resolve(*more):
        options = ["--quiet", "--no-annotate", "--no-header", "--python", sys.executable]
        return set(run(UV, "pip", "compile", *options, "-", *more, stdin="vllm==0.35.0").split())

    alone = resolve()
    assert any(pin.startswith("torch==") for pin in alone)
    assert alone <= resolve(ROOT / "pyproject.toml")


def test_importing_the_package_and_its_entry_point_imports_no_engine():
    program = "import sys, vllm_kvplug.engines.vllm, vllm_kvplug.cli.main; print(*sys.modules)"
    assert not {"vllm", "sglang", "torch"} & set(run(sys.executable, "-c", program).split())


@pytest.mark.install
def test_it_does_the_main_job_beside_an_engine(source, engine_environment, tmp_path):
    pip = [engine_environment / "bin/python", "-m", "pip", "-qq"]
    run(*pip, "uninstall", "--yes", "vllm-kvplug")
    freeze = [UV, "pip", "freeze", "--quiet", "--python", engine_environment]
    before = set(run(*freeze).splitlines())
    run(*pip, "install", source)
    assert before < set(run(*freeze).splitlines())

    model = build_tiny_model("light-gdn", tmp_path / "model", avoid_amx=True)
    command = [model, "--kv-transfer-config", json.dumps(CONNECTOR)]
    with PoolProcess(start=False) as pool:
        options = {"vllm": engine_environment / "bin/vllm"}
        options["env"] = {"KVPLUG_SOCKET": str(pool.socket)}
        with VllmServer(*command, **options) as engine:
            first = engine.complete(tokens(3000, "installed"), 20)
            engine.forget()
        with VllmServer(*command, **options) as engine:
            assert_resumes(engine, first)
