"""The connector's metrics, for vLLM's log line and `/metrics`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from vllm_kvplug.connector.jobs import JobResult
from vllm_kvplug.connector.request import RequestState
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit

_COUNTERS = {
    "hits": ("Requests resumed from kvplug.", ["tier", "kind"]),
    "hit_tokens": ("Tokens loaded from kvplug.", ["tier", "kind"]),
    "misses": ("Requests that loaded nothing from kvplug.", ["cause"]),
    "shortfall_tokens": ("Tokens in stored chunks, recomputed for want of a resume point.", []),
    "skipped_points": ("Resume points that were wanted and not stored.", ["kind", "cause"]),
    "hand_overs": ("Requests that a router split between prefill and decode.", ["outcome"]),
    "bytes": ("Bytes copied to and from the pool.", ["direction"]),
    "failures": ("Loads and stores that failed on a rank.", ["direction"]),
    "evictions": ("Chunks of this model that the pool evicted.", []),
}
_SECONDS = "seconds"
_BUCKETS_S = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


@dataclass
class ConnectorStats(KVConnectorStats):
    """`data` maps a metric's name and label values, joined by newlines, to its observations."""

    data: dict[str, Any] = field(default_factory=dict)

    def looked_up(self, state: RequestState, hit: Hit, load_tokens: int) -> None:
        self.add(state.lookup_seconds, _SECONDS, "lookup")
        if not load_tokens:
            self.add(1, "misses", _cause_of_miss(state, hit))

    def loaded(self, state: RequestState, failed: bool) -> None:
        hit = state.hit
        if failed or hit is None:
            self.add(1, "misses", "load_failed")
            return
        labels = hit.tier or "pool", str(hit.kind or "chunk")
        self.add(1, "hits", *labels)
        self.add(len(state.loaded), "hit_tokens", *labels)

    def began_prefill(self, state: RequestState, hit: Hit, start: int) -> None:
        """Call at a request's first prefill step, if the model needs resume points."""
        shortfall_tokens = hit.shortfall_tokens(state.prefill_tokens, start)
        if state.may_load and shortfall_tokens:
            self.add(shortfall_tokens, "shortfall_tokens")

    def skipped(self, kind: PointKind, cause: str, points: int = 1) -> None:
        if points:
            self.add(points, "skipped_points", kind, cause)

    def take(self) -> "ConnectorStats":
        """The observations since the last call."""
        taken, self.data = ConnectorStats(self.data), {}
        return taken

    def ran_jobs(self, results: Iterable[tuple[str, JobResult]]) -> None:
        for direction, result in results:
            if not result.ok:
                self.add(1, "failures", direction)
            elif result.size_bytes:
                self.add(result.size_bytes, "bytes", direction)
                self.add(result.seconds, _SECONDS, direction)

    def add(self, value: float, name: str, *labels: str) -> None:
        self.data.setdefault("\n".join((name, *labels)), []).append(value)

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        for key, values in other.data.items():
            self.data[key] = [*self.data.get(key, ()), *values]
        return self

    def reduce(self) -> dict[str, float]:
        line = {}
        for key, values in sorted(self.data.items()):
            name, *labels = key.split("\n")
            if name == _SECONDS:
                line[f"kvplug mean {labels[0]} ms"] = round(1000 * sum(values) / len(values), 2)
            else:
                line[" ".join(("kvplug", name, *labels))] = sum(values)
        return line


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._metrics = {
            name: self._counter_cls(
                name=f"vllm:kvplug_{name}", documentation=text, labelnames=self._labelnames + labels
            )
            for name, (text, labels) in _COUNTERS.items()
        }
        self._metrics[_SECONDS] = self._histogram_cls(
            name=f"vllm:kvplug_{_SECONDS}",
            documentation="Time that a lookup, load or store took.",
            labelnames=[*self._labelnames, "operation"],
            buckets=_BUCKETS_S,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, values in transfer_stats_data.items():
            name, *labels = key.split("\n")
            metric = self._metrics[name].labels(*self.per_engine_labelvalues[engine_idx], *labels)
            for value in values:
                (metric.observe if name == _SECONDS else metric.inc)(value)


def _cause_of_miss(state: RequestState, hit: Hit) -> str:
    if not state.may_load:
        return "not_allowed"
    if state.lookup_failed:
        return "pool_unavailable"
    if state.local_tokens:
        return "engine_had_it"
    return "no_resume_point" if hit.matched_tokens else "not_stored"
