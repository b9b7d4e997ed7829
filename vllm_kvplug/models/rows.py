"""The bytes of one token or one state, in one layer on one rank."""

from collections.abc import Callable

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.shape import Attention, Latent, Model, State

DS_MLA = "fp8_ds_mla"
_DS_MLA_ROW_BYTES = 656
_CONV_VALUE_BYTES = 2
_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
PLAIN_VALUE_BYTES = dict.fromkeys(("auto", "bfloat16", "float16"), 2) | dict.fromkeys(_FP8, 1)
_SCALED_VECTOR_BYTES: dict[str, Callable[[int], int]] = {
    "fp8_per_token_head": lambda dim: dim + 4,
    "int8_per_token_head": lambda dim: dim + 4,
    "nvfp4": lambda dim: dim // 2 + dim // 16,
}
"""A head's key or value with its scales, by the dtype."""


def kv_dtype(model: Model, flags: EngineFlags) -> str:
    """The dtype that the cache gets. FlashMLA packs sparse MLA's fp8 rows with their scales."""
    dtype = model.kv_cache_dtype if flags.kv_cache_dtype == "auto" else flags.kv_cache_dtype
    if model.is_sparse and not model.attention and dtype in _FP8:
        dtype = DS_MLA
    if model.attention or model.window or model.local:
        known = [*PLAIN_VALUE_BYTES, *_SCALED_VECTOR_BYTES]
    elif model.mla or model.state:
        known = [*PLAIN_VALUE_BYTES, DS_MLA]
    else:
        known = ["auto", "fp8", DS_MLA]  # The sizes of its rows are all given, as in DeepSeek-V4.
    if dtype not in known:
        raise ConfigError(
            f"the geometry is unknown for a kv-cache-dtype of {dtype!r:.40}; for an estimate, "
            f"plan with --kv-cache-dtype and one of {', '.join(known[1:])}. The connector needs "
            "no plan, and copies whole blocks of a dtype that it does not know"
        )
    return dtype


def attention_bytes(attention: Attention, tp: int, dtype: str) -> int:
    dims = attention.head_dim, attention.value_dim or attention.head_dim
    scaled = _SCALED_VECTOR_BYTES.get(dtype)
    head_bytes = sum(map(scaled, dims)) if scaled else sum(dims) * PLAIN_VALUE_BYTES[dtype]
    return max(attention.kv_heads // tp, 1) * max(head_bytes, 1)


def latent_bytes(mla: Latent, dtype: str) -> int:
    """Without an indexer's bytes."""
    return _DS_MLA_ROW_BYTES if dtype == DS_MLA else mla.dim * PLAIN_VALUE_BYTES[dtype]


def state_bytes(state: State, flags: EngineFlags) -> int:
    heads, groups = state.heads // flags.tp, max(state.groups // flags.tp, 1)
    conv_dim = heads * state.head_dim + 2 * groups * state.state_dim
    conv_rows = state.conv_kernel - 1 + flags.speculative_tokens
    dtype = state.dtype if flags.mamba_ssm_cache_dtype == "auto" else flags.mamba_ssm_cache_dtype
    matrix_bytes = heads * state.head_dim * state.state_dim * (4 if dtype == "float32" else 2)
    return conv_dim * conv_rows * _CONV_VALUE_BYTES + matrix_bytes
