"""Whose geometry a running engine gets: its own, a bundled config's or a user's file's."""

import pytest

from tests.support.model_configs import CONFIGS
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models.catalog import bundled_text
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState

_, K3_FILE = bundled_text("kimi-k3")


def hybrid(block, dcp=1, **more):
    return (*[RecurrentState(block)] * 3, FullAttention(block * dcp, dcp, **more))


K3_GROUPS = hybrid(1536, dcp=8)


def choose_k3(groups=K3_GROUPS, config=CONFIGS["kimi-k3"], **settings):
    parsed = Settings.parse(settings)
    return choose_geometry(groups, config, parsed, EngineFlags(8, 8, 1, "fp8"))


def test_the_chunk_is_the_settings_then_the_files_then_the_bundled_configs(save, caplog):
    own = save("mine.toml", K3_FILE.replace("1536", "768"))
    assert choose_k3(geometry=own, chunk_tokens=512).chunk_tokens == 512
    assert choose_k3(geometry=own).chunk_tokens == 768
    assert choose_k3().chunk_tokens == 1536
    assert choose_k3(config={"model_type": "novel"}).chunk_tokens == 256
    assert not caplog.records


def test_the_engine_wins_over_a_bundled_config_with_a_warning(caplog):
    groups = hybrid(2048, dcp=8, opaque=True)
    geometry = choose_k3(groups)
    assert (geometry.groups, geometry.chunk_tokens) == (groups, 16_384)
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert "1536 in the config, 2048 in the engine" in warning.message


@pytest.mark.parametrize(
    ("text", "groups", "difference"),
    [
        (K3_FILE.replace("576", "512"), K3_GROUPS, "mla.dim: 512 in the config, 576 in the engine"),
        (K3_FILE, hybrid(2048, dcp=8), "1536 in the config, 2048 in the engine"),
        (K3_FILE, K3_GROUPS[-1:], "recurrent state in the config, full attention in the engine"),
    ],
    ids=["shape", "block", "groups"],
)
def test_a_users_file_that_disagrees_stops_start_up(save, text, groups, difference):
    with pytest.raises(GeometryError, match=difference):
        choose_k3(groups, geometry=save("mine.toml", text))


def test_the_block_size_that_a_refusal_suggests_works(save):
    groups = hybrid(2048, dcp=8)
    with pytest.raises(GeometryError, match="block_size = 2048"):
        choose_k3(groups, geometry=save("mine.toml", K3_FILE))
    assert (
        choose_k3(groups, geometry=save("mine.toml", "block_size = 2048\n" + K3_FILE)).groups
        == groups
    )


def test_a_users_file_describes_a_model_that_cannot_be_derived(save):
    own, novel = save("mine.toml", K3_FILE), {"model_type": "novel"}
    assert choose_k3(config=novel, geometry=own).chunk_tokens == 1536
    with pytest.raises(GeometryError, match="1536 in the config, 768 in the engine"):
        choose_k3(hybrid(768, dcp=8), novel, geometry=own)


def test_plan_and_the_connector_refuse_a_files_chunk_alike(kvplug, save):
    own = save("mine.toml", K3_FILE.replace("1536", "1540"))
    with pytest.raises(GeometryError) as refused:
        choose_k3(geometry=own)
    assert kvplug.refusal("plan", own, "--tp 8 --dcp 8 --kv-cache-dtype fp8") == str(refused.value)


@pytest.mark.parametrize(
    ("block", "engine"),
    [
        (784, {"kv_cache_dtype": "auto"}),
        (832, {"kv_cache_dtype": "auto"}),
        (800, {"kv_cache_dtype": "auto", "speculative_tokens": 3}),
        (16, None),
        (3000, {"kv_cache_dtype": "nvfp4"}),
    ],
)
def test_a_right_file_fits_each_block_that_an_engine_may_choose(save, block, engine):
    settings = Settings.parse({"geometry": save("mine.toml", bundled_text("qwen3.5-27b")[1])})
    config = CONFIGS["qwen3.5-27b"]
    geometry = choose_geometry(hybrid(block), config, settings, engine and EngineFlags(**engine))
    assert geometry.groups == hybrid(block)


@pytest.mark.parametrize(
    ("block", "flags"),
    [(2096, {}), (2112, {}), (1072, {"mamba_ssm_cache_dtype": "float16"})],
    ids=["0.32", "0.35", "16-bit state"],
)
def test_a_mamba2_file_fits_both_releases_and_the_states_dtype(save, block, flags):
    text = bundled_text("nemotron-3-nano-30b")[1]
    settings = Settings.parse({"geometry": save("mine.toml", text)})
    config = CONFIGS["nemotron-3-nano-30b"]
    geometry = choose_geometry(hybrid(block), config, settings, EngineFlags(**flags))
    assert geometry.groups == hybrid(block)


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (CONFIGS["deepseek-v4-flash"], 'unknown = "packed by the backend"'),
        (CONFIGS["glm-5.2"], 'layers = "A"\nrepeat = 78\n[mla]\ndim = 576\nindexer_bytes = 36'),
        (CONFIGS["minimax-m3"], bundled_text("llama-3.1-8b")[1]),
        (CONFIGS["qwen3-vl-8b"] | {"text_config": None}, bundled_text("llama-3.1-8b")[1]),
        (CONFIGS["llama-3.1-70b"] | {"model_type": "novel"}, bundled_text("llama-3.1-8b")[1]),
    ],
    ids=["unknown", "shared indexers", "indexer beside heads", "underived", "general rule"],
)
def test_a_first_release_file_that_could_only_approximate_still_starts(save, config, text):
    settings = Settings.parse({"geometry": save("mine.toml", "chunk_tokens = 512\n" + text)})
    assert choose_geometry([FullAttention(64)], config, settings, EngineFlags()).chunk_tokens == 512
