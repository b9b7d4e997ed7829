"""A storage setting that cannot work is refused at start-up, and no secret is repeated."""

import sys

import pytest

from tests.storage.backends import Redis, need_lmcache
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.urls import open_tier

SECRET = "hunter2"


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


def test_without_lmcache_the_error_says_what_to_install(monkeypatch, shelf, tmp_path):
    monkeypatch.setitem(sys.modules, "lmcache", None)
    assert 'pip install ".[lmcache]"' in refusal(f"lmcache+fs://{tmp_path}", shelf)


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
        ("lmcache+redis://127.0.0.1:1/3", "database"),
        ("lmcache+s3:///prefix?endpoint=http://127.0.0.1:1", "BUCKET"),
        (f"lmcache+s3://bucket?endpoint=http://me:{SECRET}@127.0.0.1:1", "endpoint"),
        ({"type": "no_such_adapter", "password": SECRET}, "no_such_adapter"),
        ({"type": "fs_native", "secret": SECRET}, "base_path"),
        (
            {"type": "fs_native", "num_read_workers": SECRET, "token": SECRET, "base_path": "x"},
            "***",
        ),
        ({"type": "fs_native", "eviction": {}}, "eviction"),
    ],
)
def test_an_lmcache_spec_that_cannot_work_is_refused(spec, advice, shelf, tmp_path):
    need_lmcache()
    (tmp_path / "file").touch()
    assert advice in refusal(spec.format(tmp=tmp_path) if isinstance(spec, str) else spec, shelf)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Redis], indirect=True)
def test_a_wrong_redis_password_is_refused(backend, shelf, monkeypatch):
    monkeypatch.setenv("REDIS_PASSWORD", SECRET)
    assert "REDIS_PASSWORD" in refusal(backend.spec, shelf)
