"""`kvplug ls` and `kvplug clear`, quotas and pins, on a real pool."""

import re
import time

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from tests.support.commands import manage
from tests.support.conversations import POINTS, TOKENS, Talker, prompt, scope_of
from tests.support.pools import PoolProcess, wait_until
from vllm_kvplug.cli.main import app
from vllm_kvplug.client.admin import clear_pool
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.prefix.owner import Owner, tenant_of
from vllm_kvplug.rpc.protocol import Reserve, Retain
from vllm_kvplug.shm.clears import EVERYTHING, MAX_TARGETS, ClearLog, Target

pytestmark = pytest.mark.slow

SALT = "dummy-secret-salt"
OTHER = replace(scope_of(chunk_bytes=10_000), model="[bold]other\x1b[2J")


def run(pool, *arguments, **options):
    return CliRunner().invoke(app, [*arguments, "--socket", str(pool.socket)], **options)


@pytest.fixture
def talkers(pool):
    talkers = [Talker.of(pool, salt=SALT), Talker.of(pool), Talker.of(pool, OTHER, salt=SALT)]
    for talker in talkers:
        talker.store(TOKENS, POINTS)
    return talkers


def test_ls_lists_by_model_and_tenant_and_never_shows_a_salt(pool, talkers):
    talkers[0].resume(TOKENS)
    rows, tenant = manage(pool, "ls")["contents"], tenant_of(SALT).hex()
    assert [(r["model"], r["tenant"], r["entries"], r["hits"], r["hit_tokens"]) for r in rows] == [
        ("made up", tenant, 12, 1, 2777),
        ("made up", None, 12, 0, 0),
        (OTHER.model, tenant, 12, 0, 0),
    ]
    assert sum(row["size_bytes"] for row in rows) == pool.stats().used_bytes
    assert all(0 <= row["idle_seconds"] <= row["age_seconds"] < 600 for row in rows)
    assert len(manage(pool, "ls", "--salt", SALT, "--model", "made up")["contents"]) == 1

    shown = run(pool, "ls").output
    assert re.search(rf"^\[bold\]other\\x1b\[2J +{tenant} ", shown, re.M)
    told = run(pool, "clear", "--salt", SALT, input="y\n").output
    assert "in 24 entries" in told
    assert SALT not in shown + told + pool.log


def test_clear_removes_only_what_it_names(pool, talkers):
    for arguments, positions in [
        (["--tenant", tenant_of(SALT).hex(), "--model", "made up"], [0, 2777, 2777]),
        (["--model", OTHER.model], [0, 2777, 0]),
        (["--all"], [0, 0, 0]),
    ]:
        assert manage(pool, "clear", *arguments, "--yes")["entries"] == 12
        assert [talker.resume(TOKENS) for talker in talkers] == positions
    assert pool.stats().used_bytes == 0
    talkers[0].store(TOKENS, POINTS)
    assert talkers[0].resume(TOKENS) == 2777


def test_a_bad_argument_or_a_no_changes_nothing(pool, talkers):
    for arguments, cause in [
        ([], "give either --all"),
        (["--all", "--salt", SALT], "give either --all"),
        (["--salt", ""], "cannot be empty"),
        (["--tenant", SALT], "32 digits"),
        (["--salt", SALT, "--tenant", "0" * 32], "not both"),
        (["--model", "made-up"], "knows no model 'made-up'; it knows .*'made up'"),
        (["--model", "m" * 1025], "1,024 characters"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            run(pool, "clear", *arguments, "--yes", catch_exceptions=False)
    for answer in ("n\n", ""):
        assert run(pool, "clear", "--all", input=answer).exit_code == 1
    assert pool.stats().entries == 36


@pytest.mark.parametrize("damage", [b"", b"junk"])
def test_a_request_from_before_a_clear_stores_nothing_even_in_the_next_pool(pool, damage):
    before = Owner(arrived_at=time.time())
    manage(pool, "clear", "--all", "--yes")
    pool.kill()
    with open(f"{pool.socket}.clears", "ab") as file:
        file.write(damage)
    pool.start()
    talker = Talker.of(pool)
    keys = talker.chain(TOKENS).keys(3000)
    assert not talker.call(Reserve(keys, 0, [], [0], before)).chunks
    assert talker.call(Reserve(keys, 0, [], [0], Owner(arrived_at=time.time()))).chunks


def test_a_pool_forgets_no_clear_and_says_when_it_can_take_no_more():
    full = ClearLog({Target(str(n)).digest: 1 for n in range(MAX_TARGETS)})
    with PoolProcess(start=False) as pool:
        pool.socket.with_suffix(".sock.clears").write_bytes(full.encode())
        pool.start()
        with pytest.raises(PoolError, match="clear --all"):
            clear_pool(pool.socket, Target("one more"))
        for target in (Target("7"), EVERYTHING, Target("one more")):
            clear_pool(pool.socket, target)


def test_a_tenant_or_model_at_its_quota_evicts_only_its_own():
    with PoolProcess("--tenant-quota", "25%", "--model-quota", "0.5", size="16MiB") as pool:
        bystanders = Talker.of(pool, salt="quiet"), Talker.of(pool, OTHER)
        for talker in bystanders:
            talker.store(TOKENS, POINTS)
        for salt, share, kept in (("loud", 0.25, bystanders), (None, 0.5, bystanders[1:])):
            loud = Talker.of(pool, salt=salt)
            for seed in range(30):
                loud.store(prompt(seed, 3000), POINTS)
            assert loud.resume(prompt(29, 3000)) == 2777
            largest = manage(pool, "ls")["contents"][0]
            assert share - 0.1 < largest["size_bytes"] / (16 << 20) <= share
            assert all(talker.resume(TOKENS) == 2777 for talker in kept)


def test_a_pin_outlasts_pressure_until_its_time_is_up_and_keeps_to_the_budget():
    with PoolProcess("--pin-budget", "20%", size="4MiB") as pool:
        talker, others = Talker.of(pool), prompt("over budget", 3000)

        def store_and_pin(tokens, seconds):
            talker.store(tokens, POINTS)
            chain = talker.chain(tokens)
            talker.call(Retain(chain.keys(2777), [chain.point_key(2777)], seconds))

        store_and_pin(prompt("brief", 3000), 0.1)
        wait_until(lambda: not manage(pool, "ls")["contents"][0]["pinned_bytes"])
        store_and_pin(TOKENS, 600)
        store_and_pin(others, 600)
        for seed in range(30):
            talker.store(prompt(seed, 3000), POINTS)
            talker.resume(prompt(seed, 3000))
        assert (talker.resume(TOKENS), talker.resume(others)) == (2777, 0)
        assert pool.stats().counters.refused_pins == 1
        manage(pool, "clear", "--all", "--yes")
        assert pool.stats().used_bytes == 0


def test_an_engine_passes_its_rules_to_a_new_pool_and_warns_if_a_running_one_has_others(caplog):
    with PoolProcess(start=False) as pool:
        pool.client(scope_of(), autostart=True, pool_size="4MiB", ttl="2h", tenant_quota="5%")
        rules = {"model_quota": None, "tenant_quota": 0.05, "ttl": 7200, "pin_budget": 0.1}
        assert manage(pool, "ls")["rules"] == rules
        pool.client(scope_of(), ttl="1h", model_quota=0.5)
    assert "already runs with no model_quota and a ttl of 7200" in caplog.text
