"""Rows that vLLM's own cache kept under an earlier identity never reach the pool."""

import contextlib
from unittest import mock

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, tokens

pytestmark = pytest.mark.rig

PROMPT = tokens(200)
each_model = pytest.mark.parametrize("blueprint", [DENSE, HYBRID], ids=["dense", "hybrid"])


@contextlib.contextmanager
def unchecked():
    """vLLM is about to serve stale blocks, which is its own fault."""
    with mock.patch.multiple(
        "tests.support.rig.caches.LayerCache", check_rows=mock.DEFAULT, check_state=mock.DEFAULT
    ):
        yield


def on_top_of_vllms_cache(engine, prompt, **inputs):
    job = engine.submit(prompt, max_tokens=9, **inputs)
    engine.drain()
    assert job.reused
    assert not job.loads
    return job


def load_by_link(engine, folder, weights, number):
    """Under one name and path, whatever the link points at."""
    from vllm.lora.request import LoRARequest

    link = folder / "snapshots" / ("f" * 40)  # Named so that it counts as older than the engine.
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(engine.adapter(weights).lora_path)
    return LoRARequest("adapter", number, str(link))


@each_model
def test_an_adapter_swapped_under_its_name_is_stored_only_after_a_reset(
    start, warnings, tmp_path, blueprint
):
    engine, fresh = (start(blueprint.but(enable_lora=True)) for _ in range(2))
    same = fresh.adapter(2)
    engine.run(PROMPT, lora_request=load_by_link(engine, tmp_path, 1, number=1))
    new = load_by_link(engine, tmp_path, 2, number=2)
    with unchecked():
        on_top_of_vllms_cache(engine, PROMPT, lora_request=new)
        on_top_of_vllms_cache(engine, tokens(300), lora_request=new)
    assert fresh.run(tokens(300), lora_request=same).reused == 0
    assert ["reset vLLM's prefix cache" in warning for warning in warnings()] == [True]

    engine.run(tokens(100, seed=1), lora_request=new)
    later = on_top_of_vllms_cache(engine, tokens(300, seed=1), lora_request=new)
    assert fresh.run(later.text, lora_request=same).reused == 308


def test_other_requests_are_still_stored_after_a_swap(start, tmp_path):
    engine, fresh = (start(DENSE.but(enable_lora=True)) for _ in range(2))
    same = fresh.adapter(2)
    engine.run(PROMPT, lora_request=load_by_link(engine, tmp_path, 1, number=1))
    new = load_by_link(engine, tmp_path, 2, number=2)
    engine.submit(tokens(200, seed=1), lora_request=new)  # It reuses nothing.
    engine.submit(tokens(100))
    engine.drain()
    on_top_of_vllms_cache(engine, PROMPT)
    assert fresh.run(tokens(200, seed=1), lora_request=same).reused == 199
    assert fresh.run(PROMPT).reused == 199


@each_model
def test_after_a_reset_of_the_connector_alone_old_rows_are_not_stored(start, blueprint):
    engine = start(blueprint)
    engine.run(PROMPT)
    assert engine.scheduler.reset_connector_cache()
    engine.model.weights += 1
    with unchecked():
        on_top_of_vllms_cache(engine, PROMPT)
    assert engine.run(PROMPT).reused == 0


def test_another_image_under_a_users_old_name_is_not_stored(start):
    engine = start(DENSE)
    engine.run(PROMPT, images=[(40, 30, "photo")])
    engine.core.reset_encoder_cache()
    on_top_of_vllms_cache(engine, PROMPT, images=[(40, 90, "photo")])
    assert engine.run(PROMPT, images=[(40, 90, "photo")]).reused == 32


def test_images_are_not_stored_once_an_adapter_of_the_encoder_was_swapped(start, tmp_path):
    """vLLM's encoder cache knows the adapter by its name, and outlives a reset."""
    engine, images = start(DENSE.but(enable_lora=True)), [(40, 30, "adapter:" + "a" * 64)]
    engine.config.lora_config.enable_tower_connector_lora = True
    engine.run(PROMPT, images=images, lora_request=load_by_link(engine, tmp_path, 1, 1))
    new = load_by_link(engine, tmp_path, 2, number=2)
    assert [engine.run(PROMPT, images=images, lora_request=new).reused for _ in range(2)] == [0, 0]
