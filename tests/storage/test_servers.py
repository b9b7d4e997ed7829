"""What only Redis and S3 need: logins, a server that is full, and objects that expire."""

import pytest

from tests.storage.backends import S3, TIMEOUT_S, Redis
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.storage.record import record_name

pytestmark = pytest.mark.slow

on_redis = pytest.mark.parametrize("backend", [Redis], indirect=True)
on_s3 = pytest.mark.parametrize("backend", [S3], indirect=True)


def read_back(tier, shelf, record):
    place = shelf.blank(record)
    return tier.get([place], TIMEOUT_S) == [True] and shelf.read(place) == shelf.read(record)


@on_redis
def test_a_wrong_redis_password_is_refused(backend, open_on_shelf, monkeypatch):
    monkeypatch.setenv("REDIS_PASSWORD", "dummy-but-wrong")
    with pytest.raises(ConfigError, match="REDIS_PASSWORD") as raised:
        open_on_shelf(backend.spec)
    assert "dummy" not in str(raised.value)


@on_redis
def test_a_table_reaches_the_same_records_as_a_url(backend, tier, shelf, open_on_shelf):
    tier.put([record := shelf.sealed("kept", 5000)], TIMEOUT_S)
    backend.client().execute_command("ACL SETUSER me on >dummy +@all ~kvplug*")
    login = {"username": "me", "password": "dummy"}
    table = {"type": "resp", "host": "127.0.0.1", "port": backend.port, **login}
    assert read_back(open_on_shelf(table), shelf, record)
    assert "me" in {client["user"] for client in backend.client().client_list()}


@on_redis
def test_a_full_redis_refuses_writes_and_still_serves(backend, tier, shelf):
    tier.put([kept := shelf.sealed("kept", 5000)], TIMEOUT_S)
    backend.client().config_set("maxmemory", 1)
    assert tier.put([later := shelf.sealed("later", 5000)], TIMEOUT_S) == [False]
    assert read_back(tier, shelf, kept)
    backend.client().config_set("maxmemory", 0)
    assert tier.put([later], TIMEOUT_S) == [True]
    assert read_back(tier, shelf, later)


@on_redis
def test_redis_counts_a_question_as_a_use(backend, tier, shelf):
    redis = backend.client()
    redis.config_set("maxmemory-policy", "allkeys-lfu", "lfu-log-factor", 0, "lfu-decay-time", 0)
    tier.put([marker := shelf.sealed("marker", 1)], TIMEOUT_S)
    (name,) = redis.keys()
    uses = redis.object("freq", name)
    tier.exists([marker.id], TIMEOUT_S)
    assert redis.object("freq", name) == uses + 1


@on_s3
def test_a_wrong_s3_bucket_or_login_is_refused_by_name(backend, open_on_shelf, monkeypatch):
    with pytest.raises(ConfigError, match="NoSuchBucket"):
        open_on_shelf(backend.spec.replace("bucket", "pail"))
    for variable, code in [
        ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"),
    ]:
        monkeypatch.setenv(variable, "dummy-but-wrong")
        with pytest.raises(ConfigError, match=code) as raised:
            open_on_shelf(backend.spec)
        assert "dummy" not in str(raised.value)


@on_s3
def test_temporary_s3_credentials_work(backend, shelf, open_on_shelf, monkeypatch):
    role = {"RoleArn": "arn:aws:iam::0:role/dummy", "RoleSessionName": "dummy"}
    login = backend.client("sts").assume_role(**role)["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", login["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", login["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", login["SessionToken"])
    (tier := open_on_shelf(backend.spec)).put([record := shelf.sealed("a", 5000)], TIMEOUT_S)
    assert read_back(tier, shelf, record)


@on_s3
def test_a_bucket_that_is_gone_is_a_fault_with_a_name(backend, tier, shelf):
    backend.client().delete_bucket(Bucket="bucket")
    with pytest.raises(TierError, match="NoSuchBucket"):
        tier.put([shelf.sealed("a", 5000)], TIMEOUT_S)


@on_s3
def test_an_expired_object_is_missed_in_time(backend, tier, shelf, monkeypatch):
    tier.put([record := shelf.sealed("a", 1)], TIMEOUT_S)
    key = f"some/prefix/kvplug@00000000@0@{record_name(record.id)}"
    backend.client().delete_object(Bucket="bucket", Key=key)
    monkeypatch.setattr("vllm_kvplug.storage.lmcache.adapter._MAX_AGE_S", 0)
    assert tier.exists([record.id], TIMEOUT_S) == [False]


@on_s3
def test_a_read_that_fails_is_not_taken_for_damage(backend, tier, shelf, monkeypatch):
    tier.put([record := shelf.sealed("a", 5000)], TIMEOUT_S)
    monkeypatch.setattr("vllm_kvplug.storage.lmcache.adapter.Adapter.load", lambda *_: [False])
    assert tier.get([shelf.blank(record)], TIMEOUT_S) == [False]
