"""A namespace is one tenant of one model: the unit that is listed, cleared and charged."""

from collections.abc import Iterator

from msgspec import Struct

from vllm_kvplug.prefix.owner import Tenant
from vllm_kvplug.shm.clears import ClearLog, Target


class Namespace(Struct, eq=False, gc=False):
    """A chain lies wholly in the namespace of its first chunk. A clear replaces the object."""

    model: str
    tenant: Tenant
    digest: bytes
    """Stands for the model and the tenant, in the log of clears and in records."""
    cleared_at_ns: int
    """Its last clear, or 0. Its records carry this, so those from before a clear can be told."""
    entries: int = 0
    size_bytes: int = 0
    hits: int = 0
    hit_tokens: int = 0
    used_at: int = 0
    """The last store or hit, in Unix time."""


class Namespaces:
    """Those that have entries in memory."""

    def __init__(self) -> None:
        self.clears = ClearLog()
        self._by_name: dict[tuple[str, Tenant], Namespace] = {}

    def __iter__(self) -> Iterator[Namespace]:
        return iter(self._by_name.values())

    def of(self, model: str, tenant: Tenant) -> Namespace:
        """A new one is kept only once it is charged."""
        if known := self._by_name.get((model, tenant)):
            return known
        digest = Target(model, tenant).digest
        return Namespace(model, tenant, digest, self.clears.cleared_at_ns(digest))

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
        return {n for n in self if n.cleared_at_ns != self.clears.cleared_at_ns(n.digest)}
