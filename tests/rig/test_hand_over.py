"""A prefill engine and a decode engine, driven as a router drives them."""

import random
import select
import socket
import time

import pytest

from tests.support.clusters import (
    SHORT_LEASES,
    mooncake_pools,
    peer_pools,
    wait_for_no_lease,
    wait_for_writes,
)
from tests.support.pools import PoolProcess, wait_until
from tests.support.rig.blueprint import (
    DENSE,
    HYBRID,
    KIMI_K3,
    MLA_HYBRID,
    RECURRENT,
    WINDOWED,
    tokens,
)
from tests.support.rig.families import FAMILIES, is_available
from tests.support.router import FOR_DECODE

pytestmark = pytest.mark.rig

PROMPT = tokens(430)
IMPATIENT = HYBRID.with_settings(lookup_timeout=0.5)


def sending(params, **sampling):
    return {"sampling": {"extra_args": {"kv_transfer_params": params}, **sampling}}


def prefilled(engine, prompt, **inputs):
    """The job, as soon as it has answered. Its stores may still be running."""
    job = engine.submit(prompt, **sending(FOR_DECODE), **inputs)
    engine.step_until(lambda: job.finished)
    return job


def hand_over(prefill, decode, prompt, **inputs):
    sent = prefilled(prefill, prompt, **inputs)
    prefill.step()
    received = decode.submit(prompt, 3, **sending(sent.kv_transfer_params), **inputs)
    decode.drain()
    return sent, received


def read_bytes(pool):
    return sum(tier["read_bytes"] for tier in pool.stats().tiers.values())


@pytest.fixture(scope="module")
def running_peers():
    with peer_pools("128MiB") as pools:
        yield pools


@pytest.fixture
def pair(running_peers, start):
    """`pair(blueprint)` gives two engines, and the second's pool reads from the first's."""
    yield lambda blueprint: [start(blueprint, pool) for pool in running_peers]
    wait_for_no_lease(running_peers[0])
    assert not running_peers[0].stats().counters.hand_overs_expired


@pytest.fixture
def own_peers():
    """List it before `start`."""
    with peer_pools() as pools:
        yield pools


@pytest.mark.parametrize(
    ("blueprint", "computed_tokens"),
    [
        pytest.param(DENSE, 1, id="dense"),
        pytest.param(WINDOWED, 1, id="window"),
        pytest.param(HYBRID, 1, id="hybrid"),
        pytest.param(RECURRENT, 1, id="recurrent"),
        pytest.param(MLA_HYBRID, 1, id="dcp"),
        pytest.param(HYBRID.but(pp=2), 1, id="pp"),
        pytest.param(HYBRID.but(checkpoint_alignment=16), 1, id="kernel checkpoints"),
        pytest.param(HYBRID.but(enable_prefix_caching=False), 1, id="no prefix caching"),
        pytest.param(HYBRID.but(speculation="mtp"), 1, id="mtp"),
        pytest.param(HYBRID.but(speculation="mtp", enable_prefix_caching=False), 1, id="bare mtp"),
        pytest.param(DENSE.but(speculation="eagle"), 1, id="eagle"),
        pytest.param(HYBRID.but(speculation="multi-mtp"), 3, id="multi-mtp"),
        pytest.param(
            HYBRID.with_settings(min_resume_tokens=1000, resume_points="none"), 1, id="no points"
        ),
    ],
)
def test_decode_computes_only_what_it_must(pair, blueprint, computed_tokens):
    prefill, decode = pair(blueprint)
    # Tiny, inside a chunk, at a chunk's end and at a block's.
    for seed, length in enumerate([5, 430, 160 + computed_tokens, 192 + computed_tokens]):
        _, job = hand_over(prefill, decode, tokens(length, seed))
        assert (length - job.reused, len(job.reply)) == (computed_tokens, 3)
    assert (prefill.figures["hand_overs sent"], decode.figures["hand_overs received"]) == (4, 4)


