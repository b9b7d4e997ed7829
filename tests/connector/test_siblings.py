"""Lookups under siblings' keys, against real pools, tiers and peers."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
from msgspec import structs

from tests.support.clusters import SECRET, wait_for_writes
from tests.support.pools import PoolProcess, free_port, wait_until
from tests.support.tiled import PROVENANCE, Spec, TiledDeployment
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.connector.hand_over import HandOver, Incoming
from vllm_kvplug.connector.jobs import LoadJob, Snapshot, StoreJob
from vllm_kvplug.connector.lookups import PendingLookup, SchedulerContext
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.connector.pools import EnginePools, HostPool
from vllm_kvplug.connector.siblings import MAX_SIBLINGS, Siblings
from vllm_kvplug.prefix import keys
from vllm_kvplug.prefix.lookup import TierCosts
from vllm_kvplug.prefix.queries import Announce
from vllm_kvplug.projection.tiles import StateShape
from vllm_kvplug.transfer.cpu import CpuCopier

TOKENS = list(range(200))
DENSE = Spec()
HYBRID = Spec(state=StateShape("gdn", 4, 4, 4, 4, 4))


class Scheduler(TiledDeployment):
    def __init__(self, spec, pool):
        super().__init__(spec, pool)
        self.pools = EnginePools(30, HostPool(PoolClient(pool.settings, self.scope)))
        self.callback(self.pools.close)
        self.siblings = Siblings(self.model, self.advert)
        self._context = SchedulerContext(self.schema, None, self.pools, siblings=self.siblings)
        self._context.prefill_rate.costs = TierCosts(1, prefill_tokens_per_s=0.001)

    def look_up(self, tokens=TOKENS, above=0, limit=199, **fields):
        searched = self._context, self.chain(tokens), None, above, limit
        lookup = PendingLookup(*searched, chain_of=lambda s: s.chain(tokens, None), **fields)
        hit = wait_until(lookup.poll)
        assert not lookup.failed
        return hit

    def resume(self, **fields):
        """The position of a hit in a sibling's entries, whose values are checked."""
        hit = self.look_up(**fields)
        own = self.chain(TOKENS).keys(hit.resident_chunks * self.spec.chunk)
        assert self.load(LoadJob(own, None, range(hit.position), self.tables, hit.sibling))
        assert self.holds(range(hit.position))
        return hit.position

    def leave(self, position, tokens=TOKENS):
        self.compute(range(position))
        self.store(tokens, position)
        return self


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, pool):
    return lambda spec, on=pool: stack.enter_context(Scheduler(spec, on))


def test_the_deepest_hit_wins_and_our_own_wins_a_tie(start):
    ours = start(HYBRID).leave(100)
    assert (ours.look_up().position, ours.look_up().sibling) == (100, None)
    start(HYBRID.but(tp=4, chunk=48)).leave(100)
    assert ours.look_up().sibling is None

    deeper = start(HYBRID.but(tp=2, chunk=8)).leave(177)
    hit = ours.look_up()
    assert (hit.position, hit.resident_chunks, hit.sibling.advert) == (177, 3, deeper.advert)
    assert ours.resume() == 177
    assert ours.look_up(above=177).position == 0
    assert ours.look_up(limit=176).position == 100


@pytest.mark.parametrize(
    ("model", "stored", "limit", "resumed"),
    [
        (DENSE, 150, 192, 144),
        (DENSE, 199, 192, 192),
        (HYBRID, 150, 192, 0),
        (HYBRID, 144, 192, 144),
    ],
)
def test_a_reader_with_pages_resumes_on_one(start, model, stored, limit, resumed):
    writer = start(model.but(tp=2)).leave(stored)
    assert start(model.but(step_tokens=16)).look_up(limit=limit).position == resumed
    writer.look_up()
    assert writer.siblings.grid_tokens == 16


def test_a_window_is_used_only_where_it_covers_the_readers_blocks(start):
    model = Spec(window=31)
    writer, reader = start(model.but(block=8)).leave(120), start(model)
    assert reader.look_up().position == 0
    writer.look_up()
    assert (writer.siblings.grid_tokens, reader.siblings.grid_tokens) == (16, 1)
    writer.leave(112)
    assert reader.resume() == 112


def test_a_miss_makes_as_many_round_trips_with_siblings_and_hashes_little_more(start):
    ours, long_prompt = start(HYBRID).leave(20), list(range(1, 100_000))

    def miss():
        ours.look_up()
        with (
            mock.patch.object(ours.pools, "ask", wraps=ours.pools.ask) as ask,
            mock.patch.object(keys, "blake3", wraps=keys.blake3) as hasher,
        ):
            assert ours.look_up(long_prompt, limit=99_998).position == 0
        return ask.call_count, hasher.call_count

    trips, hashes = miss()
    for number in range(2, MAX_SIBLINGS + 5):
        start(HYBRID.but(block=8 * number)).leave(20)
    # Each sibling's root, its first chunk, and the point that it has under that root.
    assert miss() == (trips, hashes + 3 * MAX_SIBLINGS)


