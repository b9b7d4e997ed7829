"""`kvplug ls`: what the pool holds, by model and tenant."""

import json

import msgspec
from rich.console import Console

from vllm_kvplug.cli.options import Config, Json, Socket
from vllm_kvplug.cli.selection import Model, Salt, TenantId, select, target_of
from vllm_kvplug.cli.terminal import printable, table
from vllm_kvplug.client.admin import list_pool
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.shm.listing import NamespaceStats
from vllm_kvplug.sizes import format_size

_HEADINGS = ("model", "tenant", "size", "pinned", "entries", "hits", "age", "idle")
_MAX_ROWS = 100


def ls(
    model: Model = None,
    salt: Salt = None,
    tenant: TenantId = None,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """List what the pool has in memory, by model and tenant.

    Example: kvplug ls --model Qwen/Qwen3.5-9B
    """
    target = target_of(model, salt, tenant)
    listing = list_pool(Settings.parse({"socket": socket, "config": config}).socket)
    namespaces = select(listing.namespaces, target)
    if as_json:
        print(json.dumps(msgspec.to_builtins({"contents": namespaces, "rules": listing.rules})))
        return
    if namespaces:
        rows = table(_HEADINGS, map(_row, namespaces[:_MAX_ROWS]), text_columns=2)
        # Never fold a tenant's id, which is there to be copied.
        Console(markup=False, emoji=False, highlight=False, width=1 << 12).print(rows)
    if (more := len(namespaces) - _MAX_ROWS) > 0:
        print(f"and {more:,} smaller ones, which --json lists")
    size = format_size(sum(each.size_bytes for each in namespaces))
    print(f"{size} in {sum(each.entries for each in namespaces):,} entries. Tiers are not listed.")


def _row(namespace: NamespaceStats) -> tuple[str, ...]:
    return (
        printable(namespace.model),
        namespace.tenant or "(no salt)",
        format_size(namespace.size_bytes),
        format_size(namespace.pinned_bytes),
        f"{namespace.entries:,}",
        f"{namespace.hits:,}",
        "?" if namespace.age_seconds is None else _duration(namespace.age_seconds),
        _duration(namespace.idle_seconds),
    )


def _duration(seconds: int) -> str:
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s} {unit}"
    return f"{seconds} s"
