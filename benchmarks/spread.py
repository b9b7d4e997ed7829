"""How benchmarks report a figure: a median with its range, or a ratio with its interval."""

import random
import statistics
from collections.abc import Iterable
from typing import NamedTuple

BOOTSTRAP_SAMPLES = 10_000


class Spread(NamedTuple):
    """The median, with the lowest and highest round."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        values = list(values)
        return cls(statistics.median(values), min(values), max(values))

    def __format__(self, spec: str) -> str:
        median, low, high = (format(value, spec or ".2f") for value in self)
        return median if low == high else f"{median} ({low} to {high})"

    def __str__(self) -> str:
        return format(self)


class Ratio(NamedTuple):
    """A ratio of two totals, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators: Iterable[float], denominators: Iterable[float]) -> "Ratio":
        """From paired measurements. The interval is a percentile bootstrap over the pairs."""
        pairs, rng = list(zip(numerators, denominators, strict=True)), random.Random(0)
        resampled = [_ratio(rng.choices(pairs, k=len(pairs))) for _ in range(BOOTSTRAP_SAMPLES)]
        low, *_, high = statistics.quantiles(resampled, n=40)
        return cls(_ratio(pairs), low, high)

    def __format__(self, spec: str) -> str:
        value, low, high = (format(each, spec or ".3f") for each in self)
        return f"{value} ({low} to {high})"


def _ratio(pairs: list[tuple[float, float]]) -> float:
    numerator, denominator = map(sum, zip(*pairs, strict=True))
    return numerator / denominator
