"""What a pool says about itself. The field names are those of `kvplug stats --json`."""

from msgspec import Struct, field

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.outcome import MissCause, Outcome

CHUNK_HIT = "chunk"
"""The kind of a hit that ends on a chunk, with no resume point."""
_LOOKUPS_TO_JUDGE = 20


class Counters(Struct):
    """Totals since the pool started."""

    lookups: int = 0
    lookups_matched: int = 0
    """Lookups that found at least one chunk, or some resume point on their chain."""
    hits: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys([CHUNK_HIT, *(kind.value for kind in PointKind)], 0)
    )
    hit_tokens: int = 0
    lost_loads: int = 0
    """Loads whose entries were evicted after their lookup."""
    stored_entries: int = 0
    stored_bytes: int = 0
    loaded_bytes: int = 0
    evictions: int = 0
    evicted_bytes: int = 0
    stores_cut_short: int = 0
    """Reservations of which some part did not fit."""
    refused_requests: int = 0
    cleared_entries: int = 0
    expired_entries: int = 0
    quota_evictions: int = 0
    """Of the evictions, those that kept a model or a tenant within its quota."""
    refused_pins: int = 0
    """Requests' timed pins that `pin_budget` had no room for."""
    hand_overs_expired: int = 0
    """Hand-over leases that no decode engine ended in time."""
    hand_overs_over_budget: int = 0
    prompt_tokens: int = 0
    """This and the next three are as engines report them, and the three add up to this one."""
    engine_tokens: int = 0
    loaded_tokens: int = 0
    computed_tokens: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(map(str, MissCause), 0)
    )

    def add_outcome(self, outcome: Outcome) -> None:
        self.prompt_tokens += outcome.prompt_tokens
        self.engine_tokens += outcome.engine_tokens
        self.loaded_tokens += outcome.resumed_tokens - outcome.engine_tokens
        for cause, tokens in outcome.computed_tokens().items():
            self.computed_tokens[cause] = self.computed_tokens.get(cause, 0) + tokens

    def advice(self) -> str | None:
        """The likely cause, if the pool stores but never hits."""
        if self.lookups < _LOOKUPS_TO_JUDGE or any(self.hits.values()):
            return None
        cause = self._cause_of_no_hits()
        return cause and f"The pool stores but never hits: {cause}"

    def _cause_of_no_hits(self) -> str | None:
        too_small = "prompts do not fit, or are evicted before they come again. Raise pool_size."
        if not self.stored_bytes:
            return too_small if self.stores_cut_short else None
        if not self.stored_entries:
            return "no entry has all its shards. Some rank is not storing: see the engine's log."
        if not self.lookups_matched:
            return (
                "no prompt starts with a stored chunk. Look for a timestamp or id at the start of "
                "prompts, a cache_salt that changes, or shared prefixes shorter than chunk_tokens."
            ) + (f" Or {too_small}" if self.evictions else "")
        if self.stores_cut_short or self.lost_loads:
            return too_small
        return (
            "prompts do match stored chunks, so either the engine's own cache still has them, "
            "or no resume point lies on the shared part. Check resume_points."
        )


class Latency(Struct):
    """The time from reading one kind of request to having its reply."""

    count: int = 0
    total_seconds: float = 0.0
    max_seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total_seconds += seconds
        self.max_seconds = max(self.max_seconds, seconds)


class ModelStats(Struct):
    model: str
    chunk_tokens: int
    entries: int


class PoolStats(Struct, kw_only=True):
    pid: int = 0
    uptime_seconds: float = 0.0
    clients: int = 0
    private_engines: int = 0
    """Engines whose keys no other engine, or later run, can derive."""
    size_bytes: int
    used_bytes: int
    entries: int
    reserved_slots: int
    pinned_slots: int
    hand_over_leases: int = 0
    counters: Counters
    models: list[ModelStats]
    latencies: dict[str, Latency] = {}
    tiers: dict[str, dict[str, int | float]] = {}
    """Each tier's own figures, by its name."""
