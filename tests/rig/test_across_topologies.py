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
from tests.rig.test_keys import digest
from tests.support.commands import manage
from tests.support.rig.blueprint import (
    CPU_BACKEND,
    DENSE,
    DESCRIBED_KIMI_K3,
    GDN_HYBRID,
    KDA_HYBRID,
    MAMBA2_HYBRID,
    ONE_GROUP_HYBRID,
    tokens,
)
from tests.support.rig.siblings import (
    NARROW,
    NOT_STORED,
    PAIRED,
    PROMPT,
    WIDE,
    each_pair,
    looked_up,
    moves,
    next_turn,
)
from tests.support.rig.topologies import MODELS, WINDOW_TOKENS, random_pair
from tests.support.rig.workload import PAIRS, storm

pytestmark = pytest.mark.rig

SEEDS = int(os.environ.get("KVPLUG_TEST_TOPOLOGY_SEEDS", "4"))
NEWER_VLLM = Path(__file__).parents[2] / ".venv-vllm35"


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
