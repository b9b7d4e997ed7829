"""The short form of `make test-storm`, and proof that it catches what it is meant to."""

import copy
import itertools

import pytest
from msgspec import structs

from tests.support.rig.workload import BLUEPRINTS, storm
from vllm_kvplug.prefix.entries import PointKind

pytestmark = pytest.mark.rig


@pytest.mark.parametrize("name", BLUEPRINTS)
def test_a_random_workload_reads_no_wrong_byte_and_leaks_nothing(name):
    counts = storm(BLUEPRINTS[name], requests=120)
    assert sum(count for what, count in counts.items() if what.endswith("hits")) > 0


def test_the_storm_resumes_at_every_kind_of_point():
    counts = storm(BLUEPRINTS["mtp"], requests=400)
    assert all(counts[f"{kind} hits"] for kind in PointKind), counts


@pytest.fixture
def caught():
    """`caught(name, message)` runs a storm that must end in that complaint."""
    import tests.support.rig.engine  # noqa: F401  Before any of vLLM is imported.

    def caught(name, message, requests=2000):
        with pytest.raises(AssertionError, match=message):
            storm(BLUEPRINTS[name], requests)

    return caught


def test_a_row_off_by_one_is_caught(caught, monkeypatch):
    from vllm_kvplug.projection.regions import Projector

    project = Projector.project

    def loads_rotate_each_span(self, table, stored, only=None):
        region = project(self, table, stored, only)
        if only is None or not region.spans or (last := region.spans[-1]).rows < 2:
            return region
        rest = last._replace(page_row=last.page_row + 1, rows=last.rows - 1)
        first = last._replace(slot_row=last.slot_row + rest.rows, rows=1)
        return structs.replace(region, spans=(*region.spans[:-1], rest, first))

    monkeypatch.setattr(Projector, "project", loads_rotate_each_span)
    caught("hybrid", "wrong rows")


@pytest.mark.parametrize("name", ["dense", "mla-hybrid"])
def test_swapped_ranks_are_caught(caught, monkeypatch, name):
    from vllm_kvplug.engines.vllm import worker

    read_shards, ranks = worker.read_shards, iter([0, 1, 1, 0])

    def second_replica_swaps(config, *args):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = next(ranks)
        return read_shards(config, *args)

    monkeypatch.setattr(worker, "read_shards", second_replica_swaps)
    caught(name, "wrong rows|wrong state")


def test_a_stale_state_is_caught(caught, monkeypatch):
    from vllm_kvplug.engines.vllm.replies import ReplyStores

    end_position = ReplyStores._end_position

    def one_token_late(self, request, state):
        position = end_position(self, request, state)
        return position and min(position + 1, state.chain.last_position)

    monkeypatch.setattr(ReplyStores, "_end_position", one_token_late)
    caught("recurrent", "wrong state")


def test_a_state_that_is_set_aside_too_late_is_caught(caught, monkeypatch):
    from vllm_kvplug.connector import mover

    copy_page, store, late = mover.copy_page, mover.Mover._store, []

    def copies_on_the_stores_thread(*args, **named):
        while late:
            copy_page(*late.pop())
        return (yield from store(*args, **named))

    monkeypatch.setattr(mover, "copy_page", lambda *args: late.append(args))
    monkeypatch.setattr(mover.Mover, "_store", copies_on_the_stores_thread)
    caught("recurrent", "wrong state")


def test_nan_left_in_a_partly_loaded_block_is_caught(caught, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.projection.regions.Projector.rest_of_block", lambda *_: ())
    caught("hybrid", "NaN")


def test_a_leaked_block_is_caught(caught, monkeypatch):
    from vllm_kvplug.engines.vllm.pending_stores import PendingStores

    add, calls = PendingStores.add, itertools.count()

    def first_holds_one_more(self, *args):
        if next(calls) == 0:
            self._block_pool.touch([self._block_pool.blocks[1]])
        return add(self, *args)

    monkeypatch.setattr(PendingStores, "add", first_holds_one_more)
    caught("dense", "blocks are still held", requests=5)


def test_a_leaked_slot_is_caught(caught, monkeypatch):
    from vllm_kvplug.rpc.protocol import NO_LEASE, Commit

    monkeypatch.setattr("vllm_kvplug.connector.mover.Commit", lambda _: Commit(NO_LEASE))
    caught("dense", "slots are still held", requests=5)
