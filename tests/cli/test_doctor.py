import json
import resource
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.commands import free_address, kvplug
from tests.support.dict_tier import DictTier
from tests.support.pools import NEWER_KVPLUG, PoolProcess, wait_until
from tests.support.prompts import HYBRID, Prompt
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.doctor import host, run_checks, tiers, versions
from vllm_kvplug.prefix.queries import SearchChunks
from vllm_kvplug.rpc.protocol import PROTOCOL_VERSION
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.storage.verbs import VerbsPort

SECRET = "a dummy secret for peers"
PORT = VerbsPort("mlx5_0", 1, "ib", 400)


def troubles(settings):
    """What is not ok, by check. Each comes with something to do."""
    findings = [finding for finding in run_checks(settings) if finding.status != "ok"]
    assert all(finding.fix for finding in findings)
    return {f.check: f"{f.status}: {f.detail} {f.fix}" for f in findings}


@pytest.fixture(autouse=True)
def plain_host(monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    monkeypatch.setattr(host, "active_ports", list)


@pytest.fixture
def vacant(tmp_path):
    return lambda **more: Settings.parse({"socket": tmp_path / "new/s"} | more)


def test_the_defaults_pass_and_nothing_is_created(vacant, tmp_path):
    assert troubles(vacant()) == {}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "check", "said"),
    [
        ({"numa_nodes": "999"}, "pages", "Change numa_nodes"),
        ({"pool_size": "900TiB"}, "memory", "Set pool_size to"),
        ({"autostart": False}, "socket", "kvplug serve"),
        ({"socket": "/dev/null/s"}, "socket", "/dev/null is not a folder"),
        ({"socket": "/dev/null"}, "socket", "not a socket"),
        ({"pool_command": "/nowhere/kvplug"}, "pool_command", "cannot run"),
        ({"listen": "rdma://127.0.0.1:0"}, "rdma", "use tcp://"),
        ({"listen": "tcp://127.0.0.1:0"}, "listen", "KVPLUG_PEER_SECRET"),
    ],
)
def test_what_is_wrong_is_named_with_its_fix(vacant, monkeypatch, settings, check, said):
    monkeypatch.delenv("KVPLUG_PEER_SECRET", raising=False)
    assert said in troubles(vacant(**settings))[check]


@pytest.mark.parametrize(
    ("listen", "limit_bytes", "status"),
    [
        ("rdma://127.0.0.1:0", 1 << 16, "failed"),
        ("127.0.0.1:0", 1 << 16, "warning"),
        ("tcp://127.0.0.1:0", 1 << 16, "ok"),
        ("rdma://127.0.0.1:0", 2 << 30, "ok"),
    ],
)
def test_a_low_memlock_limit_matters_only_to_rdma(vacant, monkeypatch, listen, limit_bytes, status):
    monkeypatch.setattr(host, "active_ports", lambda: [PORT])
    monkeypatch.setattr(host, "_may_lock_any_amount", lambda: False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit_bytes, limit_bytes))
    assert host.check_memlock(vacant(listen=listen), 1 << 30).status == status


def test_an_rdma_port_needs_its_device_file(vacant, monkeypatch, tmp_path):
    monkeypatch.setattr(host, "active_ports", lambda: [PORT])
    monkeypatch.setattr(host, "_VERBS_FILES", tmp_path)
    settings = vacant(storage="mooncake://127.0.0.1:1?protocol=rdma")
    assert host.check_rdma(settings).status == "failed"
    (tmp_path / "uverbs0").touch()
    assert host.check_rdma(settings).detail == "mlx5_0:1 ib 400 Gb/s"


def test_an_untested_engine_or_an_excluded_plugin_is_reported(vacant, monkeypatch):
    monkeypatch.setattr(versions, "_version", {"vllm": "0.35.1", "sglang": "0.5.9rc1"}.get)
    assert list(troubles(vacant())) == ["sglang"]
    monkeypatch.setenv("VLLM_PLUGINS", "lora_filesystem_resolver")
    assert "Add kvplug" in troubles(vacant())["vllm"]


def test_a_tier_that_returns_other_bytes_fails_its_round_trip():
    class Forgetful(DictTier):
        def get(self, records, timeout_s):
            self.stored = {
                id: data[:-1] + bytes([~data[-1] & 255]) for id, data in self.stored.items()
            }
            return super().get(records, timeout_s)

    memory = create_memory(1 << 20)
    for tier, status in ((DictTier(), "ok"), (Forgetful(), "failed")):
        tier.view = memory.view
        assert tiers._round_trip(tier, memory, "mend it").status == status
        assert not tier.stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "said"), [("os.abort()", "crashed"), ("signal.pause()", "answer")]
)
def test_a_tier_that_crashes_or_hangs_is_a_finding(vacant, tmp_path, monkeypatch, body, said):
    (command := tmp_path / "kvplug").write_text(f"#!{sys.executable}\nimport os, signal\n{body}")
    command.chmod(0o700)
    monkeypatch.setattr(tiers, "START_TIMEOUT_S", 0.3 if said == "answer" else 60)
    (finding,) = tiers.check_tiers(vacant(pool_command=command, storage="tcp://127.0.0.1:1"))
    assert finding.status == "failed"
    assert said in finding.detail


@pytest.mark.slow
def test_a_frozen_or_differing_pool_is_reported(pool):
    assert troubles(pool.settings) == {}
    assert "64 MiB, not 1 GiB" in troubles(pool.settings_with(pool_size="1GiB"))["pool"]
    pool.freeze()
    assert troubles(pool.settings_with(pool_timeout=0.1))["socket"].count("kvplug stop") == 1
    with PoolProcess(command=NEWER_KVPLUG) as newer:
        said = troubles(newer.settings)["socket"]
    assert f"speaks protocol {PROTOCOL_VERSION + 1}" in said
    assert said.count("kvplug stop") == 1


@pytest.mark.slow
def test_a_peer_passes_while_it_runs_and_fails_once_it_is_gone(monkeypatch):
    monkeypatch.setenv("KVPLUG_PEER_SECRET", SECRET)
    url = f"tcp://{free_address()}"
    with PoolProcess("--listen", url) as peer, PoolProcess("--storage", url) as pool:
        assert troubles(pool.settings_with(storage=url, pool_size="64MiB")) == {}
        peer.kill()
        pool.client(HYBRID).call(SearchChunks(Prompt.numbered(1).chain, wait_s=30))
        wait_until(lambda: not pool.stats().tiers[url]["up"])
        ended = kvplug("doctor", "--json", "--socket", pool.socket, "--storage", url)
    report = json.loads(ended.stdout)
    assert (ended.returncode, report["ok"]) == (1, False)
    assert [c["check"] for c in report["checks"] if c["status"] == "failed"] == ["pool", "tier 1"]
    assert SECRET not in ended.stdout


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lmcache"), reason="needs LMCache: run scripts/setup-lmcache.sh")
def test_a_disk_is_checked_through_pool_command_and_left_empty(vacant, tmp_path):
    command = Path(sys.executable).with_name("kvplug")
    assert troubles(vacant(storage=f"lmcache+fs://{tmp_path}", pool_command=command)) == {}
    assert not list((tmp_path / "kvplug").iterdir())
