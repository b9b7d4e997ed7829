"""A request that waits for memory gets the hit that exists when its turn comes."""

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, tokens

pytestmark = pytest.mark.rig

PROMPT = tokens(200)
on_each_layout = pytest.mark.parametrize("hosts", [1, 2])


def wait_for_memory(engine, prompt):
    """Returns the job, and the blocks that keep it waiting."""
    blocks = engine.scheduler.kv_cache_manager.block_pool
    taken = blocks.get_new_blocks(blocks.get_num_free_blocks())
    job = engine.submit(prompt)
    step_for_a_while(engine)
    assert not job.starts
    return job, taken


def step_for_a_while(engine):
    for _ in range(20):
        engine.step()
        for pool in engine.pools:
            pool.stats()  # A round trip, by which the pool has answered what came before.


def admit(engine, taken):
    engine.scheduler.kv_cache_manager.block_pool.free_blocks(taken)
    engine.drain()


@on_each_layout
def test_a_prefix_that_a_replica_stored_meanwhile_hits(own_pool, start, hosts):
    pools, blueprint = [own_pool() for _ in range(hosts)], HYBRID.but(tp=2)
    engine, replica = start(blueprint, *pools), start(blueprint, *pools)
    job, taken = wait_for_memory(engine, PROMPT)
    replica.run(PROMPT)
    admit(engine, taken)
    assert job.reused == 192


def test_a_hit_that_vllms_own_cache_lost_meanwhile_comes_from_the_pool(start):
    engine = start(HYBRID)
    engine.run(PROMPT)
    blocks = engine.scheduler.kv_cache_manager.block_pool
    uncached = sum(block.block_hash is None for block in blocks.blocks[1:])
    taken = blocks.get_new_blocks(uncached)
    job = engine.submit(PROMPT)
    step_for_a_while(engine)
    assert not job.starts
    admit(engine, taken + blocks.get_new_blocks(blocks.get_num_free_blocks()))
    assert (job.reused, job.loads) == (192, [range(192)])


@on_each_layout
@pytest.mark.parametrize("ending", ["admitted", "aborted"])
def test_a_hit_is_not_evicted_while_its_request_waits(own_pool, start, hosts, ending):
    pools, blueprint = [own_pool("128KiB") for _ in range(hosts)], DENSE.but(tp=2)
    engine, replica = start(blueprint, *pools), start(blueprint, *pools)
    replica.run(PROMPT)
    job, taken = wait_for_memory(engine, PROMPT)
    for seed in range(1, 12):
        replica.run(tokens(900, seed))
    assert pools[0].stats().counters.evictions
    if ending == "aborted":
        engine.abort(job)
    admit(engine, taken)
    assert job.starts == ([199] if ending == "admitted" else [])

    # A prompt that needs the whole pool shows that the pin is gone.
    step_for_a_while(engine)
    for seed in range(12, 24):
        replica.run(tokens(1000, seed))
    assert replica.run(PROMPT).reused < 199
