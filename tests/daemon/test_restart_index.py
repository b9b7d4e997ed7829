"""The pool's life cycle, with restarts and resizes at any point in it, and real bytes."""

import asyncio
import contextlib
import random
from functools import partial
from unittest import mock

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.shm import test_life_cycle as life_cycle
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.daemon.restart import export, shrink
from vllm_kvplug.daemon.restart.adopt import IndexAdoption
from vllm_kvplug.daemon.restart.export import IndexExport
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import Commit, Watch
from vllm_kvplug.shm.allocator import Allocator
from vllm_kvplug.shm.clears import EVERYTHING, Target
from vllm_kvplug.shm.memory import PAGE_BYTES
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.quarantine import Quarantine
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
        (n.model, n.tenant): (n.size_bytes, n.cleared_at_ns, n.hits) for n in pool.namespaces
    }
    pins = {entry.key: until for entry, until in pool.retention.pinned_until.items()}
    return namespaces, pins, pool.namespaces.clears, pool.counters


class WithRestarts(life_cycle.LifeCycle):
    """Driven by `storm`, since Hypothesis seldom lines up a lease, a clear and a whole restart."""

    rules_of_pool = Rules(ttl=3600, pin_budget=1.0)
    transfer = None

    def advance_restart(self, rng):
        if not self.transfer:
            size_bytes = rng.choice([FULL_BYTES, FULL_BYTES, 600 << 10, 300 << 10])
            with contextlib.suppress(PoolError):  # A lease is in the way.
                asyncio.run(shrink.vacate(self.pool, self.view, size_bytes))
                self.view[size_bytes:] = bytes(FULL_BYTES - size_bytes)
                self.transfer = Transfer(self.pool, size_bytes)
        elif rng.random() < 0.7:
            for _ in range(rng.randint(1, 8)):
                self.transfer.step()
        else:
            self.end_restart()

    def end_restart(self):
        successor = dict(zip(self.sessions, self.transfer.finish(self.sessions), strict=True))
        assert contents(self.transfer.new) == contents(self.pool)
        assert accounts(self.transfer.new) == accounts(self.pool)
        self.pool, self.sessions, self.transfer = self.transfer.new, [*successor.values()], None
        self.pins = [(successor[session], *rest) for session, *rest in self.pins]
        self.reservations = [(successor[session], *rest) for session, *rest in self.reservations]

    def no_leased_page_is_free(self):
        """Even if its entry was moved or cleared."""
        leased = [s for *_, g in self.pins + self.reservations for s in g.chunks + g.points]
        for start, stop in self.pool.allocator._stop_of.items():
            assert not any(start <= e.offset_bytes < stop for slot in leased for e in slot.extents)

    def teardown(self):
        self.transfer = None
        for client in range(len(self.sessions)):
            self.die(client)
        asyncio.run(shrink.vacate(self.pool, self.view, FULL_BYTES))
        self.transfer = Transfer(self.pool, FULL_BYTES)
        self.end_restart()
        super().teardown()


@mock.patch.object(shrink, "PATIENCE_S", 1e-9)
@mock.patch.object(shrink, "_SLICE_S", 0)
@mock.patch.object(export, "_BATCH_ENTRIES", 2)
def storm(seed, steps=400):
    rng, state = random.Random(seed), WithRestarts()
    for _ in range(steps):
        client, pick, yes = rng.randrange(4), rng.randrange(8), rng.random() < 0.7
        tokens = [word for _ in range(rng.randint(1, 4)) for word in [rng.randint(0, 1)] * 24]
        actions = [
            (8, partial(state.advance_restart, rng)),
            (5, partial(state.store, client, tokens, yes)),
            (2, partial(state.reserve, client, tokens, 0, yes)),
            (2 * len(state.reservations), partial(state.end_reservation, pick, yes)),
            (4 * bool(state.prompts), partial(state.pin_what_a_lookup_finds, pick)),
            (2 * len(state.pins), partial(state.unpin, pick)),
            (0.2 * bool(state.prompts), partial(state.retain, pick)),
            (0.5, partial(state.clear, rng.choice([EVERYTHING, Target("hybrid")]))),
            (0.5, partial(state.die, client)),
        ]
        weights, calls = zip(*actions, strict=True)
        rng.choices(calls, weights)[0]()
        state.pinned_bytes_are_right()
        state.no_leased_page_is_free()
    state.teardown()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_restarts_at_any_point_keep_the_index_and_every_leased_byte(seed):
    storm(seed)


def forgetting(field, state=IndexExport.state):
    return lambda export: replace(state(export), **{field: []})


@pytest.mark.slow
@pytest.mark.parametrize(
    "bug",
    [
        (IndexExport, "state", forgetting("quarantined")),
        (IndexExport, "state", forgetting("progress")),
        (IndexExport, "_note_evicted", lambda *_: None),
        (Quarantine, "add", lambda self, slots: list(map(self._allocator.free, slots))),
        (shrink, "_copy", lambda *_: None),
    ],
)
def test_the_storm_finds_a_planted_bug(bug):
    with mock.patch.object(*bug), pytest.raises((AssertionError, ValueError)):
        list(map(storm, range(10)))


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
