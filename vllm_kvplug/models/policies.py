"""The caching policies that `kvplug replay` can compare."""

from enum import StrEnum
from typing import NamedTuple


class Eviction(StrEnum):
    DEFAULT = "default"
    LRU = "lru"


class States(StrEnum):
    """Where recurrent states and windows are stored. The last two model other caches."""

    RESUME_POINTS = "resume-points"
    EVERY_CHUNK = "every-chunk"
    WHOLE_BLOCKS = "whole-blocks"


class CachePolicy(NamedTuple):
    eviction: Eviction = Eviction.DEFAULT
    states: States = States.RESUME_POINTS

    @property
    def label(self) -> str:
        name = {
            States.RESUME_POINTS: "kvplug",
            States.EVERY_CHUNK: "a state in every chunk",
            States.WHOLE_BLOCKS: "whole blocks, a state in each",
        }[self.states]
        return f"{name} (LRU)" if self.eviction is Eviction.LRU else name


def baselines(has_state: bool) -> list[CachePolicy]:
    """The policies to plot kvplug against. Their placement of states matters only to a hybrid."""
    others = (States.WHOLE_BLOCKS, States.EVERY_CHUNK) if has_state else ()
    return [CachePolicy(Eviction.LRU, states) for states in (States.RESUME_POINTS, *others)]
