"""What crosses to a sibling only if it is the same there, and what never crosses."""

import pytest

from tests.rig.test_keys import digest
from tests.support.commands import manage
from tests.support.rig.blueprint import (
    DENSE,
    GDN_HYBRID,
    HYBRID,
    OPAQUE,
    tokens,
)
from tests.support.rig.siblings import (
    NARROW,
    NOT_STORED,
    PROMPT,
    WIDE,
    moves,
)

pytestmark = pytest.mark.rig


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
