"""Stops writing a kind of resume point that a model's traffic never uses."""

from collections import Counter

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Key

PATIENCE = {PointKind.END: 32, PointKind.BOUNDARY: 2048, PointKind.MESSAGE: 2048}
"""A kind is given up once this many of its points have not hit, while as many others have.
A missing `end` costs one reply's prefill, but a missing prompt point can cost a whole chat's.
A `branch` or `requested` point has evidence of its own, and is always written."""
SAMPLE_EVERY = 16


class KindSampler:
    """One per engine. A kind that is given up is still sampled, and a single hit restores it.

    Only hits on many different points count against a kind. While all hits are on one system
    prompt, or there are none, no chat may have reached its second turn yet.
    """

    def __init__(self) -> None:
        # Both start again at the kind's every hit.
        self._offers = Counter[PointKind]()
        self._hit_instead: dict[PointKind, set[Key]] = {}

    def record_hit(self, kind: PointKind, key: Key) -> None:
        """A lookup ended at the point `key`, which is of this kind."""
        del self._offers[kind]
        self._hit_instead.pop(kind, None)
        for other, keys in self._hit_instead.items():
            if len(keys) < PATIENCE[other]:
                keys.add(key)

    def admits(self, kind: PointKind) -> bool:
        """Whether to write a point of this kind. Call it once per point."""
        if kind not in PATIENCE:
            return True
        self._offers[kind] += 1
        hit_instead = self._hit_instead.setdefault(kind, set())
        given_up = min(self._offers[kind], len(hit_instead)) >= PATIENCE[kind]
        return not given_up or self._offers[kind] % SAMPLE_EVERY == 0
