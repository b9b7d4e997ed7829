"""From a Hugging Face `config.json` to a `Model`, as vLLM reads it."""

from collections.abc import Callable, Mapping

import msgspec

from vllm_kvplug.models.families import plain, recurrent, sparse
from vllm_kvplug.models.families.fields import Fields, Json, UnknownError, number
from vllm_kvplug.models.shape import Model

_RULES: dict[Callable[[Json], Fields], str] = {
    plain.dense: (
        "glm4 glm4_moe gpt2 granite granitemoe llama minimax_m2 olmo2 qwen2 qwen2_moe qwen3 "
        "qwen3_moe qwen3_vl qwen3_vl_moe smollm3"
    ),
    plain.mistral: "mistral mixtral phi3",
    plain.alternating: "gemma2 gpt_oss",
    lambda config: plain.alternating(config, 6): "gemma3",
    plain.gemma4: "gemma4",
    plain.llama4: "llama4",
    plain.mimo_v2: "mimo_v2 mimo_v2_flash",
    plain.nemotron_nas: "nemotron-nas",
    recurrent.falcon_h1: "falcon_h1",
    recurrent.granite_hybrid: "granitemoehybrid",
    recurrent.kimi_linear: "kimi_linear",
    recurrent.nemotron_h: "nemotron_h",
    recurrent.qwen_next: "qwen3_next",
    recurrent.qwen3_5: "qwen3_5 qwen3_5_moe",
    sparse.deepseek: (
        "deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa hy_v4 kimi_k2"
    ),
    sparse.deepseek_v4: "deepseek_ref deepseek_v4",
    sparse.deepseek_v41: "deepseek_v41",
    sparse.glm5_next: "glm5_next",
    sparse.minimax_m3: "minimax_m3 minimax_m3_vl",
    sparse.qwen4: "qwen4_exp",
}
_RULE_OF_TYPE = {name: rule for rule, names in _RULES.items() for name in names.split()}


def derive(config: Json) -> Model:
    """The model that `config` describes. If that is unknown, its `unknown` says why."""
    text = _mapping(config, "text_config") or config
    model_type = str(text.get("model_type") or config.get("model_type") or "")
    if not model_type:
        return Model(unknown="its config has no model_type")
    rule = _RULE_OF_TYPE.get(model_type.removesuffix("_text"))
    no_rule = "" if rule else f"kvplug has no rule for model_type {model_type!r:.60}"
    try:
        fields = (rule or plain.general)(text)
        fields["query_heads"] = number(text, "num_attention_heads", "n_head")
        fields.setdefault("kv_cache_dtype", _kv_dtype({**text, **config}, "mla" in fields))
        fields["note"] = no_rule and (
            f"{no_rule}, so it read the config as plain full or windowed attention. "
            "The sizes are wrong if the model keeps a cache that its config does not show."
        )
        return msgspec.convert(fields, Model)
    except UnknownError as error:
        reason = str(error)
    except msgspec.ValidationError as error:
        reason = f"its config gives an impossible cache ({error})"
    return Model(unknown=f"{no_rule}, and {reason}" if no_rule else reason)


def _kv_dtype(config: Json, is_mla: bool) -> str:
    """What vLLM takes `--kv-cache-dtype auto` to mean."""
    quantization = _mapping(config, "quantization_config")
    nested, method = _mapping(quantization, "quantization"), str(quantization.get("quant_method"))
    if method == "compressed-tensors":  # MLA layers do not read its scheme.
        return "fp8" if quantization.get("kv_cache_scheme") and not is_mla else "auto"
    by_modelopt = _mapping(quantization, "producer").get("name") == "modelopt"
    older_modelopt = nested and (by_modelopt or "modelopt_quant_config" in nested)
    if not older_modelopt and not method.lower().startswith("modelopt"):
        return "auto"
    quantization = {**quantization, **nested}
    match quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo"):
        case str(name) if name.lower() in ("fp8", "nvfp4"):
            return name.lower()
        case {"type": "float", "num_bits": 8, "dynamic": False}:
            return "fp8"
        case {"type": "float", "num_bits": 4}:
            return "nvfp4"
    return "auto"


def _mapping(config: Json, name: str) -> Json:
    return value if isinstance(value := config.get(name), Mapping) else {}
