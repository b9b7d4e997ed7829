"""What a worker does differently on a GPU: its cache's memory, pinning, and when loads start."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.support.host_driver import HostDriver, emulated_copier
from tests.support.rig.blueprint import DENSE, HYBRID, WINDOWED, tokens

pytestmark = pytest.mark.rig

PROMPT = tokens(200)


@pytest.fixture
def on_a_gpu(monkeypatch):
    """Each worker copies through the emulated driver. Gives the copiers."""
    copiers = []

    def copier_for(device):
        copiers.append(emulated_copier(HostDriver(), "dma"))
        return copiers[-1]

    monkeypatch.setattr("tests.support.rig.copier._real_copier", copier_for)
    return copiers


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
@pytest.mark.parametrize("model", [DENSE, HYBRID, WINDOWED], ids=["dense", "hybrid", "windowed"])
def test_an_extensible_cache_shares_entries_with_a_fixed_one(on_a_gpu, start, model, layout):
    if not find_spec("vllm.v1.worker.extensible_kv_cache"):
        pytest.skip("this vLLM has no extensible cache")
    fixed, extensible = (start(model.but(layout=layout, extensible=x)) for x in (False, True))
    assert extensible.config.cache_config.num_gpu_blocks == model.blocks
    for seed, (writer, reader) in enumerate([(fixed, extensible), (extensible, fixed)]):
        first = writer.run(tokens(200, seed=seed))
        assert reader.run(first.text + tokens(9)).reused == 200


def test_the_whole_pool_is_pinned_before_the_first_request(on_a_gpu, own_pool, start):
    start(HYBRID.but(tp=2), own_pool("40MiB"))
    assert [[pool.pinned_bytes for pool in c._pools.values()] for c in on_a_gpu] == [[40 << 20]] * 2


def test_a_load_is_ordered_before_the_forward_pass_but_submitted_after_it(
    on_a_gpu, start, monkeypatch
):
    from vllm_kvplug.connector.mover import Mover

    engine, timeline = start(HYBRID), []
    engine.run(PROMPT)
    engine.forget()
    decoding = engine.submit(tokens(20, seed=1), max_tokens=30)
    engine.step_until(lambda: decoding.reply)

    def mark():
        timeline.append("event")
        return SimpleNamespace(cuda_event=lambda: None, place=len(timeline) - 1)

    forward, load, events = engine.model.step, Mover.load, []
    engine.copiers[0].mark = mark
    monkeypatch.setattr(engine.model, "step", lambda *a: timeline.append("forward") or forward(*a))
    monkeypatch.setattr(
        Mover, "load", lambda *a: timeline.append("load") or events.append(a[2]) or load(*a)
    )
    job = engine.submit(PROMPT + tokens(9))
    engine.drain()
    assert job.reused == 200
    assert timeline[events[0].place : timeline.index("load") + 1] == ["event", "forward", "load"]
