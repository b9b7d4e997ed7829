"""The pool's rules, in process."""

import gc
import sys

import pytest
from msgspec.structs import replace

from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon import limits
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.prefix.entries import Part, PointKind, Scope
from vllm_kvplug.prefix.queries import Match
from vllm_kvplug.rpc.protocol import (
    NO_LEASE,
    Changes,
    Commit,
    Done,
    Granted,
    Missing,
    Refused,
    Release,
    Reserve,
    Watch,
)
from vllm_kvplug.shm.eviction import LeastRecentlyUsed
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.slots import slot_bytes

MAMBA = Scope("mamba", 16, (Part("state", 0),), True)


def dense_pool(chunks, policy=None):
    pool = Pool(chunks * 2 * slot_bytes(7_000), policy or LeastRecentlyUsed())
    return pool, RequestHandler(pool, DENSE)


def dense(number, chunks=4):
    return Prompt.numbered(number, chunks, DENSE)


def store(session, prompt, parts=None, skip_chunks=0):
    granted = session.handle(prompt.reserve(parts, skip_chunks))
    assert session.handle(Commit(granted.lease)) == Done()
    return granted


def chunks_of(session, *prompts):
    return [prompt.found(session.handle)[0] for prompt in prompts]


def test_an_entry_is_readable_only_when_every_rank_has_committed():
    pool, prompt = Pool(1 << 24), Prompt.numbered(1)
    first, second = RequestHandler(pool, HYBRID), RequestHandler(pool, HYBRID)
    granted = first.handle(prompt.reserve([0, 1]))
    assert prompt.found(second.handle) == (0, False)
    first.handle(Commit(granted.lease))
    assert prompt.found(second.handle) == (4, False)
    assert second.handle(prompt.pin([0, 1])) == Missing()
    store(second, prompt, [0, 2])
    assert prompt.found(first.handle) == (4, True)
    assert first.handle(Match(prompt.chain)).positions == [69]


def test_a_replicated_part_is_granted_to_the_first_rank_only():
    pool, prompt = Pool(1 << 24), Prompt.numbered(1)
    first, second = (
        RequestHandler(pool, HYBRID).handle(prompt.reserve([0, rank])) for rank in (1, 2)
    )
    assert [slot.part for slot in first.chunks + first.points] == [0, 0, 0, 0, 0, 1]
    assert [slot.part for slot in second.chunks + second.points] == [2]


def test_parts_of_other_hosts_take_no_room_and_are_not_waited_for():
    scope = replace(DENSE, parts=(DENSE.parts[0], replace(DENSE.parts[1], local=False)))
    pool = Pool(4 * slot_bytes(7_000))
    session = RequestHandler(pool, scope)
    store(session, dense(1), [0])
    assert chunks_of(session, dense(1)) == [4]
    assert isinstance(session.handle(dense(2).reserve([1])), Refused)


def test_scopes_share_entries_whatever_their_model_is_called_and_only_then():
    pool, session = dense_pool(8)
    store(session, dense(1))
    assert chunks_of(RequestHandler(pool, replace(DENSE, model="other")), dense(1)) == [4]
    assert chunks_of(RequestHandler(pool, replace(DENSE, parts=DENSE.parts[:1])), dense(1)) == [0]


def test_nothing_is_granted_beyond_a_gap():
    pool, session = dense_pool(8)
    assert session.handle(dense(1).reserve(skip_chunks=2)) == Granted(NO_LEASE, [], [])
    session.close()
    assert not pool.trees


def test_the_least_recently_used_chain_loses_its_deepest_chunks():
    _, session = dense_pool(8)
    store(session, dense(1))
    store(session, dense(2))
    session.handle(Match(dense(1).chain))
    store(session, dense(3, chunks=3))
    assert chunks_of(session, dense(1), dense(2), dense(3)) == [4, 1, 3]


def test_a_chain_never_evicts_its_own_ancestors():
    _, session = dense_pool(6)
    store(session, dense(1))
    store(session, dense(2, chunks=2))
    store(session, dense(1, chunks=9), skip_chunks=4)
    assert chunks_of(session, dense(1, chunks=9), dense(2)) == [6, 0]


def test_all_ranks_keep_the_same_prefix_of_a_request_larger_than_the_pool():
    pool, session = dense_pool(5)
    store(session, dense(1, chunks=50), [0])
    store(RequestHandler(pool, DENSE), dense(1, chunks=50), [1])
    assert chunks_of(session, dense(1, chunks=50)) == [5]


def test_what_cannot_fit_beside_the_pins_deletes_nothing():
    pool, session = dense_pool(20)
    store(session, dense(1, chunks=17))
    store(session, dense(2, chunks=3))
    session.handle(dense(1, chunks=17).pin())
    assert not store(RequestHandler(pool, HYBRID), Prompt.numbered(3, chunks=0)).points
    assert chunks_of(session, dense(1, chunks=17), dense(2)) == [17, 3]
    assert pool.stats().counters.stores_cut_short == 1


def test_what_a_writer_left_incomplete_goes_before_older_good_data():
    pool, session = dense_pool(8)
    store(session, dense(1))
    writer = RequestHandler(pool, DENSE)
    store(writer, dense(2), [0])
    writer.close()
    store(session, dense(3))
    assert chunks_of(session, dense(1), dense(3)) == [4, 4]


def test_a_slow_rank_can_still_complete_its_entries_in_a_full_pool():
    pool, fast = dense_pool(8)
    store(fast, dense(1))
    store(fast, dense(2), [0])
    store(fast, dense(3), [0])
    store(RequestHandler(pool, DENSE), dense(2), [1])
    assert chunks_of(fast, dense(2)) == [4]


