"""Explains a request's hit or miss, for its client and for `kvplug stats`."""

from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.outcome import MissCause, Outcome
from vllm_kvplug.shm.stats import CHUNK_HIT


def explain(
    prompt_tokens: int, hit: Hit, engine_tokens: int, loaded_tokens: int, fault: MissCause | None
) -> Outcome:
    """`fault` is what kept the request from looking up, or from loading its hit."""
    resumed = engine_tokens + loaded_tokens
    matched = max(min(hit.matched_tokens, prompt_tokens - 1), hit.position, 0)
    if fault:
        cause = fault
    elif hit.position > resumed:
        cause = MissCause.TOO_FEW_TOKENS
    elif hit.is_cut_short:
        cause = MissCause.TIER_LOAD_FAILED
    else:
        cause = MissCause.NO_RESUME_POINT if matched > resumed else MissCause.NOT_STORED
    tier = kind = None
    if loaded_tokens:
        tier, kind = hit.tier or "pool", str(hit.kind or CHUNK_HIT)
    return Outcome(prompt_tokens, matched, engine_tokens, resumed, tier, kind, cause)
