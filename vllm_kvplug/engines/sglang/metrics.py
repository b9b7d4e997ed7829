"""Our counters on SGLang's /metrics, which `--enable-metrics` turns on."""

from typing import Any

from prometheus_client import Counter

_COUNTERS = {
    "shortfall_tokens": (
        "Prompt tokens that matched stored chunks, but had no state or window to resume from."
    ),
    "ignored_checkpoints": (
        "Values of kvplug_checkpoints that were malformed, out of range or too many."
    ),
}


class LinkerMetrics:
    """Counts nothing until `export` is called."""

    def __init__(self) -> None:
        self._counters: dict[str, Counter] = {}

    def export(self, collector: Any) -> None:
        """`collector` is the radix cache's, whose labels the counters share."""
        for name, text in _COUNTERS.items():
            # SGLang's server reads every process's values from files, so no registry is involved.
            counter = Counter(f"sglang:kvplug_{name}_total", text, collector.labels, registry=None)
            self._counters[name] = counter.labels(**collector.labels)

    def add(self, name: str, value: int) -> None:
        if self._counters:
            self._counters[name].inc(value)
