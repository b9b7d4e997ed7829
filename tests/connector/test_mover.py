"""One rank's stores and loads through a real pool, at Kimi-K3's geometry with tiny rows."""

import logging
import threading
from contextlib import closing

import pytest
import torch

from tests.support.copies import random_bytes
from tests.support.pools import wait_until
from vllm_kvplug.connector.jobs import LoadJob, Snapshot, StoreJob
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.transfer.copier import Pages
from vllm_kvplug.transfer.plain import PlainCopier

ATTENTION, STATE = FullAttention(12_288, dcp=8), RecurrentState(1_536)
SHARDS = [Shard("state", 1, STATE, 100), *(Shard(f"mla {r}", 0, ATTENTION, 4, r) for r in range(8))]
SCHEMA = Schema.of(Geometry((ATTENTION, STATE), 1_536), SHARDS)
CHAIN = Chain(derive_key(), range(50_000), 1_536)
POSITION = 38_416
POINT = SCHEMA.point(CHAIN, POSITION, PointKind.END)
TABLES = [[10, 11, 12, 13], [0] * 25 + [5]]


def pages_of(shard):
    rows = shard.group.rows_per_block
    layout = PageLayout("rows", (Plane(0, 0, rows * shard.row_bytes, shard.row_bytes),), rows, 20)
    return Pages(layout, (torch.from_numpy(random_bytes(20 * rows * shard.row_bytes)),))


def store_from(tables):
    return StoreJob(CHAIN.keys(POSITION), 0, tables, [Snapshot(POINT, tables)])


@pytest.fixture
def held():
    return [(shard, pages_of(shard)) for shard in SHARDS[:2]]


@pytest.fixture
def mover(pool, held):
    scope, copier = SCHEMA.scope("k3", SHARDS[:2]), PlainCopier(torch.device("cpu"))
    with closing(Mover(pool.settings, SCHEMA, scope, held, copier)) as mover:
        yield mover


def test_a_load_returns_the_rows_and_the_state_and_zeroes_the_rest_of_the_block(mover, held):
    state, rows = (pages.buffers[0].view(20, -1) for _, pages in held)
    expected_state, expected_rows = state.clone(), rows.clone()
    expected_state[6], expected_rows[1:5] = state[5], rows[10:14]
    expected_rows[4, 4 * (192 + 2) :] = 0

    assert mover.store(store_from(TABLES)).result().ok
    load = LoadJob(CHAIN.keys(POSITION), POINT, range(POSITION), [[1, 2, 3, 4], [0] * 25 + [6]])
    assert mover.load(load).result().ok
    assert state.equal(expected_state)
    assert rows.equal(expected_rows)


def test_a_wrong_block_table_reserves_no_slot(mover, pool):
    short, null, unknown = [10, 11, 12], [10, 0, 12, 13], [10, 11, 12, 20]
    wrong = [[table, TABLES[1]] for table in (short, null, unknown)]
    for tables in [*wrong, [TABLES[0], [0] * 26], TABLES[:1]]:
        assert not mover.store(store_from(tables)).result().ok
    assert "reserve" not in pool.stats().latencies
    assert mover.store(store_from(TABLES)).result().ok
    assert pool.stats().latencies["reserve"].count == 1


def test_failures_warn_at_a_limited_rate_and_none_goes_uncounted(mover, caplog, monkeypatch):
    def warnings():
        return [message for _, level, message in caplog.record_tuples if level >= logging.WARNING]

    absent = LoadJob(CHAIN.keys(POSITION), POINT, range(POSITION), [[1, 2, 3, 4], [0] * 25 + [6]])
    for _ in range(5):
        assert not mover.load(absent).result().ok
        assert not mover.store(store_from(TABLES[:1])).result().ok
    load_warning, store_warning = warnings()
    assert "evicted" in load_warning
    assert "block tables" in store_warning

    monkeypatch.setattr("vllm_kvplug.connector.job_queue._QUIET_S", 0.0)
    mover.load(absent).result()
    assert "4 more" in warnings()[-1]


@pytest.mark.parametrize(("stored", "tokens"), [(False, POSITION), (True, POSITION - 16)])
def test_a_load_that_cannot_be_completed_fails_and_writes_nothing(mover, held, stored, tokens):
    if stored:
        mover.store(store_from(TABLES)).result()
    before = [pages.buffers[0].clone() for _, pages in held]
    load = LoadJob(CHAIN.keys(POSITION), POINT, range(tokens), [[1, 2, 3, 4], [0] * 25 + [6]])
    assert not mover.load(load).result().ok
    assert all(old.equal(pages.buffers[0]) for old, (_, pages) in zip(before, held, strict=True))


class SteppedCopier(PlainCopier):
    """Each copy waits for a permit."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.permits, self.calls = threading.Semaphore(0), 0

    def store(self, *args):
        self._wait()
        super().store(*args)

    def load(self, *args):
        self._wait()
        super().load(*args)

    def _wait(self):
        self.calls += 1
        assert self.permits.acquire(timeout=60)


@pytest.fixture
def stepped(pool, held):
    copier = SteppedCopier()
    with closing(
        Mover(pool.settings, SCHEMA, SCHEMA.scope("k3", SHARDS[:2]), held, copier)
    ) as mover:
        yield mover, copier
        copier.permits.release(1000)


def test_a_slow_copier_keeps_no_more_than_a_share_of_the_engines_blocks(stepped, monkeypatch):
    mover, copier = stepped
    # Each holds one of the engine's 20 blocks.
    chains = (Chain(derive_key(seed), range(12_288), 1_536) for seed in range(12))
    stores = [mover.store(StoreJob(c.keys(12_288), 0, [[1 + i], []])) for i, c in enumerate(chains)]
    monkeypatch.setattr("vllm_kvplug.connector.mover.SLOW_STORE_S", 600)
    mover.shed_stores()
    assert not any(store.done() for store in stores)

    monkeypatch.setattr("vllm_kvplug.connector.mover.SLOW_STORE_S", 0)
    mover.shed_stores()
    assert [store.done() for store in stores] == [False] * 5 + [True] * 7
    copier.permits.release(5)
    assert [store.result().ok for store in stores] == [True] * 5 + [False] * 7


def test_a_small_load_passes_a_large_one_and_both_are_right(mover, stepped, held, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.connector.mover.LOAD_SLICE_BYTES", 2000)
    early = SCHEMA.point(CHAIN, 1_536, PointKind.END)
    snapshots = [Snapshot(POINT, TABLES), Snapshot(early, [TABLES[0], [7]])]
    assert mover.store(StoreJob(CHAIN.keys(POSITION), 0, TABLES, snapshots)).result().ok
    mover, copier = stepped
    tables = [[1, 2, 3, 4], [0] * 25 + [6]]
    large = mover.load(LoadJob(CHAIN.keys(POSITION), POINT, range(POSITION), tables))
    wait_until(lambda: copier.calls)
    small = mover.load(LoadJob(CHAIN.keys(1_536), early, range(1_536), [[15], [8]]))
    copier.permits.release(2)
    assert small.result().ok
    assert not large.done()

    copier.permits.release(100)
    assert large.result().ok
    state, rows = (pages.buffers[0].view(20, -1) for _, pages in held)
    assert state[[6, 8]].equal(state[[5, 7]])
    assert rows[1:4].equal(rows[10:13])
    assert rows[15, : 4 * 192].equal(rows[10, : 4 * 192])
