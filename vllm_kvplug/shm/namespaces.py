"""A namespace is one tenant of one model: the unit that is listed, cleared and charged."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from vllm_kvplug.prefix.owner import Tenant
from vllm_kvplug.shm.clears import ClearLog


class Generation(NamedTuple):
    """Goes into the names of a namespace's records, so that a clear leaves the old ones behind.

    Engines never see it: their keys, and so the pool's index, stay the same.
    """

    cleared_at_ns: int = 0
    is_timed: bool = False
    """Whether records say when they were computed, as they must under a `ttl`."""


FIRST_GENERATION = Generation()
"""Its records have the names and headers of the first release."""


class Namespace(Struct, eq=False, gc=False):
    """A chain lies wholly in the namespace of its first chunk. A clear replaces the object."""

    model: str
    tenant: Tenant
    generation: Generation
    entries: int = 0
    size_bytes: int = 0
    hits: int = 0
    hit_tokens: int = 0
    used_at: int = 0
    """The last store or hit, in Unix time."""


class Namespaces:
    """Those that have entries in memory."""

    def __init__(self, is_timed: bool) -> None:
        self.clears = ClearLog()
        self._is_timed = is_timed
        self._by_name: dict[tuple[str, Tenant], Namespace] = {}

    def __iter__(self) -> Iterator[Namespace]:
        return iter(self._by_name.values())

    def of(self, model: str, tenant: Tenant) -> Namespace:
        """A new one is kept only once it is charged."""
        known = self._by_name.get((model, tenant))
        return known or Namespace(model, tenant, self._generation(model, tenant))

    def charge(self, namespace: Namespace, entries: int, size_bytes: int) -> None:
        """Count entries that were added, or with negative numbers removed."""
        if not namespace.entries:
            self._by_name[namespace.model, namespace.tenant] = namespace
        namespace.entries += entries
        namespace.size_bytes += size_bytes
        if not namespace.entries:
            del self._by_name[namespace.model, namespace.tenant]

    def outdated(self) -> set[Namespace]:
        """Those that `clears` has cleared since they were made."""
        return {n for n in self if n.generation != self._generation(n.model, n.tenant)}

    def _generation(self, model: str, tenant: Tenant) -> Generation:
        return Generation(self.clears.cleared_at_ns(model, tenant), self._is_timed)
