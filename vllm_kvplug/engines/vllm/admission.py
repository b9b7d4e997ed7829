"""What the scheduler side remembers of a request, from a lookup until it ends or is preempted."""

from dataclasses import dataclass, field
from typing import Any

from vllm_kvplug.engines.vllm.provenance import Names
from vllm_kvplug.engines.vllm.search import Search
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain
from vllm_kvplug.prefix.lookup import Hit


@dataclass(slots=True)
class Admission:
    request: Any
    chain: Chain
    names: tuple[Names, Names]
    """How vLLM's prefix cache and its encoder cache know what `chain` covers."""
    search: Search
    preemptions: int
    may_load: bool
    may_store: bool
    prefill_tokens: int
    """The prompt, and after a preemption the reply so far."""

    local_tokens: int = 0
    """The engine's own hit, when it last asked."""
    allocated: bool = False
    loading_tokens: int = 0
    loaded: range = range(0)

    planned_for: Hit | None = None
    wanted_points: dict[int, PointKind] = field(default_factory=dict)
    """The planned points that the prefill has yet to pass, by position, the shallowest first."""
    offered_chunks: int = 0
    step_ends: set[int] = field(default_factory=set)
    """Positions where a prefill step ended, and so left a state."""

    @property
    def is_prefilled(self) -> bool:
        """Whether the last step of its prefill has been scheduled."""
        return max(self.step_ends, default=0) >= self.prefill_tokens
