"""Measures the engine's prefill speed, which says how long a tier is worth waiting for."""

from vllm_kvplug.prefix.lookup import TierCosts

MIN_TOKENS = 128
"""A shorter prefill shows the cost of a step, and not that of a token."""
_DECAY = 0.9


class PrefillRate:
    """Over about the last ten requests, each timed from its first step to its first token.

    So it includes the engine's other work, as recomputing a prefix would.
    """

    def __init__(self) -> None:
        self.costs = TierCosts()
        self._tokens = self._seconds = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_TOKENS and seconds > 0:
            self._tokens = _DECAY * self._tokens + tokens
            self._seconds = _DECAY * self._seconds + seconds
            self.costs = TierCosts(prefill_tokens_per_s=self._tokens / self._seconds)
