"""`kvplug bench tier`."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote, urlsplit

import typer
from rich.console import Console
from rich.table import Table

from vllm_kvplug.cli.options import Json
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.sizes import format_size, parse_size

if TYPE_CHECKING:
    from vllm_kvplug.cli.bench.tier_speed import Speeds

_MAX_RECORD_BYTES = 1 << 30
_ROUNDS = 5


def bench_tier(
    url: Annotated[str, typer.Argument(metavar="URL", help="A tier, as in --storage.")],
    record_size: Annotated[str, typer.Option(metavar="SIZE", help="Of each record.")] = "4MiB",
    records: Annotated[int, typer.Option(min=1, max=65_536, help="In each round.")] = 64,
    as_json: Json = False,
) -> None:
    """Time a tier's put and get beside a plain file write and read of the same bytes.

    Both go through a private pool, checksums included. The records are removed afterwards,
    but a full tier evicts others to make room for them.

    With tcp:// or rdma:// both pools run here, beside plain sockets: give an address of this
    host to listen on, such as tcp://127.0.0.1:0.

    Example: kvplug bench tier lmcache+fs:///mnt/nvme/kv --record-size 20MiB
    """
    from vllm_kvplug.cli.bench.tier_speed import measure, pool_bytes
    from vllm_kvplug.config.urls import check_spec
    from vllm_kvplug.daemon.headroom import available_bytes

    check_spec(url)
    record_bytes, parts = parse_size(record_size), urlsplit(url)
    if not 0 < record_bytes <= _MAX_RECORD_BYTES:
        raise ConfigError(f"--record-size is from 1 byte to {format_size(_MAX_RECORD_BYTES)}")
    is_peer = parts.scheme in ("tcp", "rdma")
    needed_bytes = pool_bytes(record_bytes, records) * (2 if is_peer else 1)
    if needed_bytes > available_bytes() // 2:
        raise ConfigError(f"this needs {format_size(needed_bytes)} of memory: use fewer --records")
    if is_peer:
        _bench_peer(url, record_bytes, records, as_json)
        return
    folder = unquote(parts.path) if parts.scheme == "lmcache+fs" else tempfile.gettempdir()
    speeds = measure(url, Path(folder), record_bytes, records, _ROUNDS)
    if as_json:
        print(json.dumps(speeds._asdict(), indent=2))
    else:
        print(f"{speeds.tier}: {records:,} records of {format_size(record_bytes)}")
        Console().print(_table(speeds))


def _bench_peer(url: str, record_bytes: int, records: int, as_json: bool) -> None:
    from vllm_kvplug.cli.bench.peer_speed import measure

    speeds = measure(url, record_bytes, records, _ROUNDS)
    if as_json:
        print(json.dumps(speeds._asdict(), indent=2))
        return
    table = Table("", "tier", "beside", "ratio", box=None, pad_edge=False)
    one = f"{speeds.socket_gb_per_s:.2f} GB/s on one plain socket"
    four = f"{speeds.four_sockets_gb_per_s:.2f} GB/s on four"
    for step, ours, plain, ratio in (
        ("first get", speeds.first_get_gb_per_s, one, speeds.first_get_vs_socket),
        ("later gets", speeds.get_gb_per_s, one, speeds.get_vs_socket),
        ("later gets", speeds.get_gb_per_s, four, speeds.get_vs_four_sockets),
    ):
        table.add_row(step, f"{ours:.2f} GB/s", plain, f"{ratio:.2f}")
    print(f"{speeds.tier}: {records:,} records of {format_size(record_bytes)}")
    Console().print(table)


def _table(speeds: "Speeds") -> Table:
    table = Table("", "tier", "beside", "ratio", box=None, pad_edge=False)
    for step, ours, plain, ratio in (
        ("put", speeds.put_gb_per_s, speeds.file_write_gb_per_s, speeds.put_vs_file),
        ("get", speeds.get_gb_per_s, speeds.file_read_gb_per_s, speeds.get_vs_file),
    ):
        table.add_row(step, f"{ours:.2f} GB/s", f"{plain:.2f} GB/s in plain files", f"{ratio:.2f}")
    table.add_row(
        "load behind writes",
        f"{speeds.busy_load_seconds * 1000:.1f} ms",
        f"{speeds.idle_load_seconds * 1000:.1f} ms when idle",
        f"{speeds.busy_vs_idle:.2f}",
    )
    return table
