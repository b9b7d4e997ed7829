"""What Dynamo's indexer makes of our KV events, and whether a request then gets that much."""

import contextlib

import pytest

from tests.support.rig.blueprint import (
    DENSE,
    HYBRID,
    KIMI_K3,
    MLA_HYBRID,
    RECURRENT,
    WINDOWED,
    tokens,
)

pytestmark = pytest.mark.rig

LONG_CHUNKS = DENSE.with_settings(chunk_tokens=256)


@pytest.fixture
def routed(start):
    """`routed(blueprint, *pools)` gives an engine, and an indexer that follows it."""
    from tests.support.rig import configs  # noqa: F401  # isort: skip  # Chooses vLLM's platform.
    from vllm.config import KVEventsConfig

    from tests.support.dynamo_indexer import DynamoIndexer

    with contextlib.ExitStack() as stack:

        def routed(blueprint, *pools, sees_gpu=False):
            config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
            engine = start(blueprint.but(kv_events_config=config), *pools)
            return engine, stack.enter_context(DynamoIndexer(engine, sees_gpu))

        yield routed


def ours(router, name, kind=None):
    return [
        event
        for event in router.events
        if type(event).__name__ == name and event.medium == "CPU"
        if kind is None or event.kv_cache_spec_kind == kind
    ]


def look_at_the_pool(engine):
    """An engine asks the pool for changes after a store, and once per second."""
    engine.scheduler.connector._scheduler.watcher._due = 0
    engine.submit(tokens(1, seed=99), cache_salt="unannounced")
    engine.drain()


@pytest.mark.parametrize(
    ("blueprint", "prompt_tokens", "block_tokens", "promised"),
    [
        pytest.param(DENSE, 100, 16, 96, id="dense"),
        pytest.param(DENSE.but(block=48), 200, 48, 192, id="blocks across chunks"),
        pytest.param(WINDOWED, 215, 16, 208, id="window"),
        pytest.param(HYBRID, 200, 48, 192, id="hybrid"),
        pytest.param(HYBRID.but(prefix_match_unit=16), 200, 48, 192, id="finer hashes"),
        pytest.param(HYBRID.but(speculation="mtp"), 200, 48, 192, id="mtp"),
        pytest.param(MLA_HYBRID, 200, 64, 192, id="dcp"),
        pytest.param(RECURRENT, 200, 48, 192, id="no attention"),
        pytest.param(KIMI_K3, 14_000, 12_288, 12_288, id="kimi-k3"),
    ],
)
def test_dynamo_counts_what_a_request_then_loads(
    routed, blueprint, prompt_tokens, block_tokens, promised
):
    engine, router = routed(blueprint)
    first = engine.run(tokens(prompt_tokens))
    next_turn = first.text + tokens(30, seed=1)
    assert router.block_tokens == block_tokens
    assert router.promised_tokens(next_turn) == promised
    assert router.promised_tokens(tokens(prompt_tokens, seed=2)) == 0
    assert engine.run(next_turn).reused >= promised


