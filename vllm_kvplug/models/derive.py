"""From a Hugging Face `config.json` to a `Model`, as vLLM reads it.

Only listed model types are derived: a new one may keep a cache that its config does not show.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from vllm_kvplug.models.shape import ATTENTION, BOTH, MAX_LAYERS, NO_CACHE, STATE, WINDOW, Model
from vllm_kvplug.sizes import split_quantity

Json = Mapping[str, Any]
Fields = dict[str, Any]

_LETTERS = {
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "sliding_attention": WINDOW,
    "linear_attention": STATE,
    "mamba": STATE,
    "mlp": NO_CACHE,
    "moe": NO_CACHE,
}
_NEMOTRON_LETTERS = {"*": ATTENTION, "M": STATE, "E": NO_CACHE, "-": NO_CACHE}


class _UnknownError(Exception):
    """The config gives no geometry. The message says why."""


def derive(config: Json) -> Model:
    """The model that `config` describes. If that is unknown, its `unknown` says why."""
    nested = config.get("text_config")
    text = nested if isinstance(nested, Mapping) else config
    model_type = str(text.get("model_type") or config.get("model_type") or "")
    try:
        family = _FAMILIES.get(model_type.removesuffix("_text"))
        if family is None:
            raise _UnknownError(f"nothing is known of the caches of model_type {model_type!r}")
        fields = family(text) | {
            "query_heads": _number(text, "num_attention_heads", "n_head"),
            "kv_cache_dtype": _checkpoint_kv_dtype({**text, **config}),
        }
        return msgspec.convert(fields, Model)
    except _UnknownError as error:
        return Model(unknown=str(error))
    except msgspec.ValidationError as error:
        return Model(unknown=f"its config gives an impossible cache ({error})")


def _number(config: Json, *names: str, default: int | None = None) -> int:
    """The value of the first of `names` that is set."""
    for name in names:
        if (value := config.get(name)) is not None:
            number, unit = split_quantity(value) or (0, "")
            if unit or number < 1 or number % 1:
                raise _UnknownError(f"{name} is {value!r:.40}, not a positive whole number")
            return int(number)
    if default is None:
        raise _UnknownError(f"its config has no {names[0]}")
    return default


def _layer_count(config: Json) -> int:
    count = _number(config, "num_hidden_layers", "n_layer")
    if count > MAX_LAYERS:
        raise _UnknownError(f"it has more than {MAX_LAYERS:,} layers")
    return count


def _layer_letters(kinds: object, letters: Mapping[str, str] = _LETTERS) -> str:
    if not isinstance(kinds, list | tuple | str):
        raise _UnknownError("its config does not list the types of its layers")
    for kind in kinds:
        if not isinstance(kind, str) or kind not in letters:
            raise _UnknownError(f"it has a layer of type {kind!r:.40}")
    return "".join(letters[kind] for kind in kinds)


def _layers(config: Json, other: str, period: int) -> str:
    """From `layer_types`. By default, each `period`-th is full attention and the rest `other`."""
    if kinds := config.get("layer_types"):
        return _layer_letters(kinds)
    numbers = range(1, _layer_count(config) + 1)
    return "".join(other if number % period else ATTENTION for number in numbers)


def _attention(config: Json, *, head_dim_is_implied: bool = True) -> Fields:
    heads = _number(config, "num_attention_heads", "n_head")
    implied = None
    if head_dim_is_implied and config.get("head_dim") is None:
        implied = _number(config, "hidden_size", "n_embd") // heads
    return {
        "kv_heads": _number(config, "num_key_value_heads", default=heads),
        "head_dim": _number(config, "head_dim", "attention_head_dim", default=implied),
    }


def _with_windows(config: Json, layers: str, attention: Fields) -> Fields:
    fields: Fields = {"layers": layers}
    if ATTENTION in layers:
        fields["attention"] = attention
    if WINDOW in layers:
        fields["window"] = attention | {"window_tokens": _number(config, "sliding_window")}
    return fields


def _dense(config: Json) -> Fields:
    if config.get("use_sliding_window") and not config.get("layer_types"):
        raise _UnknownError("it has a sliding window, and no layer_types to say where")
    attention = _attention(config, head_dim_is_implied=config.get("model_type") != "qwen3")
    return _with_windows(config, _layers(config, ATTENTION, 1), attention)


def _mistral(config: Json) -> Fields:
    other = WINDOW if config.get("sliding_window") else ATTENTION
    return _with_windows(config, _layers(config, other, MAX_LAYERS + 1), _attention(config))


def _alternating(config: Json, period: int = 2) -> Fields:
    layers = _layers(config, WINDOW, _number(config, "sliding_window_pattern", default=period))
    return _with_windows(config, layers, _attention(config, head_dim_is_implied=False))


def _gemma4(config: Json) -> Fields:
    if config.get("num_kv_shared_layers"):
        raise _UnknownError("some of its layers share their KV")
    fields = _alternating(config, 6)
    full = {"head_dim": _number(config, "global_head_dim")}
    if config.get("attention_k_eq_v"):
        full["kv_heads"] = _number(config, "num_global_key_value_heads")
    return fields | {"attention": fields.get("attention", {}) | full}


def _latent(config: Json) -> Fields:
    return {"dim": _number(config, "kv_lora_rank") + _number(config, "qk_rope_head_dim")}


def _deepseek(config: Json) -> Fields:
    fields: Fields = {"layers": ATTENTION * _layer_count(config), "mla": _latent(config)}
    if config.get("index_topk"):
        # fp8 keys, with a 4-byte scale for every 128 of them.
        dim = _number(config, "index_head_dim")
        fields["mla"]["indexer_bytes"] = dim + dim // 128 * 4
        fields["block_size"] = 64
    return fields


def _state(family: str, dtype: object, config: Json, *names: str) -> Fields:
    fields = ("heads", "head_dim", "state_dim", "groups", "conv_kernel")
    sizes = {field: _number(config, name) for field, name in zip(fields, names, strict=True)}
    return {"family": family, "dtype": dtype, **sizes}


def _kimi_linear(config: Json) -> Fields:
    if config.get("dsa_config"):
        raise _UnknownError("its sparse attention packs pages in a way that depends on the GPU")
    linear = config.get("linear_attn_config")
    if not isinstance(linear, Mapping) or not isinstance(linear.get("kda_layers"), list):
        raise _UnknownError("its config has no linear_attn_config.kda_layers")
    numbers = range(1, _layer_count(config) + 1)
    names = ("num_heads", "head_dim", "head_dim", "num_heads", "short_conv_kernel_size")
    return {
        "layers": "".join(STATE if n in linear["kda_layers"] else ATTENTION for n in numbers),
        "mla": _latent(config),
        "state": _state("kda", "float32", linear, *names),
    }


def _qwen_next(config: Json, dtype: object = None) -> Fields:
    names = ("num_value_heads", "value_head_dim", "key_head_dim", "num_key_heads")
    keys = (f"linear_{name}" for name in (*names, "conv_kernel_dim"))
    return {
        "layers": _layers(config, STATE, _number(config, "full_attention_interval", default=4)),
        "attention": _attention(config, head_dim_is_implied=False),
        "state": _state("gdn", dtype or "bfloat16", config, *keys),
    }


def _nemotron_h(config: Json) -> Fields:
    if pattern := config.get("hybrid_override_pattern"):
        layers = _layer_letters(pattern, _NEMOTRON_LETTERS)
    else:
        layers = _layer_letters(config.get("layers_block_type"))
    names = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
    dtype = config.get("mamba_ssm_cache_dtype") or "float32"
    return {
        "layers": layers,
        "attention": _attention(config),
        "state": _state("mamba2", dtype, config, *names),
    }


def _mamba2(config: Json, layers: str) -> Fields:
    fields: Fields = {"layers": layers, "attention": _attention(config)}
    if set(layers) != {ATTENTION}:
        keys = (f"mamba_{name}" for name in ("n_heads", "d_head", "d_state", "n_groups", "d_conv"))
        fields["state"] = _state("mamba2", "bfloat16", config, *keys)
    return fields


def _checkpoint_kv_dtype(config: Json) -> str:
    quantization = config.get("quantization_config")
    if not isinstance(quantization, Mapping):
        return "auto"
    if isinstance(nested := quantization.get("quantization"), Mapping):
        quantization = {**quantization, **nested}
    match quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo"):
        case str(name):
            return name.lower()
        case {"num_bits": bits}:
            return "fp8" if bits == 8 else "nvfp4"
    return "auto"


_DENSE = "glm4 glm4_moe gpt2 granite granitemoe llama olmo2 qwen2 qwen2_moe qwen3 qwen3_moe smollm3"
_FAMILIES: dict[str, Callable[[Json], Fields]] = {
    **dict.fromkeys(_DENSE.split(), _dense),
    **dict.fromkeys(("mistral", "mixtral", "phi3"), _mistral),
    **dict.fromkeys(("gemma2", "gpt_oss"), _alternating),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2"), _deepseek),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), lambda c: _qwen_next(c, c.get("mamba_ssm_dtype"))),
    "falcon_h1": lambda config: _mamba2(config, BOTH * _layer_count(config)),
    "gemma3": lambda config: _alternating(config, 6),
    "gemma4": _gemma4,
    "granitemoehybrid": lambda config: _mamba2(config, _layer_letters(config.get("layer_types"))),
    "kimi_linear": _kimi_linear,
    "nemotron_h": _nemotron_h,
    "qwen3_next": _qwen_next,
}
