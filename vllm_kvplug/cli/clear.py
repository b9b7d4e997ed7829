"""`kvplug clear`: remove a model, a tenant or everything from the pool and its tiers."""

import json
from typing import Annotated

import msgspec
import typer

from vllm_kvplug.cli.options import Config, Json, Socket
from vllm_kvplug.cli.selection import Model, Salt, TenantId, select, target_of
from vllm_kvplug.cli.terminal import printable
from vllm_kvplug.client.admin import clear_pool, list_pool
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.rpc.protocol import Listing
from vllm_kvplug.shm.clears import EVERYTHING, Target
from vllm_kvplug.shm.listing import TierClearance
from vllm_kvplug.sizes import format_size


def clear(
    everything: Annotated[bool, typer.Option("--all", help="Every model and tenant.")] = False,
    model: Model = None,
    salt: Salt = None,
    tenant: TenantId = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Remove cached KV from the pool, its tiers and its peers. Engines keep running.

    Example: kvplug clear --salt team-a --yes
    """
    target = target_of(model, salt, tenant)
    if everything != (target == EVERYTHING):
        raise ConfigError("give either --all, or --model, a tenant, or both")
    path = Settings.parse({"socket": socket, "config": config}).socket
    listing = list_pool(path)
    _check_model(listing, target)
    if not yes:
        size = format_size(sum(each.size_bytes for each in select(listing.namespaces, target)))
        reach = ", and from every tier and pool that this one shares with" * listing.shares
        question = f"Clear {target} from this pool ({size}){reach}?"
        typer.confirm(printable(question), abort=True, err=True)
    cleared = clear_pool(path, target)
    if as_json:
        print(json.dumps(msgspec.to_builtins(msgspec.structs.asdict(cleared))))
    else:
        size = format_size(cleared.size_bytes)
        print(printable(f"Cleared {target}: {size} in {cleared.entries:,} entries from memory."))
        for tier in cleared.tiers:
            print(printable(f"{tier.tier}: {_describe(tier)}."))
        print("Engines keep their own prefix caches.")
    raise typer.Exit(any(tier.error for tier in cleared.tiers))


def _check_model(listing: Listing, target: Target) -> None:
    """A misspelled name must not look like a clear. But a tier may hold models that are gone."""
    if target.model is not None and target.model not in listing.models:
        known = ", ".join(map(repr, listing.models)) or "none"
        message = f"the pool knows no model {target.model!r}; it knows {known}"
        if not listing.shares:
            raise ConfigError(message)
        typer.echo(printable(f"kvplug: {message}. Its tiers or peers may have it."), err=True)


def _describe(tier: TierClearance) -> str:
    if not tier.is_recorded:
        return (
            f"NOT told ({tier.error}). This pool serves none of it and keeps trying, but until "
            "then other pools may"
        )
    if tier.is_peer:
        return "told, and it clears its own memory and tiers"
    if tier.error:
        return f"unreachable now, but the bytes were NOT all deleted ({tier.error})"
    if tier.deleted_records is None:
        return (
            "unreachable now. It cannot be listed, so only the records of entries that were in "
            "memory were deleted; the other bytes stay until it evicts them"
        )
    return f"deleted {tier.deleted_records:,} records"
