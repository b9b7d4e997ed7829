"""Stops writing a kind of resume point that a model's traffic never uses."""

from collections import Counter

from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Key

GIVE_UP_AFTER = {PointKind.END: 32, PointKind.BOUNDARY: 2048, PointKind.MESSAGE: 2048}
"""A kind is given up after this many of its points go without a hit, while this many points of
other kinds are hit. A missing `end` point costs only the prefill of one reply, but a missing point
in a prompt can cost that of a whole chat. `branch` and `requested` points are always stored."""
SAMPLE_EVERY = 16


class KindSampler:
    """One per engine. A kind that is given up is still sampled, and a single hit restores it.

    Only hits on many different points count against a kind. While all hits are on one system
    prompt, or there are none, no chat may have reached its second turn yet.
    """

    def __init__(self) -> None:
        # Both are reset for a kind whenever one of its points is hit.
        self._candidates = Counter[PointKind]()
        self._hit_instead: dict[PointKind, set[Key]] = {}

    def record_hit(self, kind: PointKind, key: Key) -> None:
        """A lookup ended at the point `key`, which is of this kind."""
        del self._candidates[kind]
        self._hit_instead.pop(kind, None)
        for other, keys in self._hit_instead.items():
            if len(keys) < GIVE_UP_AFTER[other]:
                keys.add(key)

    def admits(self, kind: PointKind) -> bool:
        """Whether to write a point of this kind. Call it once per point."""
        if kind not in GIVE_UP_AFTER:
            return True
        self._candidates[kind] += 1
        hit_instead = self._hit_instead.setdefault(kind, set())
        given_up = min(self._candidates[kind], len(hit_instead)) >= GIVE_UP_AFTER[kind]
        return not given_up or self._candidates[kind] % SAMPLE_EVERY == 0
