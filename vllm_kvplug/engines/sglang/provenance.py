"""What decides the values in an SGLang deployment's cache, apart from how its ranks split them."""

import json
from typing import Any

import sglang
import torch
from sglang.srt.runtime_context import get_exec, get_model
from sglang.srt.utils import is_cpu

from vllm_kvplug.connector.portable import digest, model_facts, read_config_files
from vllm_kvplug.engines.sglang.identity import model_folder, model_settings
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models import portability
from vllm_kvplug.models.shape import Model
from vllm_kvplug.prefix.provenance import Provenance


def provenance_of(
    model_config: Any, served: Model, device: torch.device, kv_pool: Any
) -> Provenance:
    """Raises `GeometryError` if the deployment shares nothing."""
    model = get_model()
    if reason := portability.stays_in_deployment(served):
        raise GeometryError(reason)
    if get_exec().deterministic.enable_deterministic_inference:
        raise GeometryError("deterministic inference asks for bit-equal results")
    if get_exec().moe.kt_weight_path:
        raise GeometryError("--kt-weight-path loads experts from outside the checkpoint")
    # SGLang's own CPU kernels pad heads to suit TP, and order a state differently.
    if device.type not in portability.DEVICES or torch.version.hip or is_cpu():
        raise GeometryError("the order of values in its caches is not known on this device")
    files = read_config_files(model_folder())
    config = files["config.json"]
    flags = {
        "--json-model-override-args": json.loads(model.json_model_override_args or "{}"),
        "--quantization": model_config.quantization or model.modelopt_quant,
        "--quantization-param-path": model.quantization_param_path,
        "--model-impl": model.model_impl != "auto" and model.model_impl,
        "--decrypted-config-file": model.decrypted_config_file,
        "--model-config-parser": model.model_config_parser not in ("auto", "hf"),
        "--training-free-loop": model.training_free_loop,
        "a config other than config.json": "params.json" in files or model.load_format == "mistral",
    }
    # With `auto`, a quantized checkpoint can ask for an fp8 cache.
    is_fp8 = str(kv_pool.dtype).startswith("torch.float8")
    kv_dtype = "fp8" if is_fp8 else model.kv_cache_dtype.replace("bf16", "bfloat16")
    in_version = portability.stays_in_version(portability.SGLANG, sglang.__version__, config)
    in_engine = portability.stays_in_engine(config, kv_dtype) or next(
        (f"SGLang runs with {flag}" for flag, value in flags.items() if value), in_version
    )
    version_facts = {"the model's settings": digest(model_settings(model_config))}
    if is_fp8:  # Only some backends scale what they write.
        kernel = get_exec().kernel
        backends = kernel.prefill_attention_backend, kernel.decode_attention_backend
        version_facts["the backend of an fp8 cache"] = digest(kernel.attention_backend, backends)
    return Provenance(
        portability.SGLANG,
        sglang.__version__,
        facts=model_facts(files, model_config.dtype, device.type),
        version_facts=version_facts,
        default_state_dtype=served.state.dtype if served.state else "",
        stays_in_version="versions of SGLang have not been compared",
        stays_in_engine=in_engine,
    )
