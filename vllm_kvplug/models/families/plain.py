"""Families that keep only keys and values: full, windowed or chunked local attention."""

import re

from vllm_kvplug.models.families.fields import (
    LETTERS,
    Fields,
    Json,
    UnknownError,
    attention,
    items,
    layer_count,
    number,
    numbers,
    periodic_layers,
    section,
)
from vllm_kvplug.models.shape import ATTENTION, LOCAL, MAX_LAYERS, NO_CACHE, WINDOW

_PLAIN_LETTERS = {"full_attention": ATTENTION, "sliding_attention": WINDOW}
_DECODER_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_NOT_PLAIN = re.compile(
    r"mamba|ssm|conv(?!ert)|linear_(attn|attention|num|key)|lightning|recurren|lru|state_size"
    r"|kv_lora|latent|index(er|_top|_head)|sparse_att|compress_ra|sink_(len|size|tok)"
    r"|kv_shar|shared_kv|use_cla|cross_att\w*_layers|encoder_(decoder|layers)|bidirectional"
    r"|loop|ut_steps|hybrid|block_(configs|types)|per_layer_config|attention_(layers|types|chunk)"
    r"|multi_query|n_head_kv|num_kv_heads|kv_channels|attention_groups|(global|swa|qk)_\w*head"
)
"""Keys that tell of another kind of cache, or of heads that the usual keys omit."""
_OTHER_WINDOWS = re.compile(r"window_size|windows|local_att|global_att")
"""Keys that place windows in a family's own way, unless `layer_types` lists them."""


def general(config: Json) -> Fields:
    """For a model type that has no rule: only if its config is plainly full or windowed."""
    for key, value in config.items():
        hides_windows = _OTHER_WINDOWS.search(key) and not config.get("layer_types")
        if value and (hides_windows or _NOT_PLAIN.search(key)):
            raise UnknownError(f"its {key!r:.60} is not that of plain attention")
    names = config.get("architectures")
    if isinstance(names, list) and not all(str(n).endswith(_DECODER_SUFFIXES) for n in names):
        raise UnknownError(f"{names[0]!r:.60} is not the name of a decoder")
    other, period = ATTENTION, 1
    if config.get("sliding_window") and config.get("use_sliding_window") is not False:
        if not config.get("layer_types") and "max_window_layers" in config:
            raise UnknownError("it has a sliding window, and no layer_types to say where")
        other = WINDOW
        if not config.get("layer_types"):
            period = number(config, "sliding_window_pattern", default=MAX_LAYERS + 1)
    layers = periodic_layers(config, other, period, _PLAIN_LETTERS)
    return _with_windows(config, layers, _with_values(attention(config), config, "v_head_dim"))


def dense(config: Json) -> Fields:
    if config.get("use_sliding_window") and not config.get("layer_types"):
        raise UnknownError("it has a sliding window, and no layer_types to say where")
    heads = attention(config, head_dim_is_implied=config.get("model_type") != "qwen3")
    return _with_windows(config, periodic_layers(config, ATTENTION, 1), heads)


def mistral(config: Json) -> Fields:
    other = WINDOW if config.get("sliding_window") else ATTENTION
    return _with_windows(config, periodic_layers(config, other, MAX_LAYERS + 1), attention(config))


def alternating(config: Json, period: int = 2) -> Fields:
    period = number(config, "sliding_window_pattern", default=period)
    heads = attention(config, head_dim_is_implied=False)
    return _with_windows(config, periodic_layers(config, WINDOW, period), heads)


def gemma4(config: Json) -> Fields:
    fields = alternating(config, 6)
    # The last layers read the KV of earlier ones.
    shared = min(number(config, "num_kv_shared_layers", default=0, least=0), len(fields["layers"]))
    layers = fields["layers"][: len(fields["layers"]) - shared] + NO_CACHE * shared
    if config.get("per_layer_config"):  # As transformers saves the full attention layers' sizes.
        overrides = section(config, "per_layer_config")
        full = attention({**config, **section(overrides, next(iter(overrides)))})
    else:
        full = attention(config) | {"head_dim": number(config, "global_head_dim")}
        if config.get("attention_k_eq_v"):
            full["kv_heads"] = number(config, "num_global_key_value_heads")
    return fields | {"layers": layers, "attention": full}


def llama4(config: Json) -> Fields:
    """Layers with RoPE attend within runs of `attention_chunk_size` tokens."""
    if config.get("attention_chunk_size", True) is None:
        return {"layers": ATTENTION * layer_count(config), "attention": attention(config)}
    if config.get("no_rope_layers"):
        layers = "".join(LOCAL if n else ATTENTION for n in numbers(config, "no_rope_layers"))
    else:
        period = number(config, "no_rope_layer_interval", default=4)
        layers = periodic_layers(config, LOCAL, period, LETTERS | {"chunked_attention": LOCAL})
    heads = attention(config)
    run = {"window_tokens": number(config, "attention_chunk_size", default=8192)}
    return {"layers": layers, "attention": heads, "local": heads | run}


def mimo_v2(config: Json) -> Fields:
    """Windowed layers have heads of their own, and values are narrower than keys."""
    windowed = numbers(config, "hybrid_layer_pattern")
    window = {
        "kv_heads": number(config, "swa_num_key_value_heads"),
        "head_dim": number(config, "swa_head_dim"),
        "window_tokens": number(config, "sliding_window_size", "sliding_window"),
    }
    return {
        "layers": "".join(WINDOW if each else ATTENTION for each in windowed),
        "attention": _with_values(attention(config), config, "v_head_dim"),
        "window": _with_values(window, config, "swa_v_head_dim"),
    }


def nemotron_nas(config: Json) -> Fields:
    """Llama, with attention removed from some layers."""
    blocks = [section(block, "attention") for block in items(config, "block_configs")]
    kept = [block for block in blocks if not block.get("no_op")]
    groups = {number(block, "n_heads_in_group") for block in kept}
    if len(groups) != 1:
        raise UnknownError("its layers differ in their KV heads")
    kv_heads = number(config, "num_attention_heads") // groups.pop()
    return {
        "layers": "".join(NO_CACHE if block.get("no_op") else ATTENTION for block in blocks),
        "attention": attention(config) | {"kv_heads": kv_heads},
    }


def _with_values(heads: Fields, config: Json, name: str) -> Fields:
    value_dim = number(config, name, default=heads["head_dim"])
    return heads if value_dim == heads["head_dim"] else heads | {"value_dim": value_dim}


def _with_windows(config: Json, layers: str, heads: Fields) -> Fields:
    fields: Fields = {"layers": layers}
    if ATTENTION in layers:
        fields["attention"] = heads
    if WINDOW in layers:
        fields["window"] = heads | {"window_tokens": number(config, "sliding_window")}
    return fields
