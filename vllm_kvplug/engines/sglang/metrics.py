"""Our counters on SGLang's /metrics, which `--enable-metrics` turns on."""

from typing import Any

from prometheus_client import Counter


class Metrics:
    """`collector` is the radix cache's, whose labels these share. With None, nothing is counted."""

    def __init__(self, collector: Any) -> None:
        self._shortfall = _counter(
            collector,
            "sglang:kvplug_shortfall_tokens_total",
            "Prompt tokens that matched stored chunks, but had no state or window to resume from.",
        )
        self._ignored_checkpoints = _counter(
            collector,
            "sglang:kvplug_ignored_checkpoints_total",
            "Values of kvplug_checkpoints that were malformed, out of range or too many.",
        )

    def count_shortfall(self, tokens: int) -> None:
        if self._shortfall is not None:
            self._shortfall.inc(tokens)

    def count_ignored_checkpoints(self, values: int) -> None:
        if self._ignored_checkpoints is not None:
            self._ignored_checkpoints.inc(values)


def _counter(collector: Any, name: str, documentation: str) -> Counter | None:
    if collector is None:
        return None
    # SGLang's server reads every process's values from files, so no registry is involved.
    counter = Counter(name, documentation, list(collector.labels), registry=None)
    return counter.labels(**collector.labels)
