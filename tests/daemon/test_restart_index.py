"""The pool's life cycle, with restarts and resizes at any point in it, and real bytes."""

import asyncio
import contextlib
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from msgspec import msgpack

from tests.shm import test_life_cycle as life_cycle
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.daemon.restart import shrink
from vllm_kvplug.daemon.restart.adopt import IndexAdoption
from vllm_kvplug.daemon.restart.export import IndexExport
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import Commit, Watch
from vllm_kvplug.shm.allocator import Allocator
from vllm_kvplug.shm.memory import PAGE_BYTES
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.retention import Rules
from vllm_kvplug.shm.slots import slot_bytes

FULL_BYTES = life_cycle.POOL_BYTES


def over_the_wire(message):
    return msgpack.decode(msgpack.encode(message), type=type(message))


class Transfer:
    """Both ends of a restart, one message at a time."""

    def __init__(self, old, size_bytes):
        self.new = Pool(size_bytes, rules=old.rules)
        self._export, self._adoption = IndexExport(old), IndexAdoption(self.new)
        self._round = self._export.next_round()

    def step(self):
        """False if that ended a round."""
        if (message := next(self._round, None)) is not None:
            self._adoption.apply(over_the_wire(message))
            return True
        self._adoption.end_round()
        self._round = self._export.next_round()
        return False

    def finish(self, handlers):
        for _ in range(2):
            while self.step():
                pass
        states = [over_the_wire(self._export.handler(handler)) for handler in handlers]
        successors = list(map(self._adoption.handler, states))
        self._adoption.finish(over_the_wire(self._export.state()), [])
        return successors


def contents(pool):
    return {
        (identity, key): (e.slots, e.missing, e.writing, e.stored_at, e.positions or None)
        for identity, tree in pool.trees.items()
        for key, e in tree.entries.items()
        if e.parent is not None
    }


def accounts(pool):
    namespaces = {
        (n.model, n.tenant): (n.size_bytes, n.generation, n.hits) for n in pool.namespaces
    }
    pins = {entry.key: until for entry, until in pool.retention.pinned_until.items()}
    return namespaces, pins, pool.namespaces.clears, pool.counters


class WithRestarts(life_cycle.LifeCycle):
    rules_of_pool = Rules(ttl=3600, pin_budget=1.0)
    transfer = None

    @precondition(lambda self: not self.transfer)
    @rule(size_bytes=st.sampled_from([FULL_BYTES, FULL_BYTES, 600 << 10, 300 << 10]))
    def begin_restart(self, size_bytes):
        with contextlib.suppress(PoolError), mock.patch.object(shrink, "PATIENCE_S", 0):
            asyncio.run(shrink.vacate(self.pool, self.view, size_bytes))
            self.view[size_bytes:] = bytes(FULL_BYTES - size_bytes)
            self.transfer = Transfer(self.pool, size_bytes)

    @precondition(lambda self: self.transfer)
    @rule(steps=st.integers(1, 8))
    def send_some(self, steps):
        with mock.patch("vllm_kvplug.daemon.restart.export._BATCH_ENTRIES", 2):
            for _ in range(steps):
                self.transfer.step()

    @precondition(lambda self: self.transfer)
    @rule()
    def end_restart(self):
        with mock.patch("vllm_kvplug.daemon.restart.export._BATCH_ENTRIES", 2):
            successor = dict(zip(self.sessions, self.transfer.finish(self.sessions), strict=True))
        assert contents(self.transfer.new) == contents(self.pool)
        assert accounts(self.transfer.new) == accounts(self.pool)
        self.pool, self.sessions, self.transfer = self.transfer.new, [*successor.values()], None
        self.pins = [(successor[session], *rest) for session, *rest in self.pins]
        self.reservations = [(successor[session], *rest) for session, *rest in self.reservations]

    @invariant()
    def leases_and_bytes_add_up(self):
        """No page of an open lease is free, even if its entry was moved or cleared."""
        leased = [s for *_, g in self.pins + self.reservations for s in g.chunks + g.points]
        for start, stop in self.pool.allocator._stop_of.items():
            assert not any(start <= e.offset_bytes < stop for slot in leased for e in slot.extents)

    def teardown(self):
        if self.transfer:
            self.end_restart()
        self.pins, self.reservations = [], []
        for client in range(len(self.sessions)):
            self.die(client)
        self.begin_restart(FULL_BYTES)
        self.end_restart()
        super().teardown()


TestWithRestarts = pytest.mark.slow(WithRestarts.TestCase)
TestWithRestarts.settings = settings(life_cycle.TestLifeCycle.settings, max_examples=100)


def store(handler, prompt, view):
    granted = handler.handle(prompt.reserve())
    prompt.write(view, granted)
    handler.handle(Commit(granted.lease))


def test_the_successor_evicts_what_its_predecessor_would_have():
    def run(restarts_at):
        pool, view = Pool(4 << 20), memoryview(bytearray(4 << 20))
        handler, found = RequestHandler(pool, HYBRID), []
        for step in range(40):
            if step == restarts_at:
                (handler,) = Transfer(pool, 4 << 20).finish([handler])
            store(handler, Prompt.numbered(step), view)
            Prompt.numbered(step % 3).found(handler.handle)
            found.append(
                [Prompt.numbered(n).point.key in handler.session.tree.entries for n in range(40)]
            )
        return found

    assert run(restarts_at=15) == (found := run(restarts_at=None))
    assert found[-1][:4] == [True, True, True, False]


def test_a_shrink_keeps_the_entries_that_hit_wherever_they_lay():
    each_bytes = 8 * slot_bytes(DENSE.parts[0].chunk_bytes)
    pool, view = Pool(40 * each_bytes), memoryview(bytearray(40 * each_bytes))
    handler, prompts = (
        RequestHandler(pool, DENSE),
        [Prompt.numbered(n, 4, DENSE) for n in range(40)],
    )
    for prompt in prompts:
        store(handler, prompt, view)
    for prompt in prompts[::4]:
        handler.handle(Match(prompt.chain))
    asyncio.run(shrink.vacate(pool, view, 10 * each_bytes))
    view[10 * each_bytes :] = bytes(30 * each_bytes)
    assert pool.stats().used_bytes == pool.size_bytes == 10 * each_bytes
    assert all(prompt.is_right(view, handler.handle(prompt.pin())) for prompt in prompts[::4])


def test_an_engine_that_publishes_kv_events_misses_no_change_and_hears_none_twice():
    pool, view = Pool(4 << 20), memoryview(bytearray(4 << 20))
    handler, (told, untold) = RequestHandler(pool, HYBRID), map(Prompt.numbered, (1, 2))
    handler.handle(Watch())
    granted, transfer = handler.handle(told.reserve()), Transfer(pool, 4 << 20)
    while transfer.step():
        pass
    handler.handle(Commit(granted.lease))
    assert handler.handle(Watch(continues=True)).resident == told.chain[1:]
    store(handler, untold, view)
    changes = transfer.finish([handler])[0].handle(Watch(continues=True))
    assert (changes.resident, changes.evicted, changes.overflowed) == (untold.chain[1:], [], False)


def test_slots_that_overlap_are_refused():
    slot, allocator = Allocator(8 * PAGE_BYTES).allocate(PAGE_BYTES), Allocator(8 * PAGE_BYTES)
    with pytest.raises(ValueError, match="not free"):
        allocator.claim([slot, slot])
