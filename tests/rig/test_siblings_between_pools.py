"""A sibling's entries arrive through peers, tiers, a restart and a hand-over."""

import pytest

from tests.rig.test_hand_over import hand_over, prefilled, sending
from tests.support.clusters import peer_pools, wait_for_no_lease, wait_for_writes
from tests.support.golden_keys import DiskPool
from tests.support.pools import wait_until
from tests.support.restarts import restart
from tests.support.rig.blueprint import (
    GDN_HYBRID,
    KDA_HYBRID,
    tokens,
)
from tests.support.rig.siblings import (
    NARROW,
    NOT_STORED,
    PAIRED,
    PROMPT,
    WIDE,
    each_pair,
    moves,
    next_turn,
)

pytestmark = pytest.mark.rig


@pytest.fixture(scope="module")
def peers():
    with peer_pools() as pools:
        yield pools


@each_pair
def test_a_peer_serves_its_own_deployments_entries(peers, start, pair):
    assert moves(*map(start, pair, peers))
    wait_for_no_lease(peers[0])


def test_a_restarted_pool_still_knows_a_writer_that_has_gone(pool, start):
    from tests.support.rig.engine import Engine

    running = start(NARROW, pool)
    running.run(tokens(5, seed=3))
    with Engine(WIDE.but(weights=running.model.weights), pool) as writer:
        first = writer.run(PROMPT, max_tokens=9)
    restart(pool)
    for reader in (running, start(KDA_HYBRID.but(tp=2), pool)):
        assert reader.run(next_turn(first), **NOT_STORED).reused == 309


@pytest.fixture(scope="module")
def three_hosts(tmp_path_factory):
    """Their pools share a disk tier."""
    tier = tmp_path_factory.mktemp("tier")
    with DiskPool(tier) as first, DiskPool(tier) as second, DiskPool(tier) as third:
        yield first, second, third


def test_a_disk_tier_outlives_the_writer_and_its_pool(three_hosts):
    from tests.support.rig.engine import Engine

    pool, prompts = three_hosts[0], []
    for weights, (written, _) in enumerate(PAIRED.values()):
        with Engine(written.but(weights=weights), pool) as writer:
            prompts.append(next_turn(writer.run(PROMPT, max_tokens=9)))
    wait_for_writes(pool)
    pool.restart()
    for weights, (_, read) in enumerate(PAIRED.values()):
        with Engine(read.but(weights=weights), pool) as reader:
            assert reader.run(prompts[weights], **NOT_STORED).reused == 309


@pytest.mark.parametrize(
    "spread", [WIDE, KDA_HYBRID.but(tp=2, dcp=2), NARROW], ids=["tp", "dcp", "pp"]
)
def test_a_deployment_on_two_hosts_writes_and_reads_through_a_shared_tier(
    three_hosts, start, spread
):
    *two, third = three_hosts
    large = start(spread, *two)
    first = large.run(PROMPT, max_tokens=9)
    for pool in two:
        wait_for_writes(pool)
    second = start(KDA_HYBRID, third).run(next_turn(first), max_tokens=9)
    assert second.reused == 309
    wait_for_writes(third)
    wait_until(lambda: large.run(next_turn(second, seed=2), **NOT_STORED).reused == 388)


def test_with_no_tier_half_of_a_deployment_is_of_no_use(shared_pool, pool, start):
    pools = shared_pool, pool
    large, small = start(WIDE, *pools), start(KDA_HYBRID, pools[0])
    assert not moves(large, small)
    assert not moves(small, large, tokens(301, seed=2))


@pytest.fixture(params=["one pool", "peers"])
def pools(request, shared_pool, peers):
    return peers if request.param == "peers" else (shared_pool, shared_pool)


@pytest.mark.parametrize(
    "pair",
    [
        *PAIRED.values(),
        (NARROW, WIDE),
        (GDN_HYBRID.but(tp=4, speculation="mtp"), GDN_HYBRID.but(speculation="mtp")),
        (GDN_HYBRID.but(tp=2), GDN_HYBRID.but(speculation="ngram")),
    ],
    ids=[*PAIRED, "to a wider one", "mtp", "ngram"],
)
def test_prefill_hands_over_to_a_decode_of_another_size(pools, start, pair):
    prefill, decode = map(start, pair, pools)
    for seed, length in enumerate([5, 430, 193]):
        _, job = hand_over(prefill, decode, tokens(length, seed))
        assert (job.reused, len(job.reply)) == (length - 1, 3)
    assert decode.figures["hand_overs received"] == 3

    # A router that calls both at once has no receipt to pass on.
    job = decode.submit(PROMPT[1:], 3, **sending({"do_remote_prefill": True, "transfer_id": "1"}))
    decode.step()
    prefilled(prefill, PROMPT[1:])
    prefill.drain()
    decode.drain()
    assert job.reused == 299
    wait_for_no_lease(pools[0])
    assert not pools[0].stats().counters.hand_overs_expired


def test_with_no_receipt_decode_waits_where_a_drafting_prefill_stops(pools, start):
    pair = WIDE.but(speculation="multi-mtp"), NARROW.but(draft_layers=3)
    prefill, decode = map(start, pair, pools)
    prefilled(prefill, PROMPT)
    prefill.drain()
    job = decode.run(PROMPT, 3, **sending({"do_remote_prefill": True}))
    assert (job.reused, decode.figures["hand_overs received"]) == (298, 1)
    wait_for_no_lease(pools[0])


def test_decode_waits_for_a_siblings_store_that_is_still_running(pools, start):
    prefill, decode = map(start, (WIDE, NARROW), pools)
    prefill.copiers[-1].stores.clear()
    job = decode.submit(PROMPT, 3, **sending(prefilled(prefill, PROMPT).kv_transfer_params))
    for _ in range(200):
        decode.step()
    assert (job.starts, pools[0].stats().hand_over_leases) == ([], 1)
    prefill.finish()
    decode.drain()
    assert job.reused == 300
    wait_for_no_lease(pools[0])


@pytest.mark.parametrize("ending", ["rejected", "aborted while loading"])
def test_a_decode_request_that_never_runs_ends_a_siblings_lease(pools, start, ending):
    prefill, decode = map(start, (WIDE, NARROW), pools)
    params = prefilled(prefill, PROMPT).kv_transfer_params
    prefill.drain()
    assert pools[0].stats().hand_over_leases == 1
    if ending == "rejected":
        decode.submit([0], **sending(params), abort_immediately=True)
    else:
        decode.copiers[0].loads.clear()
        job = decode.submit(PROMPT, **sending(params))
        decode.step_until(lambda: decode.copiers[0].busy)
        decode.abort(job)
    decode.finish()
    wait_for_no_lease(pools[0])
    assert not pools[0].stats().counters.hand_overs_expired
