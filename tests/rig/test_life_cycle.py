"""Aborts, preemption, resets, sleep and roles. Each test ends with an audit for leaks."""

import itertools

import pytest

from tests.support.rig.blueprint import (
    DENSE,
    HYBRID,
    MLA_HYBRID,
    WINDOWED,
    naming_checkpoints,
    tokens,
)

pytestmark = pytest.mark.rig

PROMPT = tokens(200)


def sleep_and_wake(engine, mode):
    """As the engine's process does: it steps until it is idle before it lets go of the cache."""
    engine.core.pause_scheduler(mode, clear_cache=False)
    engine.drain()
    engine.core.sleep(1, mode)
    engine.model.weights += 1
    assert engine.core.wake_up()


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_an_abort_after_any_step_leaves_only_right_entries(start, async_scheduling):
    engine = start(HYBRID.but(async_scheduling=async_scheduling, max_num_batched_tokens=48))
    for steps in itertools.count():
        first = engine.run(tokens(70, seed=steps))
        engine.forget()
        job = engine.submit(first.text + tokens(100), max_tokens=3)
        engine.step_until(lambda job=job, steps=steps: job.loads or not steps)
        for _ in range(steps - 1):
            engine.step()
        if job.finished:
            break
        engine.abort(job)
        assert engine.run(job.script.tokens[:180]).reused >= 70
    assert steps > 4


def test_an_abort_during_a_load_keeps_its_blocks_until_the_copy_ends(start):
    engine = start(HYBRID.but(tp=2))
    engine.run(PROMPT)
    engine.forget()
    engine.copiers[1].loads.clear()
    job = engine.submit(PROMPT)
    engine.step_until(lambda: engine.copiers[1].busy)
    engine.abort(job)
    other = engine.submit(tokens(200, seed=1), max_tokens=9)
    engine.step_until(lambda: other.finished)
    assert engine.scheduler.kv_cache_manager.get_block_ids(job.id)[0]


def test_an_abort_during_a_lookup_ends_it(own_pool, start):
    pool = own_pool()
    engine = start(HYBRID, pool)
    engine.run(PROMPT)
    pool.freeze()
    job = engine.submit(PROMPT)
    engine.step()
    engine.abort(job)
    engine.drain()
    pool.thaw()
    assert (job.starts, engine.run(PROMPT).reused) == ([], 192)


@pytest.mark.parametrize("blueprint", [DENSE, WINDOWED, HYBRID], ids=["dense", "window", "hybrid"])
def test_blocks_being_stored_survive_preemption_and_reuse(start, blueprint):
    engine = start(blueprint.but(blocks=80, max_model_len=320))
    (copier,) = engine.copiers
    copier.stores.clear()
    job = engine.submit(PROMPT, max_tokens=50)
    engine.step_until(lambda: job.reply and copier.busy)
    engine.preempt()
    engine.abort(job)
    # These go through every free block, and have nothing to store.
    for seed in range(1, 81):
        other = engine.submit(tokens(1, seed), max_tokens=9)
        engine.step_until(lambda other=other: other.reply)
        engine.abort(other)
    engine.finish()
    assert engine.run(PROMPT).reused >= 192


def test_a_spare_block_may_be_one_that_vllm_copies_from_in_the_same_step(start):
    """A hit inside a block is copied before the forward pass, and a state is set aside after it."""
    engine = start(MLA_HYBRID)
    engine.submit(tokens(40))
    engine.drain()
    block_pool = engine.scheduler.kv_cache_manager.block_pool
    taken = block_pool.get_new_blocks(block_pool.get_num_free_blocks() - 4)
    job = engine.submit(tokens(32) + tokens(20, seed=1), sampling=naming_checkpoints([45]))
    engine.drain()
    block_pool.free_blocks(taken)
    assert (job.starts, engine.executor.spares_that_were_sources) == ([32], 1)
    assert engine.run([*job.prompt[:45], 7]).reused == 45


