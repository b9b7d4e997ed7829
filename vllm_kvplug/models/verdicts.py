"""What the connector makes of a deployment on each engine, as far as a geometry can tell."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from vllm_kvplug.models.flags import EngineFlags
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


def on_vllm(groups: Sequence[Group]) -> Verdict:
    """With the attention backends that vLLM chooses on an NVIDIA GPU."""
    if not all(group.is_stored for group in groups) or any("local" in g.kind for g in groups):
        return Verdict(Result.REFUSED, "kvplug cannot restore one of its kinds of cache")
    if opaque := [group.tokens_per_block for group in groups if group.opaque]:
        return Verdict(
            Result.WHOLE_BLOCKS,
            f"the order of bytes in its pages is unknown, so hits end every {max(opaque):,} tokens",
        )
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
