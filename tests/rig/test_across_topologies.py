"""A deployment resumes what another one stored, whatever their parallel sizes and layouts.

The rig's bytes depend on their place in the whole model, so it checks each conversion.
"""

import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.test_golden_keys import cuda  # noqa: F401
from tests.rig.test_gpu_worker import on_a_gpu  # noqa: F401
from tests.rig.test_hand_over import hand_over, prefilled, sending
from tests.rig.test_keys import digest
from tests.support.clusters import peer_pools, wait_for_no_lease, wait_for_writes
from tests.support.commands import manage
from tests.support.golden_keys import DiskPool
from tests.support.pools import wait_until
from tests.support.restarts import restart
from tests.support.rig.blueprint import (
    CPU_BACKEND,
    DENSE,
    DESCRIBED_KIMI_K3,
    GDN_HYBRID,
    HYBRID,
    KDA_HYBRID,
    MAMBA2_HYBRID,
    ONE_GROUP_HYBRID,
    OPAQUE,
    tokens,
)
from tests.support.rig.topologies import MODELS, WINDOW_TOKENS, random_pair
from tests.support.rig.workload import PAIRS, storm

pytestmark = pytest.mark.rig

SEEDS = int(os.environ.get("KVPLUG_TEST_TOPOLOGY_SEEDS", "4"))
NEWER_VLLM = Path(__file__).parents[2] / ".venv-vllm35"
PROMPT = tokens(301)
NOT_STORED = sending({"kvplug": {"store": False}})

WIDE = KDA_HYBRID.but(tp=4, dcp=2, interleave=4, conv_layout="DS")
NARROW = KDA_HYBRID.but(pp=2).with_settings(chunk_tokens=48)
PAIRED = {
    "dense": (DENSE.but(tp=4, dcp=2), DENSE.but(layout="LBHNC").with_settings(chunk_tokens=24)),
    "window": (MODELS["window"].but(tp=2), MODELS["window"].but(pp=2)),
    "kda": (WIDE, NARROW),
}
each_pair = pytest.mark.parametrize("pair", PAIRED.values(), ids=PAIRED)


def next_turn(job, seed=1):
    return job.text + tokens(70, seed)


def moves(writer, reader, prompt=PROMPT, **inputs):
    """Whether `reader` continues `writer`'s reply at its last token. Else it must load nothing."""
    first = writer.run(prompt, max_tokens=9, **inputs)
    second = reader.run(next_turn(first), max_tokens=3, **inputs)
    assert second.reused == len(first.text) - 1 or not second.loads
    return bool(second.loads)


def looked_up(engine, prompt, found_tokens):
    """A job whose lookup has ended, and whose load has not begun."""
    job = engine.submit(prompt, max_tokens=3)
    look_up = engine.scheduler.connector.get_num_new_matched_tokens
    assert wait_until(lambda: look_up(engine.scheduler.requests[job.id], 0)[0]) == found_tokens
    return job


def resume_position(writer, reader, last, prompt):
    """Where `reader` must take up `prompt`, which continues the job that `writer` ran `last`."""
    position = len(last.text) - 1
    if writer.blueprint.speculation:  # Drafts decide how much of a reply has final rows and states.
        position = writer.run(prompt, **NOT_STORED).reused
    if any(layer.window for layer in writer.blueprint.layers):
        ours, theirs = (engine.blueprint.block for engine in (reader, writer))
        first_row = position - WINDOW_TOKENS + 1
        if first_row // theirs * theirs > first_row // ours * ours:
            return (len(last.prompt) - max(writer.model.lookahead, 1)) // ours * ours
    return position


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("model", MODELS)
def test_a_conversation_moves_between_two_random_deployments(request, start, model, seed):
    if seed % 2:
        request.getfixturevalue("cuda")
    rng, (writer, reader) = random.Random(seed), map(start, random_pair(model, seed))
    job = writer.run(tokens(rng.randrange(260, 330)), rng.randrange(1, 40))
    for turn in range(1, 4):
        prompt = job.text + tokens(rng.randrange(150, 180), seed=turn)
        position = resume_position(writer, reader, job, prompt)
        assert position > job.reused, "the writer stored nothing new"
        job = reader.run(prompt, rng.randrange(2, 40))
        assert job.reused == position, (turn, writer.blueprint, reader.blueprint)
        writer, reader = reader, writer