@pytest.mark.parametrize("repaired", [False, True])
def test_chunks_below_a_failed_store_go_first_unless_it_is_repeated(repaired):
    _, session = dense_pool(8)
    store(session, dense(1))
    failing = session.handle(dense(2, chunks=2).reserve())
    store(session, dense(2), skip_chunks=2)
    session.handle(Release(failing.lease))
    if repaired:
        store(session, dense(2, chunks=2))
    store(session, dense(3))
    assert chunks_of(session, dense(1), dense(2)) == ([0, 4] if repaired else [4, 0])


def test_a_session_cannot_end_the_leases_of_another_or_commit_a_pin():
    pool, session = dense_pool(8)
    lease = session.handle(dense(1).reserve()).lease
    for request in (Commit(lease), Release(lease)):
        assert isinstance(RequestHandler(pool, DENSE).handle(request), Refused)
    assert session.handle(Commit(lease)) == Done()
    assert isinstance(session.handle(Commit(session.handle(dense(1).pin()).lease)), Refused)
    assert pool.stats().pinned_slots == 8


def test_hits_are_counted_by_kind_once_a_load():
    pool, prompt = Pool(1 << 24), Prompt.numbered(1, kind=PointKind.BRANCH)
    session = RequestHandler(pool, HYBRID)
    store(session, prompt)
    session.handle(prompt.pin([0, 1]))
    session.handle(prompt.pin([0, 2], counts=False))
    counters = pool.stats().counters
    assert counters.hits == dict.fromkeys(["chunk", *PointKind], 0) | {"branch": 1}
    assert counters.hit_tokens == 69


def test_a_resume_point_is_pinned_only_on_its_own_chain():
    session = RequestHandler(Pool(1 << 24), HYBRID)
    first, second = Prompt.numbered(1), Prompt.numbered(2)
    store(session, first)
    store(session, second)
    assert session.handle(replace(first.pin(), point=second.point.key)) == Missing()


def test_chunks_with_no_bytes_carry_resume_points_and_stay_bounded(monkeypatch):
    monkeypatch.setattr("vllm_kvplug.shm.room.MAX_KEYS", 500)
    pool = Pool(1 << 24)
    session = RequestHandler(pool, MAMBA)
    for number in range(30):
        store(session, prompt := Prompt.numbered(number, 100, MAMBA), skip_chunks=100)
        assert prompt.found(session.handle) == (100, True)
    assert pool.stats().entries <= 1010


def test_a_prompt_of_ten_million_tokens_is_stored_loaded_and_dropped():
    chain = [depth.to_bytes(32) for depth in range(10_000_000 // 256 + 1)]
    blocks_before = sys.getallocatedblocks()
    session = RequestHandler(Pool(1 << 30), replace(DENSE, chunk_tokens=256, parts=DENSE.parts[:1]))
    session.handle(Commit(session.handle(Reserve(chain, 0, [], [0])).lease))
    assert len(session.handle(Prompt(DENSE, chain, None).pin([0])).chunks) == 39_062
    del session
    gc.collect()
    assert sys.getallocatedblocks() - blocks_before < 10_000


def test_one_exception_in_the_policy_costs_one_store():
    class FailsOnce(LeastRecentlyUsed):
        def pop(self):
            self.pop = super().pop
            raise RuntimeError

    pool, session = dense_pool(6, FailsOnce())
    store(session, dense(1))
    with pytest.raises(RuntimeError):
        session.handle(dense(2).reserve())
    store(session, dense(3, chunks=6))
    assert chunks_of(session, dense(3, chunks=6)) == [6]
    assert pool.stats().reserved_slots == 0


def test_a_failing_listener_does_not_stop_commits_or_eviction():
    pool, session = dense_pool(4)
    for listeners in (pool.on_resident, pool.on_evicted):
        listeners.append(lambda entry: 1 / 0)
    store(session, dense(1))
    store(session, dense(2))
    assert chunks_of(session, dense(1), dense(2)) == [0, 4]


def test_a_watch_reports_its_own_scopes_chunks_once(monkeypatch):
    pool, session = dense_pool(4)
    watcher, stranger = RequestHandler(pool, DENSE), RequestHandler(pool, HYBRID)
    assert watcher.handle(Watch()) == stranger.handle(Watch()) == Changes([], [], False)
    store(session, dense(1))
    assert watcher.handle(Watch()) == Changes(dense(1).chain[1:], [], False)
    store(session, dense(2, chunks=1))
    assert watcher.handle(Watch()) == Changes(dense(2).chain[1:2], dense(1).chain[4:], False)
    assert stranger.handle(Watch()) == Changes([], [], False)
    monkeypatch.setattr("vllm_kvplug.shm.changes.MAX_WATCHED_CHANGES", 3)
    store(session, dense(3))
    assert [watcher.handle(Watch()).overflowed for _ in range(2)] == [True, False]


def test_a_watch_that_continues_on_a_new_connection_has_lost_changes():
    watcher = RequestHandler(dense_pool(4)[0], DENSE)
    assert [watcher.handle(Watch(continues=True)).overflowed for _ in range(2)] == [True, False]


def test_leases_are_limited_for_each_session():
    pool, session = dense_pool(4)
    store(session, dense(1))
    pin = dense(1).pin()
    replies = [session.handle(pin) for _ in range(limits.MAX_LEASES + 1)]
    assert [type(reply) for reply in replies[-2:]] == [Granted, Refused]
    assert isinstance(RequestHandler(pool, DENSE).handle(pin), Granted)
