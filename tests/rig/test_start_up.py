"""What cannot be done safely stops start-up, with a message that says what to do."""

import sys
from operator import attrgetter

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, MLA_HYBRID, OPAQUE, WINDOW, WINDOWED, tokens
from vllm_kvplug.errors import ConfigError

pytestmark = pytest.mark.rig


@pytest.mark.parametrize(
    ("blueprint", "message"),
    [
        (DENSE.with_settings(chunk_size=64), "did you mean chunk_tokens"),
        (DENSE.but(layers=(OPAQUE,)).with_settings(chunk_tokens=24), "opaque.*=32 works"),
        (MLA_HYBRID.but(interleave=16).with_settings(chunk_tokens=48), "DCP 2.*=64 works"),
    ],
    ids=["setting", "opaque-split", "interleave"],
)
def test_a_wrong_configuration_is_refused(start, blueprint, message):
    with pytest.raises(ConfigError, match=message):
        start(blueprint)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("parallel_config", "distributed_executor_backend", "external_launcher", "every rank"),
        ("parallel_config", "prefill_context_parallel_size", 2, "context-parallel-size 1"),
        ("model_config.hf_config", "is_causal", False, "attend to later ones"),
    ],
)
def test_an_engine_that_cannot_be_resumed_is_refused(start, part, name, value, message):
    engine = start(HYBRID.but(tp=2))
    connector = engine.scheduler.connector
    setattr(attrgetter(part)(engine.config), name, value)
    with pytest.raises(ConfigError, match=message):
        type(connector)(engine.config, connector.role, engine.scheduler.kv_cache_config)


def test_an_unknown_kind_of_group_is_refused(start, monkeypatch):
    from tests.support.rig import configs

    def layer_spec(blueprint, config, layer):
        return configs.chunked_local_spec(blueprint, WINDOW)

    monkeypatch.setattr(configs, "layer_spec", layer_spec)
    with pytest.raises(ConfigError, match=r"group 0 \(ChunkedLocalAttentionManager"):
        start(WINDOWED)


def test_checkpoints_inside_a_block_are_refused_on_the_vllm_that_mislabels_them(start):
    import vllm

    blueprint = HYBRID.but(checkpoint_alignment=4, prefix_match_unit=4)
    if vllm.__version__.startswith("0.32"):
        with pytest.raises(ConfigError, match="--prefix-match-unit"):
            start(blueprint)
    else:
        engine = start(blueprint)
        assert [engine.run(tokens(301)).reused for _ in range(2)] == [0, 300]


def test_a_tested_version_starts_without_a_warning(start, warnings):
    start(HYBRID.but(tp=2)).run(tokens(100))
    assert warnings() == []


def test_an_untested_version_gets_one_warning_and_works(start, warnings, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    engine = start(HYBRID.but(tp=2))
    assert [engine.run(tokens(100)).reused for _ in range(2)] == [0, 96]
    assert ["0.99.0" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize(
    "missing",
    [
        "vllm.v1.core.sched.output.KVConnectorBlockState",
        "vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorWorkerMetadata",
    ],
)
def test_an_incompatible_version_is_named_with_what_it_lacks(start, monkeypatch, missing):
    for name in [name for name in sys.modules if name.startswith("vllm_kvplug.engines.vllm.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("vllm_kvplug.engines.vllm.compat", raising=False)
    monkeypatch.delattr(missing)
    with pytest.raises(ConfigError, match=f"lacks {missing.split('.')[-1]}; install vLLM 0.32"):
        start(DENSE)


def test_an_unknown_way_of_freeing_blocks_is_warned_of(start, warnings, monkeypatch):
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

    remove = KVCacheCoordinator.remove_skipped_blocks
    monkeypatch.setattr(
        KVCacheCoordinator, "remove_skipped_blocks", lambda *args, **kw: remove(*args, **kw)
    )
    engine = start(HYBRID)
    assert engine.run(engine.run(tokens(100), max_tokens=9).text).reused == 108
    assert ["remove_skipped_blocks" in warning for warning in warnings()] == [True]
