"""What only Redis and S3 need: logins, a server that is full, and objects that expire."""

import os
import weakref

import pytest

from tests.storage.backends import (
    S3,
    TIMEOUT_S,
    Redis,
    RedisCluster,
    RedisDatabase,
    RedisTls,
    S3Errors,
    S3Tls,
    eventually,
)
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.storage.record import record_name

pytestmark = pytest.mark.slow


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


on_redis, on_s3 = on(Redis), on(S3)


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


@on(Redis, RedisDatabase)
def test_a_full_redis_refuses_writes_and_still_serves(backend, tier, shelf):
    tier.put([kept := shelf.sealed("kept", 5000)], TIMEOUT_S)
    backend.client().config_set("maxmemory", 1)
    assert tier.put([later := shelf.sealed("later", 5000)], TIMEOUT_S) == [False]
    assert "maxmemory" in tier.refusal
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


@on(Redis, RedisDatabase)
def test_an_adapter_that_has_seen_many_keys_is_freed(tier, shelf, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.storage.lmcache.adapter._MAX_KEYS", 5)
    first = weakref.ref(tier._adapter._l2)
    records = [shelf.sealed(n, 50_000) for n in range(8)]
    assert all(tier.put([record], TIMEOUT_S) == [True] for record in records)
    assert tier.exists([record.id for record in records], TIMEOUT_S) == [True] * 8
    eventually(lambda: first() is None)


@on(RedisDatabase)
def test_writes_still_queued_at_a_timeout_are_never_sent(backend, tier, shelf):
    adapter = tier._adapter
    backend.freeze()
    with pytest.raises(TierError):
        tier.put([shelf.sealed(n, 5000) for n in range(64)], 0.3)
    backend.thaw()
    adapter.close()
    assert backend.client().info("keyspace")["db3"]["keys"] <= 8  # One per worker thread.


@on(RedisDatabase)
def test_a_redis_url_selects_a_database(backend, tier, shelf, open_on_shelf):
    tier.put([record := shelf.sealed("a", 5000)], TIMEOUT_S)
    assert list(backend.client().info("keyspace")) == ["db3"]
    backend.client().swapdb(0, 3)
    assert not read_back(tier, shelf, record)
    assert read_back(open_on_shelf(backend.spec.removesuffix("/3")), shelf, record)
    with pytest.raises(ConfigError, match="DB index"):
        open_on_shelf(backend.spec + "99")


@on(RedisDatabase)
def test_a_named_user_logs_in_on_every_connection(backend, shelf, open_on_shelf, monkeypatch):
    admin = backend.client()
    admin.execute_command("ACL SETUSER me on >dummy +@all ~kvplug*")
    monkeypatch.setenv("REDIS_USERNAME", "me")
    monkeypatch.setenv("REDIS_PASSWORD", "dummy")
    (tier := open_on_shelf(backend.spec)).put([record := shelf.sealed("a", 5000)], TIMEOUT_S)
    assert read_back(tier, shelf, record)
    assert {client["user"] for client in admin.client_list() if client["db"] == "3"} == {"me"}


@on(RedisTls)
def test_a_redis_certificate_must_be_trusted(backend, open_on_shelf, monkeypatch):
    with pytest.raises(ConfigError, match="mismatch"):
        open_on_shelf(backend.spec.replace("127.0.0.1", "localhost"))
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
        open_on_shelf(backend.spec)


@on(RedisCluster)
def test_a_redis_cluster_is_found_from_one_node(backend, tier, shelf, open_on_shelf):
    records = [shelf.sealed(n, 5000 + n) for n in range(16)]
    ids = [record.id for record in records]
    assert tier.put(records, TIMEOUT_S) == [True] * 16
    assert all(0 < node.client().dbsize() < 16 for node in backend.nodes)
    other = open_on_shelf(backend.nodes[1].spec)
    assert all(read_back(other, shelf, record) for record in records)
    other.discard(ids[:8], TIMEOUT_S)
    assert tier.exists(ids, TIMEOUT_S) == [False] * 8 + [True] * 8
    with pytest.raises(ConfigError, match="cluster mode"):
        open_on_shelf(f"{backend.spec}/3")
    backend.nodes[1].kill()
    with pytest.raises(TierError):
        tier.exists(ids, TIMEOUT_S)


@on(S3Tls)
def test_s3_trusts_a_private_ca_only_by_its_bundle(backend, shelf, open_on_shelf, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with pytest.raises(ConfigError, match="AWS_CA_BUNDLE"):
        open_on_shelf(backend.spec)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(backend.folder / "missing.pem"))
    with pytest.raises(ConfigError, match="AWS_CA_BUNDLE"):
        open_on_shelf(backend.spec)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(backend.authority))
    before = os.environ.get("SSL_CERT_FILE")
    (tier := open_on_shelf(backend.spec)).put([record := shelf.sealed("a", 5000)], 5)
    assert read_back(tier, shelf, record)
    assert os.environ.get("SSL_CERT_FILE") == before


@on(S3Errors)
@pytest.mark.parametrize("error", [(400, "ExpiredToken"), (403, "InvalidToken"), (503, "SlowDown")])
def test_an_s3_error_on_a_lookup_is_named_and_is_no_miss(backend, tier, shelf, monkeypatch, error):
    ids = [shelf.sealed("a", 1).id]
    monkeypatch.setattr("vllm_kvplug.storage.lmcache.s3._PROBE_INTERVAL_S", 0, raising=False)
    assert tier.exists(ids, TIMEOUT_S) == [False]
    backend.error = error
    with pytest.raises(TierError, match=error[1]):
        tier.exists(ids, 0.5)
    backend.error = 404, "NoSuchKey"
    assert tier.exists(ids, TIMEOUT_S) == [False]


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
