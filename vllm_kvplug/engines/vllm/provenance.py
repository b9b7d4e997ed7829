"""What decides the values in a vLLM deployment's cache, apart from how its ranks split them."""

from collections.abc import Sequence
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from vllm_kvplug.connector.portable import digest, model_facts, read_config_files
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.identity import model_folder, model_settings
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models import portability
from vllm_kvplug.models.shape import Model
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.provenance import Provenance


def provenance_of(vllm_config: Any, served: Model, weights: Sequence[Key]) -> Provenance:
    """`weights` are the model's, then any drafter's. Raises `GeometryError` if it stays apart."""
    model, load = vllm_config.model_config, vllm_config.load_config
    if reason := portability.stays_in_deployment(served):
        raise GeometryError(reason)
    if envs.VLLM_BATCH_INVARIANT:
        raise GeometryError("VLLM_BATCH_INVARIANT asks for bit-equal results")
    if (device := current_platform.device_name) not in portability.DEVICES:
        raise GeometryError(f"the order of values in its caches is not known on {device}")
    files = read_config_files(model_folder(model, load))
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    has_other_config = (
        callable(model.hf_overrides) or model.hf_config_path or "params.json" in files
    )
    flags = {
        "--hf-overrides": overrides,
        "--quantization": model.quantization,
        "--disable-sliding-window": _disables_window(model, files["config.json"]),
        "--model-impl": model.model_impl != "auto" and model.model_impl,
        "--load-format": load.load_format == "mistral",
    }
    config = _overridden(files["config.json"], overrides)
    in_version = portability.stays_in_version(portability.VLLM, vllm.__version__, config) or (
        "its config comes from elsewhere than config.json" if has_other_config else ""
    )
    if getattr(model, "quantization_config", None) is not None:
        in_version = "each version resolves --quantization-config in its own way"
    in_engine = portability.stays_in_engine(config, vllm_config.cache_config.cache_dtype) or next(
        (f"vLLM runs with {flag}" for flag, value in flags.items() if value), in_version
    )
    return Provenance(
        portability.VLLM,
        vllm.__version__,
        facts=model_facts(files, model.dtype, device),
        engine_facts={flag: digest(value) for flag, value in flags.items()},
        version_facts={"the model's settings": digest(model_settings(model))},
        drafter=_drafter(vllm_config, weights),
        default_state_dtype=served.state.dtype if served.state else "",
        stays_in_version=in_version,
        stays_in_engine=in_engine,
    )


def _disables_window(model: Any, config: dict[str, Any]) -> bool:
    """vLLM also sets the flag by itself, for a model that has no window."""
    text = config.get("text_config") or config
    return bool(model.disable_sliding_window and text.get("sliding_window"))


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config | overrides
    return (
        config
        | overrides
        | {"text_config": text | overrides | (overrides.get("text_config") or {})}
    )


def _drafter(vllm_config: Any, weights: Sequence[Key]) -> str:
    """Draft layers are named and filled differently by each version."""
    if (drafter := compat.drafter(vllm_config)) is None:
        return ""
    method, lookahead = vllm_config.speculative_config.method, compat.lookahead_tokens(vllm_config)
    return digest(vllm.__version__, weights[-1].hex(), model_settings(drafter), method, lookahead)
