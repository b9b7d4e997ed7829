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
    # Of sparse models, kvplug knows SGLang's pools for those with MLA, and for DeepSeek-V4.
    replays = any(extra.kind == "replayed" for extra in model.extra)
    is_unknown = bool(model.attention and model.is_sparse) or replays
    refusals = {
        "SGLang allows no PP with this linker; use TP": flags.pp > 1,
        "kvplug does not know SGLang's pool for this sparse attention; use vLLM": is_unknown,
        f"kvplug knows no {kv_dtype} pool in SGLang; use fp8": kv_dtype.endswith("per_token_head"),
    }
    if reason := next((reason for reason, applies in refusals.items() if applies), None):
        return Verdict(Result.REFUSED, reason)
    return Verdict(Result.WHOLE_BLOCKS, "pages of --page-size tokens, which no state enlarges")
