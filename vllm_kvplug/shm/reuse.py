"""How often entries of a class are used again, by age, learned while the pool runs.

Time is counted in ticks, and passes only as bytes are stored. So nothing here depends on the
wall clock or on the pool's size, and a replay gives the same result every time.
"""

from __future__ import annotations

from array import array
from itertools import accumulate

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from vllm_kvplug.prefix.keys import Key

TICKS_PER_TURNOVER = 16
"""A turnover is the time in which a pool's size in bytes is stored."""
AGE_BINS = 10
"""Bin `b` has the ages from `2**b` ticks up to twice that. Older entries are worth nothing."""
_DECAY_PER_TICK = 0.5 ** (1 / (8 * TICKS_PER_TURNOVER))
"""Evidence halves every eight turnovers, so the estimates follow a change of workload."""
_GHOST_SLOTS_PER_ENTRY = 2


class Cohort(Struct, eq=False, gc=False):
    """The entries of one class that were last used in one tick."""

    curve: Curve
    tick: int
    members: int = 0

    def leave(self, *, used_at: int | None = None) -> None:
        """A member is used again, or is no longer watched."""
        self.members -= 1
        if used_at is not None:
            self.curve.count_use(used_at - self.tick)


class Evidence(Struct):
    """What a curve has seen, by age bin."""

    used: list[float]
    watched_ticks: list[float]


class Curve:
    """One class's uses per entry and tick, by the entry's age.

    Where evidence is thin the estimate leans on `prior`, or without one on the younger ages.
    """

    def __init__(self, uses: int, prior: Curve | None = None) -> None:
        self.uses = uses
        """How often its members' chains have been reused."""
        self._prior = prior
        self._cohorts: dict[int, Cohort] = {}
        self._used = [0.0] * AGE_BINS
        self._watched_ticks = [0.0] * AGE_BINS
        self._rates: list[float] = []
        self._best_rates: list[float] = []
        self._estimate()

    def join(self, now: int) -> Cohort:
        cohort = self._cohorts.get(now) or self._cohorts.setdefault(now, Cohort(self, now))
        cohort.members += 1
        return cohort

    def count_use(self, age: int) -> None:
        if 0 < age < 1 << AGE_BINS:
            self._used[age.bit_length() - 1] += 1

    def best_rate(self, age: int) -> float:
        """The highest rate of use that an entry of this age has still to reach."""
        return self._best_rates[(age or 1).bit_length() - 1] if age < 1 << AGE_BINS else 0.0

    def advance(self, now: int) -> None:
        """Begin the tick `now`."""
        self._estimate()
        self._used = [count * _DECAY_PER_TICK for count in self._used]
        self._watched_ticks = [count * _DECAY_PER_TICK for count in self._watched_ticks]
        for tick, cohort in list(self._cohorts.items()):
            if cohort.members and now - tick < 1 << AGE_BINS:
                self._watched_ticks[(now - tick).bit_length() - 1] += cohort.members
            else:
                del self._cohorts[tick]

    def evidence(self) -> Evidence:
        return Evidence(self._used, self._watched_ticks)

    def resume(self, evidence: Evidence) -> None:
        self._used, self._watched_ticks = evidence.used, evidence.watched_ticks
        self._estimate()

    def _estimate(self) -> None:
        self._rates = []
        guess = 1 / TICKS_PER_TURNOVER
        for index, (used, ticks) in enumerate(zip(self._used, self._watched_ticks, strict=True)):
            guess = self._prior._rates[index] if self._prior else guess
            rate = (used + 1) / (ticks + 1 / guess)  # The guess weighs as much as one use.
            self._rates.append(rate)
            guess = rate / 2
        self._best_rates = list(accumulate(reversed(self._rates), max))[::-1]


class Ghosts:
    """Remembers evicted chunks, to learn the reuse rate at ages that the pool never keeps.

    It is a direct-mapped table of 12 bytes per slot: a new key replaces the one it collides with.
    """

    def __init__(self) -> None:
        self._marks = array("I", [0])
        self._cohorts: list[Cohort | None] = [None]

    def put(self, key: Key, cohort: Cohort, resident_entries: int) -> None:
        if len(self._cohorts) < resident_entries:
            self._start_again(_GHOST_SLOTS_PER_ENTRY * resident_entries)
        slot, mark = self._locate(key)
        if (displaced := self._cohorts[slot]) is not None:
            displaced.leave()
        self._marks[slot], self._cohorts[slot] = mark, cohort

    def take(self, key: Key) -> Cohort | None:
        slot, mark = self._locate(key)
        if self._marks[slot] != mark:
            return None
        cohort, self._cohorts[slot] = self._cohorts[slot], None
        return cohort

    def _locate(self, key: Key) -> tuple[int, int]:
        digest = xxh3_64_intdigest(key)
        return digest % len(self._cohorts), digest >> 32

    def _start_again(self, slots: int) -> None:
        for cohort in filter(None, self._cohorts):
            cohort.leave()
        self._marks, self._cohorts = array("I", [0]) * slots, [None] * slots
