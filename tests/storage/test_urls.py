"""A storage setting that cannot work is refused at start-up, and no secret is repeated."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests.storage.backends import ROOT, need_lmcache
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.backends import open_tier

SECRET = "hunter2"
BAD_VALUE = {"type": "fs_native", "base_path": "x"}
"""LMCache quotes the value of a bad `num_read_workers`."""


def refusal(spec, shelf):
    with pytest.raises(ConfigError) as raised:
        open_tier(spec, shelf.memory)
    assert SECRET not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        (f"redis://:{SECRET}@127.0.0.1", "lmcache+redis://"),
        (f"lmcache+redis://:{SECRET}@127.0.0.1:1", "environment"),
        (f"lmcache+redis://me:{SECRET}/x@127.0.0.1:1", "port"),
        ("lmcache+redis://127.0.0.1:99999", "port"),
        ({"password": SECRET}, "type"),
    ],
)
def test_a_malformed_spec_is_refused(spec, advice, shelf):
    assert advice in refusal(spec, shelf)


def test_the_manual_s_example_parses():
    (example,) = re.findall("```toml(.*?)```", (ROOT / "docs/storage.md").read_text(), re.DOTALL)
    url, table = Settings.parse(tomllib.loads(example)).storage
    assert (url, table["type"]) == ("lmcache+fs:///mnt/nvme/kv", "fs")


@pytest.mark.slow
def test_without_lmcache_the_pool_says_what_to_install(tmp_path):
    kvplug = "import sys; sys.modules['lmcache'] = None; import vllm_kvplug.cli.main as m; m.main()"
    flags = ["--socket", tmp_path / "s", "--storage", f"lmcache+fs://{tmp_path}"]
    command = [sys.executable, "-c", kvplug, "serve", "--pool-size", "1MiB", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode
    assert 'pip install ".[lmcache]"' in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.slow
def test_lmcache_s_telemetry_stays_off(monkeypatch, open_on_shelf, tmp_path):
    need_lmcache()
    monkeypatch.delenv("LMCACHE_TRACK_USAGE", raising=False)
    monkeypatch.delenv("DO_NOT_TRACK", raising=False)
    open_on_shelf(f"lmcache+fs://{tmp_path}")
    from lmcache.usage_telemetry.identity import is_usage_tracking_enabled

    assert not is_usage_tracking_enabled()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("lmcache+fs://relative/path", "three slashes"),
        ("lmcache+fs://{tmp}/file/below", "Not a directory"),
        ("lmcache+fs://{tmp}?size=lots", "not a size"),
        ("lmcache+fs://{tmp}?size=100", "too small"),
        ("lmcache+fs://{tmp}?limit=1GiB", "size"),
        (f"lmcache+redis://127.0.0.1:1?password={SECRET}", "no options"),
        ("lmcache+redis://127.0.0.1:1/three", "database"),
        ("lmcache+s3:///prefix?endpoint=http://127.0.0.1:1", "BUCKET"),
        (f"lmcache+s3://bucket?endpoint=http://me:{SECRET}@127.0.0.1:1", "endpoint"),
        ({"type": "no_such_adapter", "password": SECRET}, "no_such_adapter"),
        ({"type": "fs_native", "secret": SECRET}, "base_path"),
        ({**BAD_VALUE, "num_read_workers": SECRET, "token": SECRET}, "***"),
        ({"type": "fs_native", "eviction": {}}, "eviction"),
        ({**BAD_VALUE, "num_read_workers": SECRET, "more": [{"auth": {"x": SECRET}}]}, "***"),
        ({**BAD_VALUE, "num_read_workers": f"valkey://me:{SECRET}@127.0.0.1"}, "***@127.0.0.1"),
        ({"type": "resp", "password": SECRET}, "host"),
        ({"type": "s3", "aws_secret_access_key": SECRET}, "s3_endpoint"),
    ],
)
def test_an_lmcache_spec_that_cannot_work_is_refused(spec, advice, shelf, tmp_path):
    need_lmcache()
    (tmp_path / "file").touch()
    assert advice in refusal(spec.format(tmp=tmp_path) if isinstance(spec, str) else spec, shelf)
