"""How every benchmark reports a figure: the median, with the lowest and highest round."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple


class Spread(NamedTuple):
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
