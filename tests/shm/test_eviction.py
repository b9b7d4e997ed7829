"""What the pool's own eviction keeps, beside what plain LRU would."""

import sys

import pytest

from benchmarks.workloads import Workloads
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.policies import CachePolicy, Eviction
from vllm_kvplug.models.replay import replay
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.rpc.protocol import Commit
from vllm_kvplug.shm.eviction import LeastRecentlyUsed
from vllm_kvplug.shm.pool import Pool

POOL_BYTES = 8 << 20
"""About 20 hybrid prompts of four chunks, or 128 dense ones."""


def store(session, prompt):
    session.handle(Commit(session.handle(prompt.reserve()).lease))


def serve(session, prompt):
    """Whether all of it was there. Afterwards it is."""
    hit = prompt.found(session.handle) == (len(prompt.chain) - 1, prompt.point is not None)
    store(session, prompt)
    return hit


def ours_and_lru(scenario, scope=HYBRID, pool_bytes=POOL_BYTES):
    pools = Pool(pool_bytes), Pool(pool_bytes, LeastRecentlyUsed())
    return tuple(scenario(RequestHandler(pool, scope)) for pool in pools)


def test_prompts_that_recur_outlast_a_stream_of_prompts_that_never_do():
    def scenario(session):
        hits = []
        for turn in range(400):
            serve(session, Prompt.numbered(1000 + turn, 4, DENSE))
            hits.append(serve(session, Prompt.numbered(turn % 24, 4, DENSE)))
        return sum(hits[-100:])

    ours, lru = ours_and_lru(scenario, DENSE, POOL_BYTES // 4)
    assert (ours > 90, lru) == (True, 0)


def test_a_long_chain_outlasts_newer_states_that_save_little():
    def scenario(session):
        serve(session, long := Prompt.numbered(0, chunks=60))
        for number in range(1, 25):
            serve(session, Prompt.numbered(number, chunks=1))
        return serve(session, long)

    assert ours_and_lru(scenario) == (True, False)


@pytest.mark.parametrize("used", [PointKind.BOUNDARY, PointKind.END])
def test_the_kind_of_resume_point_that_hits_is_kept_over_the_kind_that_does_not(used):
    """Each request leaves both kinds. The pool has room for enough history only of one."""

    def prompt(number, kind):
        tail = [0] * (1 + (kind is PointKind.END))
        return Prompt.of([number] * 64 + tail, kind=kind)

    def scenario(session):
        hits = []
        for number in range(400):
            for kind in (PointKind.BOUNDARY, PointKind.END):
                store(session, prompt(number, kind))
            hits.append(prompt(max(number - 10, 0), used).found(session.handle)[1])
        return sum(hits[-100:])

    ours, lru = ours_and_lru(scenario)
    assert ours > 90 > 50 > lru


def test_chunks_go_with_their_last_resume_point():
    pool = Pool(POOL_BYTES)
    session = RequestHandler(pool, HYBRID)
    prompts = [Prompt.numbered(number) for number in range(100)]
    for prompt in prompts:
        store(session, prompt)
    found = [prompt.found(session.handle) for prompt in prompts]
    assert sum(has_point for _, has_point in found) >= 19
    assert sum(chunks > 0 and not has_point for chunks, has_point in found) <= 1


@pytest.mark.parametrize(("other_prompts", "chunks_left"), [(1, 4), (8, 0)])
def test_chunks_wait_a_while_for_the_resume_point_of_a_prefill_in_progress(
    other_prompts, chunks_left
):
    session = RequestHandler(Pool(POOL_BYTES), HYBRID)
    for number in range(100, 140):
        store(session, Prompt.numbered(number))
    store(session, unfinished := Prompt(HYBRID, Prompt.numbered(0).chain, None))
    for number in range(other_prompts):
        store(session, Prompt.numbered(1 + number))
    assert unfinished.found(session.handle)[0] == chunks_left


def test_a_favourite_that_is_no_longer_used_makes_way():
    session = RequestHandler(Pool(POOL_BYTES), HYBRID)
    for favourites in (range(15), range(100, 115)):
        hits = [serve(session, Prompt.numbered(n)) for _ in range(40) for n in favourites]
        assert all(hits[-30:])


@pytest.mark.slow
@pytest.mark.parametrize("scope", [HYBRID, DENSE], ids=["hybrid", "dense"])
def test_what_eviction_remembers_does_not_grow_with_time(scope):
    session = RequestHandler(Pool(POOL_BYTES // 8), scope)
    blocks = []
    for start in (0, 2500):
        for number in range(start, start + 2500):
            serve(session, Prompt.numbered(number if number % 3 else 0, 4, scope))
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 1000


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["system_prompts", "documents", "steady_chats", "shifts"])
def test_it_reuses_more_than_lru_on_workloads_of_other_shapes(workload):
    plan = DeploymentPlan.of("kimi-k3", EngineFlags(tp=8, dcp=8, kv_cache_dtype="fp8"))
    requests = getattr(Workloads(1000), workload)()
    ours, lru = (replay(requests, plan, 48 << 30, CachePolicy(each)) for each in Eviction)
    assert ours.token_hit_rate > lru.token_hit_rate + 0.02
