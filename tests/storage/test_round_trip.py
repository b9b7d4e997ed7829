"""A real pool process in front of each real store."""

import json
import subprocess

import pytest

from tests.storage.backends import ROOT, S3, Disk, Redis
from tests.support.conversations import Talker, drained, prompt, scope_of
from tests.support.pools import KVPLUG, PoolProcess, wait_until
from vllm_kvplug.prefix.entries import PointKind

pytestmark = pytest.mark.slow

TOKENS = prompt("conversation", 3000)
POINTS = {640: PointKind.BRANCH, 1920: PointKind.BOUNDARY, 2777: PointKind.END}


def store_and_drain(pool, **settings):
    Talker.of(pool, **settings).store(TOKENS, POINTS)
    wait_until(lambda: drained(pool.stats()))


def figures(pool):
    (tier,) = pool.stats().tiers.values()
    return tier


@pytest.mark.parametrize("backend", [Disk, Redis, S3], indirect=True)
def test_every_kind_of_point_outlives_a_killed_pool(backend):
    with PoolProcess("--storage", backend.spec) as pool:
        store_and_drain(pool)
        pool.restart()
        talker = Talker.of(pool)
        assert talker.resume(prompt("a stranger", 3000)) == 0
        for position, kind in POINTS.items():
            assert talker.resume(TOKENS[:position] + prompt("next turn", 400)) == position
            assert (talker.kind, talker.tier) == (kind, backend.spec.partition("?")[0])
        wait_until(lambda: drained(pool.stats()))
        assert figures(pool)["hits"] == 8 * 2 + 2 + 2 + 4
        assert figures(pool)["written_bytes"] == 0
        command = [*KVPLUG, "stats", "--json", "--socket", pool.socket]
        told = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert json.loads(told)["tiers"]
        assert getattr(backend, "password", "dummy") not in told + pool.log


@pytest.mark.parametrize("backend", [Redis], indirect=True)
def test_a_pool_outlasts_its_server_and_says_so_once(backend):
    with PoolProcess("--storage", backend.spec) as pool:
        talker = Talker.of(pool)
        backend.kill()
        assert talker.resume(TOKENS) == 0
        talker.store(TOKENS, POINTS)
        assert talker.resume(TOKENS) == 2777
        wait_until(lambda: figures(pool)["errors"] >= 3)
        backend.start()
        wait_until(lambda: drained(pool.stats()))
        assert pool.log.count(backend.spec) == 1
        pool.restart()
        assert Talker.of(pool).resume(TOKENS) == 2777


@pytest.mark.parametrize("backend", [Disk], indirect=True)
def test_an_engine_starts_the_pool_from_another_environment(backend):
    command = ROOT / ".venv-lmcache/bin/kvplug"
    if not command.exists():
        pytest.skip("needs the pool's own environment: run scripts/setup-lmcache.sh")
    settings = {"autostart": True, "pool_command": str(command), "storage": backend.spec}
    for resumed in (0, 2777):
        with PoolProcess(start=False) as pool:
            talker = Talker.of(pool, scope_of(), pool_size="64MiB", **settings)
            with open(f"/proc/{pool.stats().pid}/cmdline") as arguments:
                assert ".venv-lmcache" in arguments.read()
            assert talker.resume(TOKENS) == resumed
            talker.store(TOKENS, POINTS)  # A clean stop drains it.
