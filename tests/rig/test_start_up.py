"""What cannot be done safely stops start-up, with a message that says what to do."""

import sys
from contextlib import nullcontext
from operator import attrgetter
from types import SimpleNamespace

import pytest

from tests.support.rig.blueprint import DENSE, HYBRID, MLA_HYBRID, OPAQUE, WINDOW, WINDOWED, tokens
from vllm_kvplug.errors import ConfigError

pytestmark = pytest.mark.rig


def restart_connector(engine):
    connector = engine.scheduler.connector
    type(connector)(engine.config, connector.role, engine.scheduler.kv_cache_config)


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
    setattr(attrgetter(part)(engine.config), name, value)
    with pytest.raises(ConfigError, match=message):
        restart_connector(engine)


def test_an_unknown_kind_of_group_is_refused(start, monkeypatch):
    from tests.support.rig import configs

    def layer_spec(blueprint, config, layer):
        return configs.rswa_spec(blueprint, WINDOW)

    monkeypatch.setattr(configs, "layer_spec", layer_spec)
    with pytest.raises(ConfigError, match=r"group 0 \(RSWAManager"):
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


@pytest.mark.parametrize("pooling", [{"seq_pooling_type": "MEAN"}, {"seq_pooling_type": "CLS"}])
def test_pooling_over_a_whole_prompt_is_refused(start, pooling):
    from vllm.config import PoolerConfig

    with pytest.raises(ConfigError, match=f"{pooling['seq_pooling_type']}/.* pooling"):
        start(DENSE.but(runner="pooling", convert="embed", pooler_config=PoolerConfig(**pooling)))


def test_a_prefix_lm_layer_is_refused_whatever_its_spec_says(start):
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

    engine = start(DENSE)
    layer = PrefillPrefixLMAttention.__new__(PrefillPrefixLMAttention)
    engine.config.compilation_config.static_forward_context["attention"] = layer
    with pytest.raises(ConfigError, match="attend to later ones"):
        restart_connector(engine)


def test_batch_invariance_is_refused_on_a_backend_whose_hits_break_it(start, monkeypatch):
    engine = start(DENSE)
    layers = engine.config.compilation_config.static_forward_context
    monkeypatch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
    layers["attention"] = SimpleNamespace(
        attn_backend=SimpleNamespace(get_name=lambda: "FLASH_ATTN")
    )
    restart_connector(engine)
    layers["attention"].attn_backend.get_name = lambda: "FLASHINFER"
    with pytest.raises(ConfigError, match="VLLM_BATCH_INVARIANT"):
        restart_connector(engine)


def test_mla_on_a_cpu_that_cannot_chunk_a_prefill_is_refused(start, monkeypatch):
    engine = start(DENSE.but(enable_chunked_prefill=False))
    monkeypatch.setattr(type(engine.config.model_config), "use_mla", True)
    with pytest.raises(ConfigError, match="MLA on this CPU"):
        restart_connector(engine)


def test_routed_experts_are_refused_on_the_vllm_that_would_lack_them(start, monkeypatch):
    import vllm

    engine = start(DENSE)
    monkeypatch.setattr(type(engine.config.aux_output_config), "enabled", True)
    refused = pytest.raises(ConfigError, match="routed-experts")
    with refused if vllm.__version__.startswith("0.32") else nullcontext():
        restart_connector(engine)
