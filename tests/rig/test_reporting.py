"""Metrics and KV events."""

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, tokens

pytestmark = pytest.mark.rig


@pytest.fixture
def publishing(start):
    """`publishing(blueprint, *pools)` gives an engine, and the list of its events."""
    from vllm.config import KVEventsConfig

    def publishing(blueprint, *pools):
        config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        engine, events = start(blueprint.but(kv_events_config=config), *pools), []
        engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
        return engine, events

    return publishing


def hashes(events, kind, medium):
    chosen = [event for event in events if type(event).__name__ == kind and event.medium == medium]
    return [block_hash for event in chosen for block_hash in event.block_hashes]


def test_hits_are_counted_by_kind_and_misses_by_cause(start):
    engine = start(HYBRID)
    first = engine.run(tokens(200), max_tokens=5)
    engine.run(first.text)
    engine.run(first.prompt)
    engine.run(tokens(100) + tokens(30, seed=1))
    engine.run(first.prompt, sampling={"prompt_logprobs": 1})
    engine.submit(first.prompt)
    engine.drain()
    engine.copiers[0].loads_to_fail = 1
    engine.run(first.prompt)

    timed = ("seconds", "bytes")
    assert {name: n for name, n in engine.figures.items() if not name.startswith(timed)} == {
        "hits pool end": 1,
        "hit_tokens pool end": 204,
        "hits pool boundary": 1,
        "hit_tokens pool boundary": 192,
        "misses not_stored": 1,
        "misses no_resume_point": 1,
        "misses not_allowed": 1,
        "misses engine_had_it": 1,
        "misses load_failed": 1,
        "failures load": 1,
        "shortfall_tokens": 96,
    }
    assert engine.figures["bytes load"] == (204 + 192) * 64 + 2 * 2 * 192


def test_stored_chunks_are_announced_under_the_engines_own_hashes(publishing):
    engine, events = publishing(DENSE)
    engine.run(tokens(100))
    assert len(hashes(events, "BlockStored", "GPU")) == 6
    assert hashes(events, "BlockStored", "CPU") == hashes(events, "BlockStored", "GPU")
    ours = [event for event in events if getattr(event, "medium", None) == "CPU"]
    assert [token for event in ours for token in event.token_ids] == tokens(96)

    engine.scheduler.reset_connector_cache()
    engine.run(tokens(5))
    assert sorted(hashes(events, "BlockRemoved", "CPU")) == sorted(
        hashes(events, "BlockStored", "GPU")
    )


def test_evicted_chunks_are_withdrawn(own_pool, publishing):
    pool = own_pool("64KiB")
    engine, events = publishing(DENSE.with_settings(resume_points="none"), pool)
    for seed in range(8):
        engine.submit(tokens(200, seed))
        engine.drain()
    stored, removed = (hashes(events, kind, "CPU") for kind in ("BlockStored", "BlockRemoved"))
    assert set(removed) < set(stored)
    assert len(stored) - len(removed) == 2 * pool.stats().entries
    assert engine.figures["evictions"] == pool.stats().counters.evictions > 0


def test_a_salted_prompt_is_not_announced(publishing):
    engine, events = publishing(DENSE)
    engine.run(tokens(100), cache_salt="secret")
    assert hashes(events, "BlockStored", "CPU") == []
