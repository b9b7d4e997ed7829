"""Which models' caches are known to hold the same values across sizes, versions and engines.

What is not listed here stays apart. docs/sharing.md says how each list was established.
"""

from collections.abc import Iterator, Mapping

from vllm_kvplug.models.families.fields import Json
from vllm_kvplug.models.proven_fields import unproven_field
from vllm_kvplug.models.shape import Model
from vllm_kvplug.projection.tiles import StateShape

VLLM, SGLANG = "vLLM", "SGLang"
VERSIONS = {VLLM: ("0.32", "0.35"), SGLANG: ("1.0.1",)}
"""Any other version shares only with itself."""

DEVICES = ("cpu", "cuda")
"""A cache stays on its kind of device."""

ACROSS_ENGINES = {
    "DeepseekV3ForCausalLM": ("yarn",),
    "Gemma3ForCausalLM": ("default", "linear"),
    "LlamaForCausalLM": ("default", "llama3"),
    "Qwen2ForCausalLM": ("default",),
    "Qwen3ForCausalLM": ("default", "yarn"),
    "Qwen3NextForCausalLM": ("default",),
    "Qwen3_5ForConditionalGeneration": ("default",),
    "Qwen3_5MoeForConditionalGeneration": ("default",),
}
"""Each architecture with its RoPE types. A test on real servers of both engines proves each."""

ACROSS_VLLM_VERSIONS = (
    *ACROSS_ENGINES,
    "FalconH1ForCausalLM",
    "GptOssForCausalLM",
    "GraniteMoeHybridForCausalLM",
    "KimiK3ForConditionalGeneration",
    "KimiLinearForCausalLM",
    "MiMoForCausalLM",
    "NemotronHForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3MoeForCausalLM",
)
"""A test on real servers of both versions proves each but Kimi's, which need a GPU. For those, the
versions' source was compared."""

_STABLE_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The others depend on a sequence's length, which each implementation treats in its own way."""
_ROPE_FIELDS = {
    "beta_fast",
    "beta_slow",
    "factor",
    "high_freq_factor",
    "low_freq_factor",
    "mrope_interleaved",
    "mrope_section",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "type",
}
"""Not `attention_factor`, for one, which SGLang ignores."""
_STABLE_ROPE_FIELDS = {*_ROPE_FIELDS, "truncate"}


def stays_in_deployment(model: Model) -> str:
    """Why no deployment of another size or backend can read its cache; empty if one can."""
    if model.unknown or model.note:
        return "kvplug does not know how this model's family splits its caches"
    if model.is_sparse or model.local:
        return "sparse and chunked local attention are stored in whole blocks"
    return ""


def stays_in_version(engine: str, version: str, config: Json) -> str:
    """`config` is the model's own file, with any overrides."""
    if not any(f"{version}.".startswith((f"{v}.", f"{v}+")) for v in VERSIONS[engine]):
        return f"{engine} {version} has not been compared with other versions"
    if (name := _architecture(config)) not in ACROSS_VLLM_VERSIONS:
        return f"{name} has not been compared across versions of {engine}"
    if _text(config).get("dual_chunk_attention_config"):
        return "only vLLM 0.32 rotates keys as dual_chunk_attention_config says"
    return _unproven_rope(config, _STABLE_ROPE_TYPES, _STABLE_ROPE_FIELDS) or _odd_field(config)


def stays_in_engine(config: Json, kv_dtype: str) -> str:
    text = _text(config)
    if (name := _architecture(config)) not in ACROSS_ENGINES:
        return f"{name} is not proven to have the same cache on vLLM and SGLang"
    if kv_dtype not in ("auto", "bfloat16", "float16"):
        return f"the engines scale {kv_dtype} KV differently"
    if config.get("quantization_config") or text.get("quantization_config"):
        return "quantized weights are not proven to give the same cache on both engines"
    if text.get("rope_interleave") is False:
        return "only SGLang honours rope_interleave=false"
    if name == "Qwen3NextForCausalLM" and "rope_parameters" in text:
        return "SGLang ignores this model's rope_parameters, and reads only rope_theta"
    by_layer = text.get("rope_parameters")
    of_windows = by_layer.get("sliding_attention") if isinstance(by_layer, Mapping) else None
    return (
        _unproven_rope(config, ACROSS_ENGINES[name], _ROPE_FIELDS)
        or (
            of_windows
            and _unproven_rope({"rope_parameters": of_windows}, ("default",), _ROPE_FIELDS)
        )
        or _odd_field(config)
    )


def state_shape(model: Model) -> StateShape | None:
    if (state := model.state) is None:
        return None
    return StateShape(*(getattr(state, name) for name in StateShape._fields))


def _architecture(config: Json) -> str:
    names = config.get("architectures")
    return ", ".join(map(str, names)) if isinstance(names, list) and names else "this architecture"


def _text(config: Json) -> Json:
    return text if isinstance(text := config.get("text_config"), Mapping) else config


def _odd_field(config: Json) -> str:
    text = _text(config)
    factors = [
        {"partial_rotary_factor": rope.get("partial_rotary_factor")} for rope in _rope_tables(text)
    ]
    for fields in (text, *factors):
        if name := unproven_field(_architecture(config), fields):
            return f"{name} in its config is not proven to mean the same on both sides"
    return ""


def _unproven_rope(config: Json, types: tuple[str, ...], known: set[str]) -> str:
    for rope in _rope_tables(_text(config)) or [{}]:
        kinds = {str(rope[name]) for name in ("rope_type", "type") if name in rope} or {"default"}
        fields = {name for name, value in rope.items() if value is not None} - known
        if odd := sorted(kinds.difference(types) | fields):
            return f"RoPE with {odd[0]} is not proven to give the same keys on both sides"
    return ""


def _rope_tables(text: Json) -> list[Json]:
    return list(_ropes(text.get(name) for name in ("rope_parameters", "rope_scaling")))


def _ropes(tables: Iterator[object]) -> Iterator[Json]:
    """A model with several types of layer has a table for each."""
    for table in tables:
        if isinstance(table, Mapping):
            is_nested = all(isinstance(value, Mapping | None) for value in table.values())
            yield from _ropes(iter(table.values())) if is_nested else [table]