@pytest.mark.parametrize(
    ("pair", "reused"), [*zip(PAIRED.values(), (300, 288, 288), strict=True)], ids=PAIRED
)
def test_a_resend_hits_and_the_reader_then_needs_no_sibling(shared_pool, start, pair, reused):
    writer, reader = start(pair[0].but(served_model_name="retired")), start(pair[1])
    writer.run(PROMPT, max_tokens=9)
    assert reader.run(PROMPT, **NOT_STORED).reused == reused
    job = reader.run(PROMPT + tokens(60, seed=1), max_tokens=9)
    manage(shared_pool, "clear", "--model=retired", "--yes")
    assert reader.run(next_turn(job)).reused == 369
    assert reader.executor.sibling_loads == 2


def test_a_load_continues_a_hit_in_vllms_own_cache(start):
    writer, reader = start(WIDE), start(NARROW)
    reader.run(tokens(140), **NOT_STORED)
    job = reader.submit(next_turn(writer.run(PROMPT, max_tokens=9)))
    reader.drain()
    assert job.loads == [range(128, 309)]


def test_a_sibling_supplies_our_own_chunks_too_if_they_go_after_the_lookup(shared_pool, start):
    writer, reader = start(WIDE), start(NARROW.but(served_model_name="emptied"))
    prompt = next_turn(writer.run(PROMPT, max_tokens=9))
    reader.run(tokens(200))
    reader.forget()
    job = looked_up(reader, prompt, 309)
    manage(shared_pool, "clear", "--model=emptied", "--yes")
    reader.drain()
    assert job.reused == 309


@pytest.mark.usefixtures("on_a_gpu")
@each_pair
def test_a_conversion_goes_through_a_gpus_copier(start, pair):
    first, second = map(start, pair)
    assert moves(first, second)
    assert moves(second, first, tokens(301, seed=2))


def test_an_engine_with_no_prefix_caching_reads_and_is_read(start):
    caching, bare = start(WIDE), start(NARROW.but(enable_prefix_caching=False))
    assert moves(caching, bare)
    assert moves(bare, caching, tokens(301, seed=2))


def test_a_window_is_cut_from_full_attention_and_never_fills_it(start):
    windowed = start(MODELS["window"])
    full = start(MODELS["window"].but(tp=2, disable_hybrid_kv_cache_manager=True))
    assert moves(full, windowed)
    assert not moves(windowed, full, tokens(301, seed=2))


def test_the_deepest_of_several_siblings_is_loaded(start):
    reader, *writers = (
        start(GDN_HYBRID.but(tp=tp, pp=pp)) for tp, pp in [(1, 2), (1, 1), (2, 1), (4, 1)]
    )
    reader.run(tokens(100))
    for writer, length in zip(writers, (150, 301, 200), strict=True):
        writer.run(tokens(length))
    assert [reader.run(tokens(n), **NOT_STORED).reused for n in (400, 210, 151)] == [301, 200, 150]


def test_kimi_k3_moves_from_tp8_with_dcp8_to_tp4_and_back(own_pool, start):
    pool = own_pool("256MiB")
    wide, narrow = start(DESCRIBED_KIMI_K3, pool), start(DESCRIBED_KIMI_K3.but(tp=4, dcp=1), pool)
    assert (wide.scheduler.block_size, narrow.scheduler.block_size) == (12_288, 2_944)

    first = wide.run(tokens(18_103), max_tokens=3)
    second = narrow.run(first.text + tokens(7_000, seed=1), max_tokens=3)
    third = wide.run(next_turn(second, seed=2), max_tokens=3)
    assert (first.reused, second.reused, third.reused) == (0, 18_105, 25_108)


@pytest.mark.parametrize("drafter", ["mtp", "eagle", "multi-mtp"])
@pytest.mark.parametrize("conv_layout", ["SD", "DS"])
def test_a_reader_with_no_drafter_reads_one_that_has(start, drafter, conv_layout):
    writer = start(ONE_GROUP_HYBRID.but(tp=2, speculation=drafter, conv_layout=conv_layout))
    if drafter == "multi-mtp":  # Its config.json lists more draft layers.
        reader = start(ONE_GROUP_HYBRID.but(draft_layers=3))
    else:
        reader = start(ONE_GROUP_HYBRID)
    first = writer.run(PROMPT, max_tokens=30)
    assert reader.run(next_turn(first), max_tokens=3).reused == 320


