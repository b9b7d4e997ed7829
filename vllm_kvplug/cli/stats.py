"""`kvplug stats`: the pool's contents, hits and latencies."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from vllm_kvplug.cli.options import Config, Json, Socket
from vllm_kvplug.cli.terminal import printable
from vllm_kvplug.client.admin import read_stats
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.outcome import MEANINGS
from vllm_kvplug.shm.stats import Counters, PoolStats
from vllm_kvplug.sizes import format_size

_WATCH_INTERVAL_S = 1.0
_TERMS = (
    "An entry is a chunk of attention KV, or a resume point. A slot is one rank's part of one: "
    "reserved while it is written, and pinned while it is read. A lookup matches if its prompt "
    "starts with something stored. A hit is a load, named by where it ends."
)


def stats(
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every second; with --json, one line each.")
    ] = False,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Show the token hit rate, the causes of misses, and what the pool holds.

    Example: kvplug stats --watch
    """
    path = Settings.parse({"socket": socket, "config": config}).socket
    first, console = read_stats(path), Console()

    def show(reading: PoolStats | PoolError, *end: str) -> None:
        if as_json:
            print(_as_json(reading), flush=True)
        else:
            console.print(_render(reading), *end)

    if not watch:
        return show(first)
    with contextlib.suppress(KeyboardInterrupt):
        if as_json or not console.is_terminal:  # `Live` would give a pipe only the last reading.
            for reading in _readings(path):
                show(reading, "")
        with Live(_render(first), console=console, auto_refresh=False) as live:
            for reading in _readings(path):
                live.update(_render(reading), refresh=True)


def _readings(path: Path) -> Iterator[PoolStats | PoolError]:
    """Yields forever. While the pool is down, each reading is the error."""

    while True:
        try:
            yield read_stats(path)
        except PoolError as error:
            yield error
        time.sleep(_WATCH_INTERVAL_S)


def _as_json(reading: PoolStats | PoolError) -> str:

    if isinstance(reading, PoolError):
        return json.dumps({"error": str(reading)})
    return json.dumps(msgspec.to_builtins(reading) | {"advice": reading.counters.advice()})


def _render(reading: PoolStats | PoolError) -> RenderableType:

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    rows = [("error", str(reading))] if isinstance(reading, PoolError) else _rows(reading)
    for name, text in rows:
        table.add_row(name, Text(printable(text)))  # Users choose names, so no markup.
    return table


def _rows(stats: PoolStats) -> Iterator[tuple[str, str]]:
    counters = stats.counters
    used, size = format_size(stats.used_bytes), format_size(stats.size_bytes)
    yield from _hit_rate(counters)
    if engines := stats.private_engines:
        yield "private", f"{engines:,} engines share nothing: their logs say why"
    yield "pool", f"pid {stats.pid}, up {stats.uptime_seconds:,.0f} s, {stats.clients:,} clients"
    yield "memory", f"{used} of {size} in {stats.entries:,} entries"
    yield "slots", f"{stats.reserved_slots:,} reserved, {stats.pinned_slots:,} pinned"
    yield "lookups", f"{counters.lookups:,}, of which {counters.lookups_matched:,} matched"
    yield "hits", f"{sum(counters.hits.values()):,} ({_figures(counters.hits.items())})"
    loaded, stored = format_size(counters.loaded_bytes), format_size(counters.stored_bytes)
    yield "loaded", f"{loaded}, {counters.hit_tokens:,} tokens; {counters.lost_loads:,} loads lost"
    yield "stored", f"{stored}; {counters.stores_cut_short:,} stores did not fit"
    yield "evicted", f"{format_size(counters.evicted_bytes)} in {counters.evictions:,} entries"
    removed = {
        "cleared": counters.cleared_entries,
        "past the ttl": counters.expired_entries,
        "evicted for a quota": counters.quota_evictions,
    }
    if any(removed.values()):
        yield "removed", f"entries: {_figures(removed.items())}"
    if counters.refused_pins:
        yield "refused", f"{counters.refused_pins:,} pins, for want of pin_budget"
    if counters.refused_requests:
        yield "refused", f"{counters.refused_requests:,} requests"
    for request, latency in sorted(stats.latencies.items()):
        mean_ms, max_ms = 1000 * latency.total_seconds / latency.count, 1000 * latency.max_seconds
        yield "latency", f"{request}: mean {mean_ms:,.2f} ms, longest {max_ms:,.2f} ms"
    for model in stats.models:
        if model.entries:
            chunks = f"chunks of {model.chunk_tokens:,} tokens"
            yield "model", f"{model.model}: {model.entries:,} entries, {chunks}"
    for tier, figures in stats.tiers.items():
        yield "tier", f"{tier}: {_figures(figures.items())}"
    if advice := counters.advice():
        yield "advice", advice
    yield "terms", _TERMS


def _hit_rate(counters: Counters) -> Iterator[tuple[str, str]]:
    if not (total := counters.prompt_tokens):
        yield "token hit rate", "no engine has reported a request yet"
        return
    engine, loaded = counters.engine_tokens / total, counters.loaded_tokens / total
    sources = f"{loaded:.1%} loaded from kvplug, {engine:.1%} in the engines' own caches"
    yield "token hit rate", f"{engine + loaded:.1%} of {total:,} prompt tokens: {sources}"
    for cause, tokens in sorted(counters.computed_tokens.items(), key=lambda item: -item[1]):
        if tokens:
            yield "computed", f"{tokens / total:.1%} {cause}: {MEANINGS.get(cause, '')}"


def _figures(figures: Iterable[tuple[str, float]]) -> str:
    return ", ".join(
        f"{name.removesuffix('_bytes').replace('_', ' ')} "
        + (format_size(value) if name.endswith("_bytes") else f"{round(value, 3):,}")
        for name, value in figures
    )
