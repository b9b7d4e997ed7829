"""The options by which `ls` and `clear` choose models and tenants."""

import re
from collections.abc import Iterable
from typing import Annotated

import typer

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.prefix.entries import MAX_MODEL_CHARACTERS
from vllm_kvplug.prefix.owner import TENANT_BYTES, tenant_of
from vllm_kvplug.shm.clears import Target
from vllm_kvplug.shm.listing import NamespaceStats

Model = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="A model, by its served name.")
]
Salt = Annotated[
    str | None, typer.Option("--salt", metavar="SALT", help="A tenant, by its cache_salt.")
]
TenantId = Annotated[
    str | None,
    typer.Option("--tenant", metavar="ID", help="A tenant, by the id that `kvplug ls` shows."),
]


def target_of(model: str | None, salt: str | None, tenant: str | None) -> Target:
    """An empty value is refused, since it is usually a shell variable that was not set."""
    if "" in (model, salt, tenant):
        raise ConfigError("--model, --salt and --tenant cannot be empty")
    if model and (len(model) > MAX_MODEL_CHARACTERS or re.search("[\ud800-\udfff]", model)):
        raise ConfigError(f"--model takes UTF-8 text of up to {MAX_MODEL_CHARACTERS:,} characters")
    if tenant is None:
        return Target(model, tenant_of(salt) if salt else None)
    if salt:
        raise ConfigError("give --salt or --tenant, not both")
    if not re.fullmatch("[0-9a-fA-F]" * 2 * TENANT_BYTES, tenant):
        raise ConfigError(f"--tenant takes the {2 * TENANT_BYTES} digits that `kvplug ls` shows")
    return Target(model, bytes.fromhex(tenant))


def select(namespaces: Iterable[NamespaceStats], target: Target) -> list[NamespaceStats]:
    tenant = target.tenant and target.tenant.hex()
    return [n for n in namespaces if target.model in (None, n.model) and tenant in (None, n.tenant)]
