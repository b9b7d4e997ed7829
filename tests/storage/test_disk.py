"""The disk tier's size limit and privacy."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.storage.backends import TIMEOUT_S, Disk, eventually
from tests.support.disks import size_of, small_disk
from vllm_kvplug.errors import ConfigError

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("backend", [Disk], indirect=True)]

LIMIT_BYTES = 1 << 20


def used_bytes(backend):
    return size_of(backend.folder / "kvplug")


def put_each(tier, shelf, names):
    records = [shelf.sealed(name, 50_000) for name in names]
    assert all(tier.put([record], TIMEOUT_S) == [True] for record in records)
    return [record.id for record in records]


def test_the_limit_holds_across_restarts(backend, shelf, open_on_shelf):
    for run in range(4):
        tier = open_on_shelf(f"{backend.spec}?size=1MiB")
        for n in range(13):
            (newest,) = put_each(tier, shelf, [f"{run} {n}"])
            assert used_bytes(backend) <= LIMIT_BYTES
        assert tier.exists([newest], TIMEOUT_S) == [True]
        tier.close()
    assert used_bytes(backend) > 0.7 * LIMIT_BYTES
    open_on_shelf(f"{backend.spec}?size=256KiB")
    eventually(lambda: 0 < used_bytes(backend) <= LIMIT_BYTES // 4)


def test_what_was_used_lately_stays(backend, shelf, open_on_shelf):
    tier = open_on_shelf(f"{backend.spec}?size=1MiB")
    used, *unused = put_each(tier, shelf, range(10))
    for path in backend.files():
        os.utime(path, (0, 0))
    tier.exists([used], TIMEOUT_S)
    put_each(tier, shelf, range(10, 24))
    assert tier.exists([used], TIMEOUT_S) == [True]
    assert not all(tier.exists(unused, TIMEOUT_S))


def test_a_record_over_the_limit_evicts_nothing(backend, shelf, open_on_shelf):
    tier = open_on_shelf(f"{backend.spec}?size=1MiB")
    kept = put_each(tier, shelf, range(3))
    assert tier.put([shelf.sealed("huge", LIMIT_BYTES)], TIMEOUT_S) == [False]
    assert "size" in tier.refusal
    assert tier.exists(kept, TIMEOUT_S) == [True] * 3


def test_files_are_private_and_others_are_left_alone(backend, shelf, open_on_shelf):
    backend.folder.mkdir()
    (theirs := backend.folder / "thesis.tex").write_bytes(bytes(2 * LIMIT_BYTES))
    put_each(tier := open_on_shelf(f"{backend.spec}?size=1MiB"), shelf, range(30))
    tier.close()
    ours = set(backend.files()) - {theirs}
    assert theirs.exists()
    assert {path.stat().st_mode & 0o777 for path in ours} == {0o600}
    assert {path.parent.stat().st_mode & 0o777 for path in ours} == {0o700}


def test_a_planted_link_is_refused(backend, open_on_shelf, tmp_path):
    backend.folder.mkdir()
    (backend.folder / "kvplug").symlink_to(tmp_path)
    with pytest.raises(ConfigError, match="link"):
        open_on_shelf(backend.spec)


def test_a_full_disk_refuses_writes_then_makes_do(backend, shelf, open_on_shelf):
    with small_disk(backend.folder, LIMIT_BYTES):
        tier = open_on_shelf(f"{backend.spec}?size=1TiB")
        (filler := backend.folder / "filler").write_bytes(bytes(LIMIT_BYTES))
        assert tier.put([shelf.sealed("no room", 50_000)], TIMEOUT_S) == [False]
        assert "disk is full" in tier.refusal
        os.truncate(filler, LIMIT_BYTES // 2)
        assert tier.exists(put_each(tier, shelf, range(30))[-1:], TIMEOUT_S) == [True]


def test_a_write_that_fails_gives_its_reason(backend, tier, shelf):
    tier.put([shelf.sealed("first", 10)], TIMEOUT_S)
    (tmp,) = backend.folder.glob("kvplug/tmp-*")
    with small_disk(tmp, 4096):
        assert tier.put([shelf.sealed("a", 50_000)], TIMEOUT_S) == [False]
    assert "No space left on device" in tier.refusal


def test_a_write_that_a_kill_cut_short_is_absent_and_can_be_made_again(backend, tier, shelf):
    record = shelf.sealed("cut short", 50_000)
    tier.put([record], TIMEOUT_S)
    (path,) = backend.files()
    os.truncate(path.rename(path.with_suffix(".tmp")), 100)
    assert tier.exists([record.id], TIMEOUT_S) == [False]
    assert tier.put([record], TIMEOUT_S) == [True]
    assert path.read_bytes() == shelf.read(record)


def test_pools_that_write_the_same_records_at_once_lose_none(backend, shelf, open_on_shelf):
    tiers = [open_on_shelf(backend.spec) for _ in range(2)]
    records = [shelf.sealed(n, 1 << 20) for n in range(48)]
    with ThreadPoolExecutor(2) as threads:
        for batch in (records[start : start + 6] for start in range(0, 48, 6)):
            puts = [threads.submit(tier.put, batch, TIMEOUT_S) for tier in tiers]
            assert [put.result() for put in puts] == [[True] * 6] * 2
    assert {path.read_bytes() for path in backend.files()} == set(map(shelf.read, records))


def test_a_disk_that_turns_read_only_still_serves(backend, shelf, open_on_shelf):
    with small_disk(backend.folder, LIMIT_BYTES):
        tier = open_on_shelf(backend.spec)
        kept, later = shelf.sealed("kept", 50_000), shelf.sealed("later", 50_000)
        tier.put([kept], TIMEOUT_S)
        subprocess.run(["mount", "-o", "remount,ro", backend.folder], check=True)
        assert tier.exists([kept.id, later.id], TIMEOUT_S) == [True, False]
        assert tier.put([later], TIMEOUT_S) == [False]
        assert tier.refusal == "Read-only file system"
        assert tier.get([place := shelf.blank(kept)], TIMEOUT_S) == [True]
        assert shelf.read(place) == shelf.read(kept)