@pytest.mark.parametrize(
    ("model", "back"), [(GDN_HYBRID, True), (KDA_HYBRID, False)], ids=["gdn", "kda"]
)
def test_a_state_is_rounded_to_bfloat16_and_widened_only_if_that_is_the_default(start, model, back):
    fine, coarse = (start(model.but(state_dtype=x)) for x in ("float32", "bfloat16"))
    assert (moves(fine, coarse), moves(coarse, fine, tokens(301, seed=2))) == (True, back)


def swap_heads(cache):
    cache._factors = cache._factors[::-1]


def swap_state_heads(cache):
    conv, ssm = cache._factors
    cache._factors = conv, ssm[::-1]


def transpose_state(cache):
    cache.ssm = cache.ssm.swapaxes(2, 3)


def concatenate_two_ranks(cache):
    """As q k v q k v."""
    conv, ssm = cache._factors
    cache._factors = conv.reshape(3, 2, -1).swapaxes(0, 1).ravel(), ssm


def transpose_conv(cache):
    blocks, rows, channels = cache.conv.shape
    cache.conv = cache.conv.reshape(blocks, channels, rows).swapaxes(1, 2)


def shift_conv_columns(cache):
    cache.conv = cache.conv[:, ::-1]


def swap_dcp_ranks(cache):
    cache._dcp_rank ^= 1


