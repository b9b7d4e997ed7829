"""What the connector makes of a deployment on each engine, as far as a geometry can tell."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.rows import DS_MLA, PLAIN_VALUE_BYTES
from vllm_kvplug.models.shape import Model
from vllm_kvplug.projection.kinds import Group


class Result(StrEnum):
    FINE_CHUNKS = "fine chunks"
    WHOLE_BLOCKS = "whole blocks"
    REFUSED = "refused"


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Result
    reason: str


def has_unlisted_layout(model: Model) -> bool:
    """Whether its sparse attention is of a kind whose pages kvplug does not know.

    Those are MiniMax-M3's and Qwen4Exp's, over KV heads, and DeepSeek-V4.1's, with its replay.
    """
    return any(model.attention or each.kind == "replayed" for each in model.extra)


def with_vllm_layout(group: Group, model: Model, kv_dtype: str) -> Group:
    """`group` with what the vLLM adapter knows of the order of bytes in its pages."""
    if group.is_recurrent or not group.is_stored:
        return group
    packs_dense_mla = kv_dtype == DS_MLA and not model.is_sparse
    if kv_dtype == "nvfp4" or packs_dense_mla or has_unlisted_layout(model):
        return replace(group, opaque=True)
    return replace(group, stores_blocks=model.is_sparse or kv_dtype not in PLAIN_VALUE_BYTES)


def on_vllm(groups: Sequence[Group]) -> Verdict:
    """With the attention backends that vLLM chooses on an NVIDIA GPU."""
    if any(group.opaque for group in groups):
        return Verdict(Result.WHOLE_BLOCKS, "the order of bytes in its pages is unknown")
    return Verdict(Result.FINE_CHUNKS, "a hit can end inside a block")


def on_sglang(model: Model, flags: EngineFlags, kv_dtype: str) -> Verdict:
    refusals = {
        "SGLang allows no PP with this linker; use TP": flags.pp > 1,
        f"SGLang has no {kv_dtype} cache; use fp8_e4m3": kv_dtype.endswith("per_token_head"),
        "kvplug does not know SGLang's pool for this model; use vLLM": has_unlisted_layout(model),
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        return Verdict(Result.REFUSED, reason)
    return Verdict(Result.WHOLE_BLOCKS, "pages of --page-size tokens, which no state enlarges")