@pytest.mark.parametrize(
    ("name", "reused"),
    [
        ("deepseek-v4", 1_024),
        ("deepseek-v4.1", 1_024 - 128),
        ("glm5next", 1_136),
        ("dflash", 1_149),
    ],
)
def test_compressed_rows_rings_and_drafter_windows_are_handed_over(start, name, reused):
    """At the last whole row, less the window that vLLM replays."""
    if not is_available(name):
        pytest.skip(f"this vLLM has no {name}")
    prefill, decode = start(FAMILIES[name]), start(FAMILIES[name])
    assert hand_over(prefill, decode, tokens(1_150))[1].reused == reused
    assert decode.figures["hand_overs received"] == 1


def test_the_roles_that_nixl_uses_also_hand_over(running_peers, start):
    roles = zip(("kv_producer", "kv_consumer"), running_peers, strict=True)
    engines = [start(HYBRID.but(role=role), pool) for role, pool in roles]
    assert [hand_over(*engines, PROMPT)[1].reused for _ in range(2)] == [429, 429]


@pytest.mark.parametrize("speculation", [None, "mtp"])
def test_kimi_k3_is_handed_over_inside_a_12288_token_block(pair, speculation):
    _, job = hand_over(*pair(KIMI_K3.but(speculation=speculation, blocks=64)), tokens(18_103))
    assert job.reused == 18_102


