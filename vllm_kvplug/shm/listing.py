"""What `kvplug ls` and `kvplug clear` are told. The field names are those of their `--json`."""

from collections import Counter

from msgspec import Struct

from vllm_kvplug.shm.namespaces import Namespace
from vllm_kvplug.shm.pool import Pool


class NamespaceStats(Struct):
    model: str
    tenant: str | None
    """A hash of the `cache_salt` in hexadecimal. None for requests that had no salt."""
    size_bytes: int
    pinned_bytes: int
    entries: int
    hits: int
    hit_tokens: int
    age_seconds: int | None
    """Since its oldest chain was computed. None if only records that do not say so were loaded."""
    idle_seconds: int
    """Since its last store or hit."""


def list_namespaces(pool: Pool) -> list[NamespaceStats]:
    """The largest first."""
    now, pinned_bytes, oldest = pool.now(), Counter[Namespace](), dict[Namespace, int]()
    for entry in pool.retention.pinned_until:
        pinned_bytes[entry.namespace] += entry.size_bytes
    for first in (entry for tree in pool.trees.values() for entry in tree.first_entries()):
        if first.stored_at:
            oldest[first.namespace] = min(first.stored_at, oldest.get(first.namespace, now))
    return [
        NamespaceStats(
            model=each.model,
            tenant=each.tenant.hex() or None,
            size_bytes=each.size_bytes,
            pinned_bytes=pinned_bytes[each],
            entries=each.entries,
            hits=each.hits,
            hit_tokens=each.hit_tokens,
            age_seconds=now - oldest[each] if each in oldest else None,
            idle_seconds=now - each.used_at,
        )
        for each in sorted(pool.namespaces, key=lambda each: -each.size_bytes)
    ]


class TierClearance(Struct):
    """What a clear did to one tier."""

    tier: str
    is_recorded: bool
    """Whether the tier or peer now has the clear, so that the other pools which use it learn."""
    deleted_records: int | None = None
    """How many a scan of the tier deleted. None if the tier was not scanned."""
    error: str | None = None
    is_peer: bool = False
