"""`kvplug bench tier`."""

import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated
from urllib.parse import unquote, urlsplit

import typer
from rich.console import Console

from vllm_kvplug.cli.options import Json
from vllm_kvplug.cli.terminal import table
from vllm_kvplug.config.urls import check_spec
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.sizes import format_size, parse_size

_MAX_RECORD_BYTES = 1 << 30
_ROUNDS = 5

# By the JSON field of a ratio: the timed step, and the step that is its baseline.
_TIER_RATIOS = {
    "put_vs_file": ("put", "file_write"),
    "get_vs_file": ("get", "file_read"),
    "busy_vs_idle": ("busy_load", "idle_load"),
}
_PEER_RATIOS = {
    "first_get_vs_socket": ("first_get", "socket"),
    "get_vs_socket": ("get", "socket"),
    "get_vs_four_sockets": ("get", "four_sockets"),
}
_LATENCY_STEPS = ("busy_load", "idle_load")
"""Loads of a quarter of the records, with and without writes queued. Reported as times."""


def bench_tier(
    url: Annotated[str, typer.Argument(metavar="URL", help="A tier, as in --storage.")],
    record_size: Annotated[str, typer.Option(metavar="SIZE", help="Bytes per record.")] = "4MiB",
    records: Annotated[int, typer.Option(min=1, max=65_536, help="Records per round.")] = 64,
    as_json: Json = False,
) -> None:
    """Time a tier's put and get, relative to writing and reading the same bytes as plain files.

    Put and get go through a private pool, checksums included. The records are removed afterwards,
    but a full tier evicts others to make room for them. A busy load runs while writes are queued.

    With tcp:// or rdma:// both pools run here, and the baseline is plain sockets. Give an address
    of this host to listen on, such as tcp://127.0.0.1:0.

    Example: kvplug bench tier lmcache+fs:///mnt/nvme/kv --record-size 20MiB
    """
    from vllm_kvplug.cli.bench import peer_speed, private_pool, tier_speed
    from vllm_kvplug.daemon.headroom import available_bytes

    check_spec(url)
    record_bytes, parts = parse_size(record_size), urlsplit(url)
    if not 0 < record_bytes <= _MAX_RECORD_BYTES:
        raise ConfigError(f"--record-size is from 1 byte to {format_size(_MAX_RECORD_BYTES)}")
    is_peer = parts.scheme in ("tcp", "rdma")
    needed_bytes = private_pool.pool_bytes(record_bytes, records) * (2 if is_peer else 1)
    if needed_bytes > available_bytes() // 2:
        raise ConfigError(f"this needs {format_size(needed_bytes)} of memory: use fewer --records")
    if is_peer:
        name, rounds = url, peer_speed.time_rounds(url, record_bytes, records, _ROUNDS)
    else:
        folder = unquote(parts.path) if parts.scheme == "lmcache+fs" else tempfile.gettempdir()
        name, rounds = tier_speed.time_rounds(url, Path(folder), record_bytes, records, _ROUNDS)

    fields: dict[str, object] = {"tier": name, "record_bytes": record_bytes, "records": records}
    cells, rows = {}, []
    for step in rounds[0]:
        seconds = median(each[step] for each in rounds)
        if step in _LATENCY_STEPS:
            fields[f"{step}_seconds"], figure = seconds, f"{seconds * 1000:.1f} ms"
        else:
            speed = record_bytes * records / 1e9 / seconds
            fields[f"{step}_gb_per_s"], figure = speed, f"{speed:.2f} GB/s"
        cells[step] = step.replace("_", " "), figure
    for field, (step, baseline) in (_PEER_RATIOS if is_peer else _TIER_RATIOS).items():
        # Within each round, so that a noisy moment slows both sides.
        above, below = (step, baseline) if step in _LATENCY_STEPS else (baseline, step)
        fields[field] = ratio = median(each[above] / each[below] for each in rounds)
        rows.append((*cells[step], *cells[baseline], f"{ratio:.2f}"))
    if as_json:
        print(json.dumps(fields, indent=2))
    else:
        print(f"{name}: {records:,} records of {format_size(record_bytes)}")
        Console().print(table(("step", "", "baseline", "", "ratio"), rows))
