"""A pool in front of each real store."""

import json
import os
import subprocess

import pytest

from tests.storage.backends import ROOT, S3, Disk, Redis, Table
from tests.support.conversations import Talker, drained, prompt, scope_of
from tests.support.dict_tier import TieredPool
from tests.support.disks import small_disk
from tests.support.pools import KVPLUG, PoolProcess, wait_until
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.shm.slots import HEADER_BYTES

pytestmark = pytest.mark.slow

on_disk = pytest.mark.parametrize("backend", [Disk], indirect=True)

TOKENS = prompt("conversation", 3000)
POINTS = {640: PointKind.BRANCH, 1920: PointKind.BOUNDARY, 2777: PointKind.END}


def figures(pool):
    (tier,) = pool.stats().tiers.values()
    return tier


def kvplug(*arguments):
    return subprocess.run([*KVPLUG, *arguments], capture_output=True, text=True, check=True).stdout


def resume_and_store(spec):
    """How far a new pool resumes the conversation from `spec`, and that tier's figures."""
    with TieredPool(spec) as pool:
        position = pool.talker().resume(TOKENS)
        pool.finish_reads()
        pool.talker().store(TOKENS, POINTS)
        pool.drain()
        return position, figures(pool)


def flip_a_bit(data):
    return data[:-1] + bytes([data[-1] ^ 4])


@pytest.mark.parametrize("backend", [Disk, Redis, S3], indirect=True)
def test_every_kind_of_point_outlives_a_killed_pool(backend):
    with PoolProcess("--storage", backend.spec) as pool:
        Talker.of(pool).store(TOKENS, POINTS)
        wait_until(lambda: drained(pool.stats()))
        pool.restart()
        talker = Talker.of(pool)
        assert talker.resume(prompt("a stranger", 3000)) == 0
        for position, kind in POINTS.items():
            assert talker.resume(TOKENS[:position] + prompt("next turn", 400)) == position
            assert (talker.kind, talker.tier) == (kind, backend.spec.partition("?")[0])
        wait_until(lambda: drained(pool.stats()))
        assert figures(pool)["hits"] == 8 * 2 + 2 + 2 + 4
        assert figures(pool)["written_bytes"] == 0
        told = kvplug("stats", "--json", "--socket", pool.socket)
        assert json.loads(told)["tiers"]
        assert "dummy" not in told + pool.log


@pytest.mark.parametrize("backend", [Disk, Table, Redis, S3], indirect=True)
def test_damaged_records_are_misses_and_are_written_again(backend):
    assert resume_and_store(backend.spec)[0] == 0
    for damage in (flip_a_bit, lambda data: data[:HEADER_BYTES]):
        backend.rewrite(lambda data, damage=damage: damage(data) if data[8:] else data)
        turns = [resume_and_store(backend.spec) for _ in range(2)]
        assert [position for position, _ in turns] == [0, 2777]
        assert turns[0][1]["damaged_records"] >= 16


@pytest.mark.parametrize("backend", [Redis], indirect=True)
def test_tiers_from_a_file_outlast_a_frozen_then_killed_server(backend, tmp_path):
    (config := tmp_path / "kvplug.toml").write_text(f"""
        [[storage]]
        type = "resp"
        host = "127.0.0.1"
        port = {backend.port}
        password = "{backend.password}"
        [[storage]]
        type = "fs"
        base_path = "{tmp_path}/table"
    """)
    with PoolProcess("--config", config, env={"REDIS_PASSWORD": ""}) as pool:
        talker, hasty = Talker.of(pool), Talker.of(pool)
        hasty.wait_s = 0.05
        backend.freeze()
        assert hasty.resume(TOKENS) == 0
        backend.kill()
        wait_until(lambda: pool.stats().tiers["lmcache:resp"]["errors"] >= 3)
        talker.store(TOKENS, POINTS)
        assert talker.resume(TOKENS) == 2777
        backend.start()
        wait_until(lambda: drained(pool.stats()))
        assert pool.log.count("lmcache:resp") == 1
        assert "dummy" not in kvplug("stats", "--socket", pool.socket) + pool.log
    assert resume_and_store(backend.spec)[0] == 2777
    assert resume_and_store({"type": "fs", "base_path": f"{tmp_path}/table"})[0] == 2777


@on_disk
def test_a_full_disk_loses_no_request(backend, caplog):
    with small_disk(backend.folder, 4 << 20), TieredPool(backend.spec) as pool:
        (filler := backend.folder / "filler").write_bytes(bytes(4 << 20))
        pool.talker().store(TOKENS, POINTS)
        pool.drain()
        assert pool.talker().resume(TOKENS) == 2777
        assert (figures(pool)["dropped_writes"], len(caplog.records)) == (12, 1)
        os.unlink(filler)
        pool.talker().store(TOKENS, {3000: PointKind.END})
        pool.drain()
        assert resume_and_store(backend.spec)[0] == 3000


@on_disk
def test_bench_tier_compares_with_files_and_leaves_none(backend):
    speeds = json.loads(kvplug("bench", "tier", backend.spec, "--records", "5", "--json"))
    assert (speeds["records"], speeds["record_bytes"]) == (5, 4 << 20)
    assert min(speeds["put_vs_file"], speeds["get_vs_file"], speeds["busy_vs_idle"]) > 0
    assert not backend.files()


@on_disk
def test_an_engine_starts_the_pool_from_another_environment(backend):
    command = ROOT / ".venv-lmcache/bin/kvplug"
    if not command.exists():
        pytest.skip("needs the pool's own environment: run scripts/setup-lmcache.sh")
    resume_and_store(backend.spec)
    settings = {"autostart": True, "pool_command": str(command), "storage": backend.spec}
    with PoolProcess(start=False) as pool:
        talker = Talker.of(pool, scope_of(), pool_size="64MiB", **settings)
        with open(f"/proc/{pool.stats().pid}/cmdline") as arguments:
            assert ".venv-lmcache" in arguments.read()
        assert talker.resume(TOKENS) == 2777
        talker.store(TOKENS, {3000: PointKind.END})  # A clean stop drains it.
    assert resume_and_store(backend.spec)[0] == 3000