@pytest.mark.parametrize("blueprint", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_repeated_prompt_and_one_just_past_vllms_own_hit_are_handed_over(pair, blueprint):
    engines = pair(blueprint)
    for length in (390, 390, 400, 433, 433):  # vLLM's own cache ends just before the last 433rd.
        assert hand_over(*engines, tokens(length))[1].reused == length - 1


def test_a_state_that_only_vllms_own_cache_has_is_handed_over(pool, start):
    prefill, decode, prompt = start(HYBRID, pool), start(HYBRID, pool), tokens(433)
    prefill.run(prompt, **sending({"kvplug": {"store": False}}))
    sent, received = hand_over(prefill, decode, prompt)
    assert (sent.reused, received.reused) == (432, 432)


def test_a_second_turn_computes_and_moves_only_its_new_tokens_and_one_state(pair):
    prefill, decode = pair(HYBRID)
    moved = [read_bytes(decode.pools[0])]

    def turn(prompt):
        jobs = hand_over(prefill, decode, prompt)
        moved.append(read_bytes(decode.pools[0]))
        return jobs

    turn(tokens(65, seed=1))
    _, first = turn(tokens(641))
    prefill.forget()
    sent, second = turn(first.text + tokens(61, seed=2))
    assert (sent.reused, second.reused) == (640, 704)
    assert moved[3] - moved[2] == moved[1] - moved[0] > 0


@pytest.mark.parametrize(
    "blueprint",
    [
        pytest.param(HYBRID.but(async_scheduling=False), id="hybrid"),
        pytest.param(HYBRID.but(async_scheduling=True), id="async"),
        pytest.param(HYBRID.but(speculation="mtp"), id="mtp"),
        pytest.param(HYBRID.but(pp=2), id="pp"),
        pytest.param(HYBRID.but(prefix_match_unit=16), id="finer hashes"),
        pytest.param(HYBRID.but(enable_prefix_caching=False), id="no prefix caching"),
        pytest.param(WINDOWED, id="window"),
    ],
)
def test_a_crowd_that_fills_both_engines_is_handed_over(pair, blueprint):
    """Its prompts share prefixes, and need several times the blocks that an engine has."""
    prefill, decode = pair(blueprint.but(blocks=64, max_model_len=416))
    rng = random.Random(0)
    prompts = [tokens(rng.randrange(200)) + tokens(rng.randrange(5, 200), n) for n in range(1, 33)]
    sent, received = [prefill.submit(each, **sending(FOR_DECODE)) for each in prompts], []

    def route():
        prefill.step()
        for job in [job for job in sent if job.finished]:
            sent.remove(job)
            received.append(decode.submit(job.prompt, 5, **sending(job.kv_transfer_params)))
        return not sent

    decode.step_until(route)
    prefill.drain()
    decode.drain()
    computed = [len(job.prompt) - job.reused for job in received]
    assert computed == [1] * 32, (prefill.figures, decode.figures)


@pytest.mark.parametrize("ending", ["stored", "preempted", "aborted"])
def test_with_no_spare_block_prefill_waits_until_its_state_is_stored(pair, ending):
    prefill, decode = pair(HYBRID)
    prefill.copiers[0].stores.clear()
    pending = prefill.scheduler.connector._scheduler.pending_stores
    pending.take_spare_blocks = lambda count: None
    sent = prefill.submit(PROMPT, **sending(FOR_DECODE))
    for _ in range(20):
        prefill.step()
    assert (prefill.scheduler.running[0].num_computed_tokens, sent.finished) == (429, False)
    if ending == "preempted":
        prefill.preempt()
    elif ending == "aborted":
        prefill.abort(sent)
    prefill.finish()
    assert decode.run(PROMPT, **sending(sent.kv_transfer_params)).reused == 429


@pytest.fixture(params=["one pool", "peer", "mooncake"])
def pools(request, shared_pool, running_peers):
    """The prefill engine's and the decode engine's. List it before `start`."""
    if request.param == "mooncake":
        with mooncake_pools() as pools:
            yield pools
    else:
        yield running_peers if request.param == "peer" else [shared_pool] * 2


@pytest.mark.parametrize("blueprint", [HYBRID, RECURRENT], ids=["hybrid", "empty chunks"])
def test_decode_waits_for_a_store_that_is_still_running(pools, start, blueprint):
    prefill, decode = (start(blueprint, pool) for pool in pools)
    prefill.copiers[0].stores.clear()
    job = decode.submit(PROMPT, 3, **sending(prefilled(prefill, PROMPT).kv_transfer_params))
    until = time.monotonic() + 0.2
    decode.step_until(lambda: time.monotonic() > until)
    assert (job.starts, pools[0].stats().hand_over_leases) == ([], 1)
    prefill.finish()
    decode.drain()
    assert job.reused == 429
    wait_for_no_lease(pools[0])
    wait_for_writes(pools[1])


def test_engines_that_span_two_hosts_hand_over(running_peers, own_peers, start):
    hosts = zip(running_peers, own_peers, strict=True)
    prefill, decode = (start(HYBRID.but(tp=2), *pools) for pools in hosts)
    assert hand_over(prefill, decode, PROMPT)[1].reused == 429
    for pool in prefill.pools:
        wait_for_no_lease(pool)


def test_chunks_cross_during_the_prefill_if_the_router_calls_both_at_once(pair):
    prefill, decode = pair(HYBRID.but(max_num_batched_tokens=96))
    before = read_bytes(decode.pools[0])
    job = decode.submit(PROMPT, 3, **sending({"do_remote_prefill": True, "transfer_id": "1"}))
    sent = prefill.submit(PROMPT, **sending(FOR_DECODE))
    prefill.step()
    prefill.step()
    decode.step_until(lambda: read_bytes(decode.pools[0]) > before)
    assert not sent.finished
    prefill.drain()
    decode.drain()
    assert job.reused == 429


def test_a_lease_keeps_a_hand_over_through_traffic_that_evicts_all_else(own_pool, start):
    pool = own_pool("512KiB")
    prefill, decode = start(HYBRID, pool), start(HYBRID, pool)
    unleased = prefill.run(tokens(430, seed=99))
    sent = prefilled(prefill, PROMPT)
    for seed in range(1, 40):
        prefill.run(tokens(430, seed))
        prefill.run(tokens(430, seed))
    assert decode.run(PROMPT, **sending(sent.kv_transfer_params)).reused == 429
    assert decode.run(unleased.prompt).reused == 0


def test_equal_prompts_hold_their_lease_until_the_last_is_loaded(pair):
    prefill, decode = pair(HYBRID)
    for sent, leases in zip([prefilled(prefill, PROMPT) for _ in range(2)], (1, 0), strict=True):
        assert decode.run(PROMPT, **sending(sent.kv_transfer_params)).reused == 429
        time.sleep(0.1)
        wait_until(lambda: prefill.pools[0].stats().hand_over_leases == leases, 10)  # noqa: B023


@pytest.mark.parametrize("ending", ["rejected", "aborted in the queue", "aborted while loading"])
def test_a_decode_request_that_never_runs_ends_its_lease(pair, ending):
    prefill, decode = pair(HYBRID)
    params = prefill.run(PROMPT, **sending(FOR_DECODE)).kv_transfer_params
    assert prefill.pools[0].stats().hand_over_leases == 1
    if ending == "rejected":  # As vLLM's API server reports it.
        decode.submit([0], **sending(params), abort_immediately=True)
        return
    decode.copiers[0].loads.clear()
    job = decode.submit(PROMPT, **sending(params))
    if ending == "aborted while loading":
        decode.step_until(lambda: decode.copiers[0].busy)
    decode.abort(job)


def test_a_prefill_that_is_aborted_ends_its_lease(pair):
    prefill, _ = pair(HYBRID)
    job = prefill.submit(PROMPT, 500, **sending(FOR_DECODE))
    prefill.step_until(lambda: job.reply)
    assert prefill.pools[0].stats().hand_over_leases == 1
    prefill.abort(job)


def test_a_lease_that_decode_never_ends_expires(start):
    with PoolProcess(command=SHORT_LEASES) as pool:
        prefill, decode = start(HYBRID, pool), start(HYBRID, pool)
        params = prefill.run(PROMPT, **sending(FOR_DECODE)).kv_transfer_params
        wait_until(lambda: pool.stats().counters.hand_overs_expired == 1)
        assert pool.stats().pinned_slots == 0
        assert decode.run(PROMPT, **sending(params)).reused == 429, "it is still cached"
        for engine in (prefill, decode):
            engine.audit()
            engine.pools = ()


def test_unclaimed_hand_overs_leave_half_of_the_pool_to_others(own_pool, start):
    pool = own_pool("512KiB")
    engine = start(HYBRID, pool)
    unclaimed = [engine.run(tokens(430, seed), **sending(FOR_DECODE)) for seed in range(1, 30)]
    stats = pool.stats()
    assert 0 < stats.hand_over_leases == len(unclaimed) - stats.counters.hand_overs_over_budget < 29
    assert [engine.run(PROMPT).reused for _ in range(2)] == [0, 416]
    for job in unclaimed:
        engine.submit([0], **sending(job.kv_transfer_params), abort_immediately=True)


def test_a_prefill_engine_that_freezes_in_its_store_costs_a_recompute(pair):
    prefill, decode = pair(IMPATIENT)
    prefill.copiers[0].stores.clear()
    _, job = hand_over(prefill, decode, PROMPT)
    assert (job.reused, len(job.reply), decode.figures["hand_overs missed"]) == (0, 3, 1)
    wait_until(lambda: not prefill.pools[0].stats().hand_over_leases, 10)
    prefill.finish()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_a_pool_that_is_lost_in_mid_hand_over_costs_a_recompute(start, side, fault):
    with peer_pools(command=SHORT_LEASES) as (source, reader):
        blueprint, lost = IMPATIENT.with_settings(pool_timeout=0.5), (source, reader)[side]
        prefill, decode = start(HYBRID, source), start(blueprint, reader)
        params = prefill.run(PROMPT, **sending(FOR_DECODE)).kv_transfer_params
        getattr(lost, fault)()
        job = decode.run(PROMPT, 3, **sending(params))
        assert (job.reused, len(job.reply)) == (0, 3)
        lost.thaw() if fault == "freeze" else lost.start()
        for pool in (source, reader):
            wait_for_no_lease(pool)
        prefill.pools = decode.pools = ()


def test_a_receipt_for_other_keys_is_not_waited_for(pair, warnings):
    prefill, decode = pair(HYBRID.with_settings(lookup_timeout=3600))
    params = prefill.run(PROMPT, **sending(FOR_DECODE), cache_salt="other").kv_transfer_params
    key = params["kvplug_hand_over"]["key"]
    for seed, position in enumerate([429, 430, 0, -1, 1 << 62]):
        forged = params | {"kvplug_hand_over": {"position": position, "key": key}}
        assert decode.run(tokens(430, seed), **sending(forged)).reused == 0
    assert decode.figures["hand_overs mismatched"] == 5
    assert sum("this one cannot read" in each for each in warnings()) == 1


def test_a_hand_over_that_never_comes_is_waited_for_once(pool, start, warnings):
    engine = start(HYBRID.with_settings(lookup_timeout=1.5), pool)  # A miss this old is retried.
    assert engine.run(PROMPT, **sending({"do_remote_prefill": True})).reused == 0
    assert pool.stats().latencies["fetch"].count == 1
    assert any("`storage` lists every prefill host" in each for each in warnings())


def test_a_request_that_waits_for_a_hand_over_delays_no_other(start):
    engine = start(HYBRID.but(max_num_seqs=1).with_settings(lookup_timeout=3600))
    waiting = engine.submit(PROMPT, **sending({"do_remote_prefill": True}))
    other = engine.submit(tokens(50, seed=1))
    engine.step_until(lambda: other.finished)
    assert waiting.starts == []
    engine.abort(waiting)


def test_malformed_fields_cost_one_wait_and_a_miss(start):
    engine = start(HYBRID.with_settings(lookup_timeout=0.2))
    receipts = [None, 7, "x", [], {}, {"position": "1", "key": "0" * 64}]
    receipts += [{"position": 1, "key": key} for key in ("zz" * 32, "0" * 64 + "\n", "\ud800", 5)]
    jobs = [
        engine.submit(
            tokens(50, seed), 2, **sending({"do_remote_prefill": True, "kvplug_hand_over": receipt})
        )
        for seed, receipt in enumerate(receipts)
    ]
    engine.drain()
    assert {(job.reused, len(job.reply)) for job in jobs} == {(0, 2)}


def test_a_host_that_a_request_names_is_never_dialled(start):
    engine = start(HYBRID.with_settings(lookup_timeout=0.2))
    with socket.create_server(("127.0.0.1", 0)) as bait:
        host, port = bait.getsockname()
        params = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
        assert engine.run(PROMPT, **sending(params)).reused == 0
        assert select.select([bait], [], [], 0)[0] == []


def test_prefill_returns_no_receipt_where_decode_could_use_none(start):
    engine = start(HYBRID)
    assert engine.run(PROMPT).kv_transfer_params is None
    assert engine.run(tokens(1), **sending(FOR_DECODE)).kv_transfer_params is None
    assert engine.run(PROMPT, **sending(FOR_DECODE, prompt_logprobs=1)).kv_transfer_params is None
    assert (
        engine.run(PROMPT, **sending(FOR_DECODE | {"max_offload_tokens": 400})).kv_transfer_params
        is None
    )
    consumer = start(HYBRID.but(role="kv_consumer"))
    assert consumer.run(PROMPT, **sending(FOR_DECODE)).kv_transfer_params is None


def test_in_a_multi_connector_the_routers_fields_are_left_to_the_other_children(start):
    engine = start(HYBRID.but(children=(None,)).with_settings(lookup_timeout=3600))
    assert engine.run(PROMPT, **sending(FOR_DECODE)).kv_transfer_params is None
    assert engine.run(tokens(430, seed=1), **sending({"do_remote_prefill": True})).reused == 0
