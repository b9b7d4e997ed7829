"""Caps on the memory of each model and each tenant. At its cap, one evicts its own LRU leaves."""

import heapq
import itertools
from dataclasses import dataclass, field

from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.namespaces import Namespace


@dataclass(slots=True)
class _Account:
    limit_bytes: float
    used_bytes: int = 0
    entries: int = 0
    leaves: list[tuple[float, int, Entry]] = field(default_factory=list)
    """A heap by last use. Like the policy's, it is checked only when it is popped."""


class Quotas:
    """A tenant's cap covers all its models. Requests with no salt are no tenant's."""

    def __init__(self, model_bytes: float | None, tenant_bytes: float | None) -> None:
        self._model_bytes, self._tenant_bytes = model_bytes, tenant_bytes
        self._accounts: dict[str | bytes, _Account] = {}
        self._order = itertools.count()

    def charge(self, namespace: Namespace, entries: int, size_bytes: int) -> None:
        for name, limit_bytes in self._limits(namespace):
            account = self._accounts.setdefault(name, _Account(limit_bytes))
            account.entries += entries
            account.used_bytes += size_bytes
            if not account.entries:
                del self._accounts[name]

    def offer(self, leaf: Entry) -> None:
        for name, _ in self._limits(leaf.namespace):
            account = self._accounts[name]
            heapq.heappush(account.leaves, (leaf.priority, next(self._order), leaf))
            if len(account.leaves) > 2 * account.entries:
                live = {item[2]: item for item in account.leaves if item[2].evictable}
                account.leaves = sorted(live.values())

    def has_room(self, namespace: Namespace, size_bytes: int) -> bool:
        return not self._exceeded(namespace, size_bytes)

    def pop(self, namespace: Namespace, size_bytes: int) -> Entry | None:
        """A leaf to evict, when there is no room for `size_bytes`. None if that cannot help."""
        account = self._exceeded(namespace, size_bytes)[0]
        while account.leaves and size_bytes <= account.limit_bytes:
            priority, order, leaf = heapq.heappop(account.leaves)
            if leaf.evictable:
                if priority == leaf.priority:
                    return leaf
                heapq.heappush(account.leaves, (leaf.priority, order, leaf))
        return None

    def _exceeded(self, namespace: Namespace, size_bytes: int) -> list[_Account]:
        limits = self._limits(namespace)
        accounts = (self._accounts.get(name) or _Account(limit) for name, limit in limits)
        return [each for each in accounts if each.used_bytes + size_bytes > each.limit_bytes]

    def _limits(self, namespace: Namespace) -> list[tuple[str | bytes, float]]:
        """The tenant's comes first, so that it pays before the model's other tenants do."""
        limits: list[tuple[str | bytes, float]] = []
        if namespace.tenant and self._tenant_bytes:
            limits.append((namespace.tenant, self._tenant_bytes))
        if self._model_bytes:
            limits.append((namespace.model, self._model_bytes))
        return limits