@pytest.mark.parametrize("blueprint", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_the_pool_is_announced_again_when_vllm_clears_its_own_cache(routed, blueprint):
    engine, router = routed(blueprint, sees_gpu=True)
    prompt = engine.run(tokens(200)).prompt
    assert router.promised_tokens(prompt) == 192
    engine.run(tokens(5, seed=1))
    cleared = [event for event in router.events if type(event).__name__ == "AllBlocksCleared"]
    assert router.promised_tokens(prompt) == 192
    router.events = cleared
    assert router.promised_tokens(prompt) == 0, "Dynamo no longer clears every medium"


@pytest.mark.parametrize(
    ("blueprint", "shared_tokens", "promised", "reused"),
    [
        pytest.param(LONG_CHUNKS, 240, 240, 240, id="first chunk"),
        pytest.param(LONG_CHUNKS, 300, 288, 300, id="second chunk"),
        pytest.param(LONG_CHUNKS.but(block=48), 300, 288, 300, id="block across chunks"),
        pytest.param(LONG_CHUNKS.but(tp=4, dcp=2), 300, 288, 300, id="dcp"),
        pytest.param(LONG_CHUNKS.but(speculation="eagle"), 300, 288, 299, id="eagle"),
    ],
)
def test_a_prompt_that_parts_inside_a_chunk_gets_its_announced_blocks(
    routed, blueprint, shared_tokens, promised, reused
):
    engine, router = routed(blueprint)
    engine.run(tokens(600))
    prompt = tokens(shared_tokens) + tokens(300, seed=1)
    assert router.promised_tokens(prompt) == promised
    assert engine.run(prompt).reused == reused
    assert engine.run(prompt).reused >= 512, "its own chunks were not stored"


def test_another_prompts_chunk_is_shared_only_under_the_same_root_and_inputs(routed):
    engine, _ = routed(LONG_CHUNKS.but(enable_lora=True))
    prompt = tokens(240) + tokens(10, seed=1)
    engine.run(tokens(300), lora_request=engine.adapter(1))
    replaced = engine.adapter(2)
    replaced.lora_int_id, replaced.lora_name = 2, "adapter-1"
    assert engine.run(prompt, lora_request=replaced).reused == 0
    engine.run(tokens(300))
    assert engine.run(prompt, cache_salt="other").reused == 0
    assert engine.run(prompt, images=[(20, 10, "a" * 64)]).reused == 0
    assert engine.run(prompt).reused == 240


def test_blocks_that_two_chunks_share_stay_until_both_are_evicted(own_pool, routed):
    pool = own_pool("128KiB")
    engine, router = routed(LONG_CHUNKS.with_settings(resume_points="none"), pool)
    old, kept = tokens(257), tokens(240) + tokens(17, seed=1)
    engine.run(old)
    for seed in (2, 3):  # Only the first eviction: later victims depend on this test's keys.
        engine.run(kept)
        engine.run(tokens(257, seed))
    assert pool.stats().counters.evictions == 1
    assert (router.promised_tokens(old), router.promised_tokens(kept)) == (240, 256)
    assert engine.run(old[:250]).reused == 240


def test_a_shared_chunk_that_was_evicted_unnoticed_costs_no_failed_load(own_pool, routed, start):
    pool = own_pool("128KiB")
    engine, router = routed(LONG_CHUNKS, pool)
    engine.run(tokens(257))
    neighbour = start(LONG_CHUNKS, pool)
    for seed in range(1, 9):
        neighbour.run(tokens(257, seed))
    assert router.promised_tokens(tokens(240)) == 240
    job = engine.run(tokens(240))
    assert (job.loads, job.reused) == ([], 0)
    look_at_the_pool(engine)
    assert router.promised_tokens(tokens(256)) == 0


def test_a_resume_point_is_announced_as_one_hash_of_each_state_group(routed):
    engine, router = routed(HYBRID.but(prefix_match_unit=16).with_settings(resume_points="end"))
    from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

    job = engine.submit(tokens(215))
    hashes = engine.scheduler.requests[job.id].block_hashes
    engine.drain()
    parent, last = map(maybe_convert_block_hash, hashes[11:13])
    groups = engine.core.get_kv_cache_group_metadata()
    states = [group["group_idx"] for group in groups if group["kind"] == "mamba"]
    assert [
        (event.group_idx, event.block_hashes, event.parent_block_hash, event.token_ids)
        for event in ours(router, "BlockStored", "mamba")
    ] == [(group, [last], parent, []) for group in states]

    engine.scheduler.reset_connector_cache()
    look_at_the_pool(engine)
    removed = {event.group_idx: event.block_hashes for event in ours(router, "BlockRemoved")}
    assert [removed[group] for group in states] == [[last]] * 2
    assert router.promised_tokens(job.prompt) == 0


def test_a_hybrids_blocks_are_promised_only_up_to_a_resident_resume_point(own_pool, routed):
    pool = own_pool("128KiB")
    engine, router = routed(HYBRID.with_settings(resume_points="requested"), pool)
    engine.run(tokens(200))
    assert pool.stats().entries == 6
    assert router.promised_tokens(tokens(200)) == 0

    engine, router = routed(HYBRID.with_settings(resume_points="boundary"), pool)
    prompts = [engine.run(tokens(200, seed)).prompt for seed in range(1, 9)]
    reader, _ = routed(HYBRID.with_settings(resume_points="boundary").but(role="kv_consumer"), pool)
    promised = [router.promised_tokens(prompt) for prompt in prompts]
    assert promised == [reader.run(prompt).reused for prompt in prompts]
    assert set(promised) == {0, 192}


def test_a_hit_announces_what_another_engine_stored(routed, start):
    prompt = start(HYBRID).run(tokens(200)).prompt
    engine, router = routed(HYBRID.but(role="kv_consumer"))
    assert engine.run(prompt).reused == router.promised_tokens(prompt) == 192


def test_an_engine_that_never_loads_promises_nothing(routed):
    engine, router = routed(DENSE.but(role="kv_producer"))
    assert router.promised_tokens(engine.run(tokens(100)).prompt) == 0


def test_only_what_every_host_holds_is_promised(own_pool, routed):
    engine, router = routed(DENSE.but(tp=2), own_pool(), own_pool("64KiB"))
    prompt = engine.run(tokens(600)).prompt
    assert router.promised_tokens(prompt) == engine.run(prompt).reused < 576


def test_a_store_that_outlasts_a_reset_of_the_connector_is_not_announced(routed):
    engine, router = routed(DENSE)
    engine.copiers[0].stores.clear()
    job = engine.submit(tokens(100))
    engine.step_until(lambda: job.finished)
    engine.scheduler.reset_connector_cache()
    engine.finish()
    assert router.promised_tokens(job.prompt) == engine.run(job.prompt).reused == 0


def test_a_restarted_pool_withdraws_everything(own_pool, routed):
    pool = own_pool()
    engine, router = routed(DENSE, pool)
    prompt = engine.run(tokens(100)).prompt
    assert router.promised_tokens(prompt) == 96
    pool.kill()
    pool.start()
    look_at_the_pool(engine)
    assert router.promised_tokens(prompt) == 0
