"""The pool's Prometheus endpoint."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.core import SummaryMetricFamily as Summary
from prometheus_client.registry import Collector

from vllm_kvplug.config.address import Address
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.shm.stats import PoolStats

_GAUGES = {
    "size_bytes": "The pool's size.",
    "used_bytes": "Bytes that entries take.",
    "entries": "Chunks and resume points.",
    "reserved_slots": "Slots being written.",
    "pinned_slots": "Slots being read.",
    "hand_over_leases": "Prefills that are held for a decode engine.",
    "clients": "Connections from engines.",
    "private_engines": "Engines that share no cache with any other, or with a later run.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, as engines report them.",
    "engine_tokens": "Prompt tokens found in an engine's own prefix cache.",
    "loaded_tokens": "Prompt tokens loaded from the pool.",
    "lookups": "Lookups.",
    "lookups_matched": "Lookups that found a chunk or a resume point on their chain.",
    "hit_tokens": "Tokens loaded.",
    "lost_loads": "Loads whose entries were evicted after their lookup.",
    "stored_entries": "Chunks and resume points that became resident.",
    "stored_bytes": "Bytes committed.",
    "loaded_bytes": "Bytes pinned for reading.",
    "evictions": "Entries evicted.",
    "evicted_bytes": "Bytes evicted.",
    "stores_cut_short": "Stores of which some part did not fit.",
    "hand_overs_expired": "Hand-over leases that no decode engine ended in time.",
    "hand_overs_over_budget": "Hand-overs that got no lease, because too much was held.",
    "refused_requests": "Requests that were malformed or past a limit.",
    "cleared_entries": "Entries that a clear removed from memory.",
    "expired_entries": "Entries that the ttl removed from memory.",
    "quota_evictions": "Evictions that kept a model or a tenant within its quota.",
    "refused_pins": "Timed pins that pin_budget had no room for.",
}
_TIER_GAUGES = ("up", "pending_writes")
"""A tier's other figures are totals."""


@contextlib.asynccontextmanager
async def serve_metrics(address: str, read_stats: Callable[[], PoolStats]) -> AsyncIterator[None]:
    """Serve from other threads. `read_stats` is called on the running loop."""
    registry = CollectorRegistry()
    registry.register(_PoolCollector(asyncio.get_running_loop(), read_stats))
    host, port = Address.parse(address)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"metrics: cannot listen on {address}: {error}") from None
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _PoolCollector(Collector):
    def __init__(self, loop: asyncio.AbstractEventLoop, read_stats: Callable[[], PoolStats]):
        self._loop = loop
        self._read_stats = read_stats

    def collect(self) -> list[Metric]:
        async def read() -> list[Metric]:
            return list(metrics_of(self._read_stats()))

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(timeout=10)


def metrics_of(stats: PoolStats) -> Iterator[Metric]:
    for name, meaning in _GAUGES.items():
        yield Gauge(f"kvplug_pool_{name}", meaning, getattr(stats, name))
    for name, meaning in _COUNTERS.items():
        yield Counter(f"kvplug_pool_{name}", meaning, getattr(stats.counters, name))
    advised = stats.counters.advice() is not None
    yield Gauge("kvplug_pool_never_hits", "1 if it stores but never hits.", advised)

    hits = Counter("kvplug_pool_hits", "Loads, by what they end at.", labels=["kind"])
    for kind, count in stats.counters.hits.items():
        hits.add_metric([kind], count)
    yield hits

    computed = Counter("kvplug_pool_computed_tokens", "Prompt tokens computed.", labels=["cause"])
    for cause, tokens in stats.counters.computed_tokens.items():
        computed.add_metric([cause], tokens)
    yield computed

    seconds = Summary("kvplug_pool_request_seconds", "Time to answer.", labels=["request"])
    for request, latency in stats.latencies.items():
        seconds.add_metric([request], latency.count, latency.total_seconds)
    yield seconds

    entries = Gauge("kvplug_pool_model_entries", "Entries, by model.", labels=["model"])
    by_model: defaultdict[str, int] = defaultdict(int)
    for model in stats.models:
        by_model[model.model] += model.entries
    for name, count in by_model.items():
        entries.add_metric([name], count)
    yield entries

    for figure in next(iter(stats.tiers.values()), ()):
        family = Gauge if figure in _TIER_GAUGES else Counter
        metric = family(f"kvplug_tier_{figure}", f"A tier's {figure}.", labels=["tier"])
        for tier, figures in stats.tiers.items():
            metric.add_metric([tier], figures[figure])
        yield metric
