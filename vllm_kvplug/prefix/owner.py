"""Whose request a lookup or a store is for. No key covers any of this."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from vllm_kvplug.prefix.keys import derive_key

TENANT_BYTES = 16
MAX_PIN_S = 3600

Tenant = Annotated[bytes, Meta(max_length=TENANT_BYTES)]
"""A hash of a `cache_salt`, so that no salt leaves its engine."""
NO_TENANT = b""


def tenant_of(salt: str | None) -> Tenant:
    return derive_key("tenant", salt)[:TENANT_BYTES] if salt else NO_TENANT


class Owner(Struct, frozen=True, array_like=True):
    tenant: Tenant = NO_TENANT
    arrived_at: float = math.inf
    """When the request reached its engine, in Unix time. After a later clear, it stores nothing."""


ANYONE = Owner()