def test_a_preempted_request_resumes_from_the_pool(start):
    engine = start(HYBRID)
    job = engine.submit(PROMPT, max_tokens=10_000)
    engine.step_until(lambda: job.reply and not engine.scheduler.connector.has_pending_push_work())
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    engine.step_until(lambda: len(job.starts) == 2)
    engine.abort(job)
    assert job.starts == [0, 192]


def test_nothing_hits_after_a_reset_not_even_a_store_that_was_in_flight(start):
    engine = start(HYBRID)
    engine.run(tokens(200, seed=1))
    engine.copiers[0].stores.clear()
    job = engine.submit(PROMPT)
    engine.step_until(lambda: job.finished)
    assert engine.scheduler.reset_connector_cache()
    engine.finish()
    engine.model.weights += 1

    assert engine.run(tokens(200, seed=1)).reused == 0
    assert [engine.run(PROMPT).reused for _ in range(2)] == [0, 192]
    # Other engines keep the old weights' entries, and see none of the new.
    assert start(HYBRID).run(PROMPT).reused == 192


@pytest.mark.parametrize("mode", ["abort", "keep"])
def test_new_weights_after_sleep_get_no_old_entries(start, mode):
    engine = start(HYBRID)
    engine.run(PROMPT)
    job = engine.submit(tokens(200, seed=1), max_tokens=20)
    engine.step_until(lambda: job.reply)
    sleep_and_wake(engine, mode)
    engine.drain()
    assert job.starts == ([0, 0] if mode == "keep" else [0])
    assert [engine.run(PROMPT).reused for _ in range(2)] == [0, 192]


def test_a_sleep_that_does_not_reset_the_connector_wakes_to_a_warm_pool(start):
    engine = start(HYBRID)
    engine.run(PROMPT)
    engine.forget()
    engine.executor.sleep(1)
    assert engine.core.wake_up()
    assert engine.run(PROMPT).reused == 192


def test_an_engine_in_the_callers_process_has_stored_all_when_its_last_request_ends(
    start, monkeypatch
):
    engine = start(HYBRID)
    connector = engine.executor.workers[0].connector
    monkeypatch.setattr("vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING", False)
    monkeypatch.setattr(
        "vllm.distributed.kv_transfer.kv_transfer_state._KV_CONNECTOR_AGENT", connector
    )
    job = engine.submit(PROMPT, max_tokens=5)
    engine.step_until(lambda: job.finished)
    assert engine.core.reset_prefix_cache()
    assert start(HYBRID).run(job.text).reused == 204


def test_a_producer_only_stores_and_a_consumer_only_loads(start):
    producer, consumer = (start(HYBRID.but(role=role)) for role in ("kv_producer", "kv_consumer"))
    assert [consumer.run(PROMPT).reused for _ in range(2)] == [0, 0]
    assert [producer.run(PROMPT).reused for _ in range(2)] == [0, 0]
    assert consumer.run(PROMPT).reused == 192


def test_a_request_for_prompt_log_probabilities_stores_but_never_loads(start):
    engine, sampling = start(HYBRID), {"prompt_logprobs": 1}
    assert [engine.run(PROMPT, sampling=sampling).loads for _ in range(2)] == [[], []]
    assert engine.run(PROMPT).reused == 192


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_request_that_vllm_will_not_hold_for_a_slow_pool_is_stored(own_pool, start, hosts):
    pools = [own_pool() for _ in range(hosts)]
    engine = start(HYBRID.but(tp=2), *pools)
    engine.run(tokens(5))
    pools[-1].freeze()
    try:
        job = engine.submit(PROMPT, sampling={"prompt_logprobs": 1})
        engine.step_until(lambda: job.finished)
    finally:
        pools[-1].thaw()
    assert engine.run(PROMPT).reused == 192
    assert engine.figures["misses not_allowed"] == 1


def test_streaming_input_is_neither_loaded_nor_stored(start):
    engine = start(DENSE)
    engine.run(tokens(64))
    engine.forget()
    job = engine.submit(PROMPT, resumable=True)
    engine.step_until(lambda: job.reply)
    engine.abort(job)
    assert (job.reused, engine.run(PROMPT).reused) == (0, 64)
