"""A folder's limits, with no tier in front of it."""

import os
import random
import threading
from contextlib import closing

from tests.support.disks import size_of, small_disk
from vllm_kvplug.storage.lmcache import folder as folders
from vllm_kvplug.storage.lmcache.folder import Folder

LIMIT_BYTES = 1 << 20


def write(folder, name, size_bytes=4096, timeout_s=60):
    with folder.room_for([size_bytes], timeout_s) as granted:
        if granted:
            (folder.path / str(name)).write_bytes(bytes(size_bytes))
    return granted


def test_the_limit_holds_after_every_write_of_any_size(tmp_path):
    chance = random.Random(0)
    with closing(Folder(tmp_path, LIMIT_BYTES)) as folder:
        for name in range(300):
            assert write(folder, name, chance.choice([8, 8, 5000, 60_000, 400_000]))
            assert size_of(tmp_path) <= LIMIT_BYTES


def test_pools_that_share_a_folder_overshoot_by_a_tenth_each(tmp_path):
    pools = [Folder(tmp_path, LIMIT_BYTES) for _ in range(2)]
    for name in range(200):
        assert write(pools[name % 2], name, 20_000)
        assert size_of(tmp_path) <= 1.1 * LIMIT_BYTES


def test_the_oldest_files_go_and_no_more_than_needed(tmp_path):
    for age in random.Random(0).sample(range(40), 40):
        (path := tmp_path / str(age)).write_bytes(bytes(40_960))
        os.utime(path, (0, 1000 - age))
    assert write(Folder(tmp_path, 20 * 40_960), 0, 40_960)
    assert sorted(map(int, os.listdir(tmp_path))) == list(range(18))


def test_files_are_limited_in_number(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILES", 20)
    with closing(Folder(tmp_path, None)) as folder:
        assert all(write(folder, name) for name in range(50))
    assert 15 < len(os.listdir(tmp_path)) <= 20


def test_a_disk_with_no_inode_left_is_swept_too(tmp_path):
    with small_disk(tmp_path, 64 << 20, inodes=32):
        folder = Folder(tmp_path / "ours", None)
        assert all(write(folder, name) for name in range(100))


def test_with_no_limit_half_of_the_disk_is_left(tmp_path):
    with small_disk(tmp_path, 2 * LIMIT_BYTES):
        folder = Folder(tmp_path / "ours", None)
        assert all(write(folder, name, 20_000) for name in range(150))
        assert 0.7 * LIMIT_BYTES < size_of(folder.path) <= LIMIT_BYTES


def test_a_slow_sweep_holds_up_no_write_that_has_room(tmp_path, monkeypatch):
    folder, scandir, go_on = Folder(tmp_path, 1000 * 4096), os.scandir, threading.Event()
    assert write(folder, "first")
    monkeypatch.setattr(os, "scandir", lambda path: go_on.wait() and scandir(path))
    granted = [write(folder, name, timeout_s=0) for name in range(105)]
    go_on.set()
    assert granted == [True] * 99 + [False] * 6
    assert write(folder, "last")


def test_a_tenth_of_the_limit_can_be_written_during_the_first_scan(tmp_path, monkeypatch):
    scandir, go_on = os.scandir, threading.Event()
    monkeypatch.setattr(os, "scandir", lambda path: go_on.wait() and scandir(path))
    monkeypatch.setattr(folders, "_FIRST_SWEEP_WAIT_S", 0, raising=False)
    folder = Folder(tmp_path, 1000 * 4096)
    granted = [write(folder, name, timeout_s=0) for name in range(105)]
    go_on.set()
    assert granted == [True] * 100 + [False] * 5
    assert write(folder, "last")


def test_a_dead_pools_unfinished_files_are_evicted(tmp_path):
    (tmp_path / "tmp-dead").mkdir()
    (unfinished := tmp_path / "tmp-dead/record").write_bytes(bytes(LIMIT_BYTES))
    Folder(tmp_path, LIMIT_BYTES).close()
    assert not unfinished.exists()