def test_an_advert_that_cannot_be_read_or_used_hides_no_other(start, pool):
    other_values = structs.replace(PROVENANCE, facts={"the model's dtype": "float16"})
    start(HYBRID.but(provenance=other_values)).leave(190)
    ours = start(HYBRID)
    for number, tiling in enumerate(
        [b"", ours.advert.tiling.replace(b"format\x01", b"format\x02")]
    ):
        advert = structs.replace(ours.advert, namespace=keys.derive_key(number), tiling=tiling)
        pool.client(ours.scope).call(Announce(ours.model, advert))
    start(HYBRID.but(tp=2)).leave(70)
    assert ours.resume() == 70
    assert len(list(ours.siblings.chains(lambda sibling: sibling))) == 1


@pytest.mark.slow
def test_a_new_pool_learns_of_a_running_engine_at_its_next_lookup(start, pool):
    writer = start(HYBRID.but(tp=2))
    writer.look_up()
    pool.restart()
    pool.client(writer.scope)
    wait_until(lambda: suppressed(writer.look_up) and suppressed(writer.leave, 90))
    assert start(HYBRID).resume() == 90


def suppressed(function, *arguments):
    with contextlib.suppress(AssertionError):
        return function(*arguments)


@pytest.mark.slow
def test_only_the_deepest_prefix_is_read_from_a_tier(stack, tmp_path):
    flags = "--storage", f"lmcache+fs://{tmp_path}"
    with PoolProcess(*flags) as first:
        for spec, position in ((HYBRID, 40), (HYBRID.but(tp=4), 130), (HYBRID.but(tp=2), 170)):
            with Scheduler(spec, first) as writer:
                writer.leave(position).look_up()
        wait_for_writes(first)
    pool = stack.enter_context(PoolProcess(*flags))
    assert stack.enter_context(Scheduler(HYBRID, pool)).resume() == 170
    assert pool.stats().entries == 170 // 32 + 1


@pytest.mark.slow
@pytest.mark.parametrize("is_handed_over", [False, True])
def test_a_writer_on_two_hosts_is_read_from_both_as_peers(stack, is_handed_over):
    writer, urls = TiledDeployment(HYBRID.but(tp=2)), []
    writer.compute(range(170))
    entries = writer.entries(TOKENS, 170)
    for rank in writer.ranks:
        urls += "--storage", f"tcp://127.0.0.1:{free_port()}"
        host = stack.enter_context(PoolProcess("--listen", urls[-1], env=SECRET))
        scope = writer.schema.scope("model", [shard for shard, _ in rank.held])
        host.client(scope).call(Announce(writer.model, writer.advert))
        mover = Mover(host.settings, writer.schema, scope, rank.held, CpuCopier())
        stack.callback(mover.close)
        job = StoreJob(entries.chain, 0, writer.tables, [Snapshot(entries.point, writer.tables)])
        assert mover.store(job).result().ok
    pool = stack.enter_context(PoolProcess(*urls, env=SECRET))
    reader, fields = stack.enter_context(Scheduler(HYBRID, pool)), {}
    if is_handed_over:  # With no search of the tiers, only the wait for the hand-over can fetch.
        receipt = HandOver.at(writer.schema, writer.chain(TOKENS), 170).receipt
        fields = {"incoming": Incoming(170, receipt, None)}
        reader._context.prefill_rate.costs = replace(TierCosts(), min_gain_tokens=1000)
    assert reader.resume(**fields) == 170


def tier_asks(pool):
    return next(iter(pool.stats().tiers.values()))["asks"]


@pytest.mark.slow
def test_a_miss_calls_a_tier_as_often_with_siblings(stack, tmp_path):
    pool = stack.enter_context(PoolProcess("--storage", f"lmcache+fs://{tmp_path}"))
    ours = stack.enter_context(Scheduler(HYBRID, pool))

    def asks_of_a_miss(first_token):
        before = tier_asks(pool)
        assert ours.look_up(list(range(first_token, first_token + 200))).position == 0
        return tier_asks(pool) - before

    # The pool also polls the tier now and then, which the minimum leaves out.
    alone = min(map(asks_of_a_miss, range(5)))
    for number in range(2, 2 + MAX_SIBLINGS):
        stack.enter_context(Scheduler(HYBRID.but(block=16 * number), pool)).look_up()
    assert min(map(asks_of_a_miss, range(5, 10))) == alone > 0
    assert len(list(ours.siblings.chains(lambda sibling: sibling))) == MAX_SIBLINGS


@pytest.mark.slow
def test_the_waits_that_lose_a_race_stop_polling_the_tier(stack, tmp_path):
    """With no receipt, decode waits under its own keys and each sibling's."""
    pool = stack.enter_context(PoolProcess("--storage", f"lmcache+fs://{tmp_path}"))
    writer, reader = (stack.enter_context(Scheduler(HYBRID.but(tp=tp), pool)) for tp in (2, 1))
    own = HandOver.at(reader.schema, reader.chain(TOKENS), 170)

    with ThreadPoolExecutor(1) as threads:
        resumed = threads.submit(reader.resume, incoming=Incoming(170, None, own))
        wait_until(lambda: tier_asks(pool) > 5)
        writer.leave(170)
        assert resumed.result() == 170
    wait_until(lambda: tier_asks(pool) == (time.sleep(0.3) or tier_asks(pool)), timeout_s=10)
