"""The files in examples/ use commands, settings and metrics that exist."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.commands import options_of
from tests.support.metrics import pool_samples, vllm_samples
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.headroom import choose_pool_bytes
from vllm_kvplug.sizes import parse_size

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_service_runs_the_example_config_in_its_runtime_folder():
    unit = configparser.ConfigParser()
    unit.read(EXAMPLES / "kvplug.service")
    config = Path(options_of(shlex.split(unit["Service"]["ExecStart"]))["config"])
    settings = Settings.parse({"config": EXAMPLES / config.name})
    assert options_of(shlex.split(unit["Service"]["ExecReload"]))["config"] == str(config)
    assert settings.socket.parent == Path("/run", unit["Service"]["RuntimeDirectory"])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs apt-get install systemd")
def test_systemd_accepts_the_service(tmp_path):
    text = (EXAMPLES / "kvplug.service").read_text()
    (unit := tmp_path / "kvplug.service").write_text(
        text.replace("/opt/kvplug/bin/kvplug", sys.executable)
    )
    ended = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert ended.returncode == 0
    assert "kvplug.service" not in ended.stderr


def test_the_sidecar_fits_its_limit_and_shares_its_socket_with_the_engine():
    pod = yaml.safe_load((EXAMPLES / "kubernetes-sidecar.yaml").read_text())["spec"]
    (pool,), (engine,) = pod["initContainers"], pod["containers"]
    options = options_of(pool["command"])
    settings = Settings.parse({name: options[name] for name in ("pool_size", "metrics")})
    limit_bytes = parse_size(pool["resources"]["limits"]["memory"])
    assert choose_pool_bytes(settings.pool_size, limit_bytes) == 64 << 30
    assert options_of(pool["startupProbe"]["exec"]["command"])["as_json"]
    for container in (pool, engine):
        (socket,) = (v["value"] for v in container["env"] if v["name"] == "KVPLUG_SOCKET")
        assert container["volumeMounts"] == [
            {"name": pod["volumes"][0]["name"], "mountPath": str(Path(socket).parent)}
        ]
    transfer = json.loads(engine["command"][-1])
    assert not Settings.parse(transfer["kv_connector_extra_config"]).autostart


@pytest.mark.parametrize(
    ("of_vllm", "samples"),
    [(False, pool_samples), pytest.param(True, vllm_samples, marks=pytest.mark.slow)],
)
def test_the_dashboard_uses_metrics_and_labels_that_exist(of_vllm, samples):
    labels_of = samples()
    panels = json.loads((EXAMPLES / "grafana-dashboard.json").read_text())["panels"]
    targets = [t for panel in panels for t in panel["targets"] if ("vllm:" in t["expr"]) == of_vllm]
    assert targets
    for target in targets:
        used = re.findall(r"by \((.*?)\)|{{(.*?)}}", target["expr"] + target["legendFormat"])
        labels = set(re.findall(r"\w+", str(used))) - {"instance"}
        names = re.findall(r"[\w:]*kvplug\w*", target["expr"])
        assert names
        assert all(labels <= labels_of[name] for name in names), target
