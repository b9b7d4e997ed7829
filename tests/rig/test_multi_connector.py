"""As a child of vLLM's `MultiConnector`, kvplug works as it does alone."""

from unittest import mock

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, tokens

pytestmark = pytest.mark.rig

NEIGHBOUR = {
    "kv_connector": "Neighbour",
    "kv_connector_module_path": "tests.support.rig.neighbour",
    "kv_role": "kv_both",
}
ONLY_CHILD = HYBRID.but(children=(None,))


@pytest.mark.parametrize("place", [0, 1])
def test_each_child_gets_its_own_handshake(start, place):
    children = [NEIGHBOUR, NEIGHBOUR]
    children[place] = None
    engine = start(HYBRID.but(tp=2, children=tuple(children)))
    neighbour = engine.scheduler.connector.sub_connectors[1 - place]
    assert [type(greeting).__name__ for greeting in neighbour.greetings] == ["Greeting"] * 2
    # 224 is on the chunk grid alone, so a step was cut there.
    assert [engine.run(tokens(230)).reused for _ in range(2)] == [0, 224]
    assert engine.figures["hit_tokens pool boundary"] == 224


def test_a_failed_load_is_recomputed(start):
    engine = start(ONLY_CHILD)
    engine.run(tokens(200))
    engine.copiers[0].loads_to_fail = 1
    job = engine.run(tokens(200), max_tokens=3)
    assert (job.loads, job.reused, len(job.reply)) == ([range(192)], 0, 3)


def test_the_block_size_is_pinned_in_the_engines_own_config(start):
    engine = start(ONLY_CHILD)
    engine.config.cache_config.user_specified_block_size = False
    parent = engine.scheduler.connector
    type(parent)(engine.config, parent.role, engine.scheduler.kv_cache_config)
    assert engine.config.cache_config.user_specified_block_size


def test_a_request_that_a_neighbour_loads_within_its_step_is_not_stored(start):
    synchronous = NEIGHBOUR | {"kv_connector": "SynchronousNeighbour"}
    with mock.patch("tests.support.rig.caches.LayerCache.check_rows"):
        assert start(DENSE.but(children=(None, synchronous))).run(tokens(200)).reused == 96
    assert start(DENSE).run(tokens(200)).reused == 0