@pytest.mark.parametrize(
    ("model", "changes", "fault", "complaint"),
    [
        (DENSE, {}, swap_heads, "wrong rows"),
        (DENSE, {"tp": 4, "dcp": 2}, swap_dcp_ranks, "wrong rows"),
        (KDA_HYBRID, {}, swap_state_heads, "in its ssm"),
        (KDA_HYBRID, {}, transpose_state, "in its ssm"),
        (KDA_HYBRID, {}, concatenate_two_ranks, "in its conv"),
        (KDA_HYBRID, {}, transpose_conv, "in its conv"),
        (KDA_HYBRID, {"speculation": "ngram"}, shift_conv_columns, "in its conv"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_conversion_is_caught(start, shared_pool, model, changes, fault, complaint):
    """The writer keeps its values otherwise than kvplug believes, which only a reader notices."""
    from tests.support.rig.engine import Engine

    writer = start(model.but(**changes))
    for cache in writer.model.caches:
        if (cache.layer.kind == "state") == model.has_states:
            fault(cache)
    first = writer.run(PROMPT, max_tokens=10)  # Both DCP ranks then hold as many rows.
    assert writer.run(next_turn(first), **NOT_STORED).reused >= 256
    with (
        Engine(model.but(tp=2, weights=writer.model.weights), shared_pool) as reader,
        pytest.raises(AssertionError, match=complaint),
    ):
        reader.run(next_turn(first))


ON_THE_NEWER_VLLM = """
import pickle, sys
from types import SimpleNamespace
from tests.support.rig.blueprint import tokens
from tests.support.rig.engine import Engine
import vllm

assert vllm.__version__.startswith("0.35")
socket, *files = sys.argv[1:]
answers = []
for blueprint, prompt, inputs in pickle.load(open(files[0], "rb")):
    with Engine(blueprint, SimpleNamespace(socket=socket)) as engine:
        job = engine.run(prompt, max_tokens=9, **inputs)
        answers.append((job.reused, job.text))
pickle.dump(answers, open(files[1], "wb"))
"""


def test_a_conversation_moves_from_vllm_032_to_035_and_back(start, shared_pool, tmp_path):
    from tests.support.rig.engine import configs

    if not configs.vllm.__version__.startswith("0.32"):
        pytest.skip("the run on 0.32 covers both directions")
    if not NEWER_VLLM.exists():
        pytest.skip("needs vLLM 0.35: make setup")
    image = {"images": [(100, 30, digest("cat"))]}
    cases = {
        "one topology": (GDN_HYBRID, GDN_HYBRID, {}),
        "gdn": (GDN_HYBRID.but(tp=2), GDN_HYBRID.but(conv_layout="DS", pp=2), {}),
        "mamba2": (MAMBA2_HYBRID, MAMBA2_HYBRID.but(tp=4), {}),
        "cpu backend": (DENSE.with_backend(CPU_BACKEND).but(layout="LBHNC"), DENSE.but(tp=2), {}),
        **{name: (*pair, {"cache_salt": "tenant"}) for name, pair in PAIRED.items()},
        "image": (DENSE, DENSE, image),
    }
    engines, asked, files = [], [], (tmp_path / "asked", tmp_path / "answers")
    for weights, (older, newer, inputs) in enumerate(cases.values()):
        engines.append(engine := start(older.but(weights=weights)))
        first = engine.run(PROMPT, max_tokens=9, **inputs)
        asked.append((newer.but(weights=engine.model.weights), next_turn(first), inputs))
    files[0].write_bytes(pickle.dumps(asked))
    command = [sys.executable, "-c", ON_THE_NEWER_VLLM, shared_pool.socket, *files]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(NEWER_VLLM)}, check=True)

    reused, answers = {}, pickle.loads(files[1].read_bytes())
    for name, engine, (there, text) in zip(cases, engines, answers, strict=True):
        reused[name] = there, engine.run(text + tokens(9, seed=2), **cases[name][2]).reused
    # The versions may process an image differently, so such a request stays in its version.
    assert reused == dict.fromkeys(cases, (309, 388)) | {"image": (0, 309)}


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


@pytest.mark.parametrize("name", PAIRS)
def test_a_random_workload_on_two_topologies_reads_no_wrong_byte_and_leaks_nothing(name):
    first, second = PAIRS[name]
    counts = storm(first, requests=60, sibling=second)
    assert counts["loads from a sibling"] > 0, counts
    assert counts["evictions"] > 0, counts


@pytest.mark.parametrize("loss", ["evicted", "cleared"])
def test_an_entry_that_is_lost_between_lookup_and_load_is_recomputed(own_pool, start, loss):
    pool = own_pool("384KiB")
    writer, reader = start(WIDE, pool), start(NARROW, pool)
    prompt = next_turn(writer.run(PROMPT, max_tokens=9))
    job = looked_up(reader, prompt, 309)
    if loss == "cleared":
        manage(pool, "clear", "--all", "--yes")
    for seed in range(1, 6) if loss == "evicted" else ():
        for _ in range(2):  # What was reused outranks what was not.
            writer.run(tokens(400, seed))
    reader.drain()
    assert (job.reused, len(job.reply)) == (0, 3)


def test_a_conversion_that_fails_on_one_rank_is_recomputed(start):
    writer, reader = start(NARROW), start(WIDE)
    prompt = next_turn(writer.run(PROMPT, max_tokens=9))
    reader.copiers[2].loads_to_fail = 1
    job = reader.run(prompt, max_tokens=3, **NOT_STORED)
    assert (job.loads, job.reused) == ([range(309)], 0)
    assert reader.run(prompt).reused == 309


def test_a_salt_crosses_only_to_itself(start):
    writer, reader = start(WIDE), start(NARROW)
    assert moves(writer, reader, cache_salt="a")
    assert [reader.run(PROMPT, cache_salt=salt).loads for salt in ("b", None)] == [[], []]


def test_an_adapter_crosses_by_its_contents(start):
    writer, reader = (start(DENSE.but(tp=tp, enable_lora=True)) for tp in (2, 1))
    writer.run(PROMPT, lora_request=writer.adapter(weights=1, number=1))
    assert reader.run(PROMPT).loads == []
    assert reader.run(PROMPT, lora_request=reader.adapter(weights=2, number=1)).loads == []
    assert reader.run(PROMPT, lora_request=reader.adapter(weights=1, number=2)).reused == 300

    other = start(DENSE.but(tp=4, enable_lora=True, lora_target_modules=["o_proj"]))
    assert other.run(PROMPT, lora_request=other.adapter(weights=1)).loads == []


def test_an_image_crosses_unless_it_differs_or_a_user_named_it(start):
    writer, reader = start(DENSE.but(tp=2)), start(DENSE.with_settings(chunk_tokens=48))
    for seed, (written, read, reused) in enumerate(
        [
            (digest("cat"), digest("cat"), 300),
            (digest("cat"), digest("dog"), 64),
            ("photo-1", "photo-1", 64),
        ]
    ):
        writer.run(tokens(301, seed), images=[(70, 30, written)])
        assert reader.run(tokens(301, seed), images=[(70, 30, read)]).reused == reused


def test_prompt_embeddings_cross_up_to_the_chunk_where_they_differ(start):
    import torch

    writer, reader = start(DENSE.but(tp=2)), start(DENSE.with_settings(chunk_tokens=48))
    embeds = torch.arange(400, dtype=torch.bfloat16).view(100, 4)
    other = embeds.clone()
    other[70, 3] = -1
    writer.run([0] * 100, prompt_embeds=embeds)
    runs = (reader.run([0] * 100, prompt_embeds=x, **NOT_STORED) for x in (embeds, other, None))
    assert [job.reused for job in runs] == [99, 64, 0]


@pytest.mark.parametrize("target", ["--all", "--salt=a", "--model=ours"])
def test_a_clear_reaches_a_siblings_entries_and_sharing_goes_on(shared_pool, start, target):
    writer, reader = (start(x.but(served_model_name="ours")) for x in (WIDE, NARROW))
    assert moves(writer, reader, cache_salt="a")
    writer.run(tokens(301, seed=2), cache_salt="a")
    manage(shared_pool, "clear", target, "--yes")
    assert reader.run(tokens(301, seed=2), cache_salt="a").loads == []
    assert moves(writer, reader, tokens(301, seed=3), cache_salt="a")


def but(**changes):
    return lambda blueprint: blueprint.but(**changes)


APART = {
    "portable=false": lambda blueprint: blueprint.with_settings(portable=False),
    "weights": but(weights=1),
    "overrides": but(hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "model dtype": but(dtype="float16"),
    "kv dtype": but(kv_dtype="fp8"),
    "dummy weights": but(load_format="dummy"),
    "opaque backend": lambda blueprint: blueprint.with_backend(OPAQUE.backend),
}


@pytest.mark.parametrize("change", APART.values(), ids=APART)
@pytest.mark.parametrize("model", [DENSE, GDN_HYBRID], ids=["dense", "gdn"])
def test_a_deployment_that_differs_otherwise_neither_reads_nor_is_read(start, model, change):
    plain, changed = start(model.but(tp=2)), start(change(model))
    assert not moves(plain, changed)
    assert not moves(changed, plain, tokens(301, seed=2))


def test_portable_false_is_kept_from_what_a_portable_twin_converted(start):
    twin, exact = start(NARROW), start(NARROW.with_settings(portable=False))
    assert not moves(twin, exact)
    assert moves(exact, start(NARROW.with_settings(portable=False)), tokens(301, seed=2))


def test_the_two_fp8_formats_cross_only_to_themselves(start):
    writer = start(DENSE.but(kv_dtype="fp8_e4m3", tp=2))
    assert not moves(writer, start(DENSE.but(kv_dtype="fp8_e5m2")))
    assert moves(writer, start(DENSE.but(kv_dtype="fp8_e4m3")))


def test_a_state_that_the_config_does_not_describe_stays_in_its_topology(start):
    assert not moves(start(HYBRID.but(tp=2)), start(HYBRID))


def test_an_untested_vllm_version_neither_reads_nor_is_read(start, monkeypatch):
    tested = start(DENSE.but(tp=2))
    with monkeypatch.context() as patch:
        patch.setattr("vllm.__version__", "0.99.0")
        untested = start(DENSE)
    assert not moves(tested, untested)
    assert not moves(untested, tested, tokens(301, seed=2))


@pytest.mark.parametrize("theirs", [None, "ngram", "eagle"])
def test_a_reader_with_a_drafter_that_the_writer_lacks_misses(start, theirs):
    writer, reader = start(DENSE.but(tp=2, speculation=theirs)), start(DENSE.but(speculation="mtp"))
    assert not moves(writer, reader)


def test_after_a_reset_an_engine_neither_reads_nor_is_read(start):
    """Its weights may have been replaced."""
    plain, updated = start(WIDE), start(NARROW)
    assert moves(plain, updated, tokens(301, seed=3))
    assert updated.core.reset_prefix_cache(reset_connector=True)
    updated.model.weights += 1
    assert not moves(plain, updated)
    assert not moves(updated, plain, tokens(301, seed=2))
