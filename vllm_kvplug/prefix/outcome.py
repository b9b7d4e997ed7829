"""Where a request's prompt tokens came from, and why the rest were computed."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

Tokens = Annotated[int, Meta(ge=0, le=1 << 31)]


class MissCause(StrEnum):
    NOT_STORED = "not_stored"
    NO_RESUME_POINT = "no_resume_point"
    TIER_LOAD_FAILED = "tier_load_failed"
    LOAD_FAILED = "load_failed"
    POOL_UNAVAILABLE = "pool_unavailable"
    NOT_ALLOWED = "not_allowed"
    TOO_FEW_TOKENS = "too_few_tokens"


MEANINGS: dict[str, str] = {
    MissCause.NOT_STORED: "new text, or evicted since",
    MissCause.NO_RESUME_POINT: "the KV was stored, but no state or window to resume from",
    MissCause.TIER_LOAD_FAILED: "a tier had them, but they did not arrive in time",
    MissCause.LOAD_FAILED: "evicted after the lookup, or the copy failed",
    MissCause.POOL_UNAVAILABLE: "the pool did not answer",
    MissCause.NOT_ALLOWED: "the request or the engine's role ruled out a load",
    MissCause.TOO_FEW_TOKENS: "too few beyond the engine's own hit to be worth a load",
}


class Outcome(Struct, frozen=True):
    """The field names are those of the reply to a request that asks us to explain."""

    prompt_tokens: Tokens
    matched_tokens: Tokens
    """How far the prompt follows what is stored."""
    engine_tokens: Tokens
    """The hit in the engine's own prefix cache."""
    resumed_tokens: Tokens
    """Where the prefill started: `engine_tokens`, plus what was loaded."""
    tier: str | None = None
    kind: str | None = None
    """The kind of the resume point that was loaded, or "chunk"."""
    cause: MissCause = MissCause.NOT_STORED
    """Why it did not resume further."""

    def computed_tokens(self) -> dict[MissCause, int]:
        """The prompt's other tokens, by cause."""
        # With no lookup, nobody knows how much would have matched.
        unasked = self.cause in (MissCause.NOT_ALLOWED, MissCause.POOL_UNAVAILABLE)
        stop = max(self.prompt_tokens if unasked else self.matched_tokens, self.resumed_tokens)
        if self.cause is MissCause.NOT_STORED:
            stop = self.resumed_tokens
        rest = {MissCause.NOT_STORED: max(self.prompt_tokens - stop, 0)}
        return {self.cause: stop - self.resumed_tokens} | rest
