"""What the scheduler side remembers of a request, from a lookup until it ends or is preempted."""

from dataclasses import dataclass, field
from typing import Any

from vllm_kvplug.engines.vllm.search import Search
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain


@dataclass(slots=True)
class Admission:
    request: Any
    chain: Chain
    search: Search
    preemptions: int
    may_load: bool
    may_store: bool

    local_tokens: int = 0
    """The engine's own hit, when it last asked."""
    allocated: bool = False
    loading_tokens: int = 0

    prefill_tokens: int = 0
    offered_chunks: int = 0
    wanted_points: dict[int, PointKind] = field(default_factory=dict)
    """By position."""
    step_ends: set[int] = field(default_factory=set)
    """Positions where a prefill step ended, and so left a state."""
