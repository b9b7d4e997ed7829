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
from vllm_kvplug.shm.stats import PoolStats
from vllm_kvplug.sizes import format_size

_WATCH_INTERVAL_S = 1.0


def stats(
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every second; with --json, one line each.")
    ] = False,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Show what the pool holds, and its hits, evictions and latencies.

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
    yield "pool", f"pid {stats.pid}, up {stats.uptime_seconds:,.0f} s, {stats.clients:,} clients"
    yield "memory", f"{used} of {size} in {stats.entries:,} entries"
    yield "slots", f"{stats.reserved_slots:,} reserved, {stats.pinned_slots:,} pinned"
    yield "lookups", f"{counters.lookups:,}, of which {counters.lookups_matched:,} matched"
    yield "hits", f"{sum(counters.hits.values()):,} ({_figures(counters.hits.items())})"
    loaded, stored = format_size(counters.loaded_bytes), format_size(counters.stored_bytes)
    yield "loaded", f"{loaded}, {counters.hit_tokens:,} tokens; {counters.lost_loads:,} loads lost"
    yield "stored", f"{stored}; {counters.stores_cut_short:,} stores did not fit"
    yield "evicted", f"{format_size(counters.evicted_bytes)} in {counters.evictions:,} entries"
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


def _figures(figures: Iterable[tuple[str, float]]) -> str:
    return ", ".join(
        f"{name.removesuffix('_bytes').replace('_', ' ')} "
        + (format_size(value) if name.endswith("_bytes") else f"{round(value, 3):,}")
        for name, value in figures
    )
