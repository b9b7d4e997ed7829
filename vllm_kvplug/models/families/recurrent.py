"""Hybrids of attention and a Mamba2, GDN or KDA state."""

from collections.abc import Mapping

from vllm_kvplug.models.families.fields import (
    LETTERS,
    Fields,
    Json,
    attention,
    items,
    latent,
    layer_count,
    layer_letters,
    number,
    periodic_layers,
    section,
)
from vllm_kvplug.models.shape import ATTENTION, BOTH, NO_CACHE, STATE

_NEMOTRON_LETTERS = {"*": ATTENTION, "M": STATE, "E": NO_CACHE, "-": NO_CACHE}


def kda_state(linear: Json) -> Fields:
    names = ("num_heads", "head_dim", "head_dim", "num_heads", "short_conv_kernel_size")
    return _state("kda", "float32", linear, *names)


def kimi_linear(config: Json) -> Fields:
    linear, mla = section(config, "linear_attn_config"), latent(config)
    kda_layers = items(linear, "kda_layers")
    if config.get("dsa_config"):
        # Kimi-K3.1's indexer: fp8 keys, each with a 4-byte scale.
        key_bytes = number(section(config, "dsa_config"), "index_head_dim", default=64)
        mla["indexer_bytes"] = key_bytes + 4
    layers = (STATE if n in kda_layers else ATTENTION for n in range(1, layer_count(config) + 1))
    return {"layers": "".join(layers), "mla": mla, "state": kda_state(linear)}


def qwen_next(config: Json, dtype: object = None, letters: Mapping[str, str] = LETTERS) -> Fields:
    names = ("num_value_heads", "value_head_dim", "key_head_dim", "num_key_heads")
    keys = (f"linear_{name}" for name in (*names, "conv_kernel_dim"))
    period = number(config, "full_attention_interval", default=4)
    return {
        "layers": periodic_layers(config, STATE, period, letters),
        "attention": attention(config, head_dim_is_implied=False),
        "state": _state("gdn", dtype or "bfloat16", config, *keys),
    }


def qwen3_5(config: Json) -> Fields:
    return qwen_next(config, config.get("mamba_ssm_dtype"))


def nemotron_h(config: Json) -> Fields:
    if pattern := config.get("hybrid_override_pattern"):
        layers = layer_letters(pattern, _NEMOTRON_LETTERS)
    else:
        layers = layer_letters(config.get("layers_block_type"))
    names = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
    dtype = config.get("mamba_ssm_cache_dtype") or "float32"
    return {
        "layers": layers,
        "attention": attention(config),
        "state": _state("mamba2", dtype, config, *names),
    }


def falcon_h1(config: Json) -> Fields:
    return _mamba2(config, BOTH * layer_count(config))


def granite_hybrid(config: Json) -> Fields:
    return _mamba2(config, layer_letters(config.get("layer_types")))


def _mamba2(config: Json, layers: str) -> Fields:
    fields: Fields = {"layers": layers, "attention": attention(config)}
    if set(layers) != {ATTENTION}:
        keys = (f"mamba_{name}" for name in ("n_heads", "d_head", "d_state", "n_groups", "d_conv"))
        fields["state"] = _state("mamba2", "bfloat16", config, *keys)
    return fields


def _state(family: str, dtype: object, config: Json, *names: str) -> Fields:
    fields = ("heads", "head_dim", "state_dim", "groups", "conv_kernel")
    sizes = {field: number(config, name) for field, name in zip(fields, names, strict=True)}
    return {"family": family, "dtype": dtype, **sizes}
