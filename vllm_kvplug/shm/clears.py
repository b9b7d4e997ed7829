"""When each model and tenant was last cleared. Its bytes are a stored format: see docs/formats.md.

Two logs merge by keeping the later time for each target. So pools can swap theirs in any order,
any number of times, and end up equal.
"""

import struct
from collections.abc import Mapping
from typing import NamedTuple, Self

from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.prefix.owner import Tenant

MAX_TARGETS = 1024
_ANY = bytes(8)
"""The half of a digest that stands for every model, or for every tenant."""
_ROW = struct.Struct("<16sQ")
MAX_LOG_BYTES = MAX_TARGETS * _ROW.size


class Target(NamedTuple):
    """What a clear removes. None stands for every model, or for every tenant."""

    model: str | None = None
    tenant: Tenant | None = None

    @property
    def digest(self) -> bytes:
        halves = self.model, None if self.tenant is None else self.tenant.hex()
        return b"".join(_ANY if x is None else derive_key("clear", x)[: len(_ANY)] for x in halves)

    def __str__(self) -> str:
        model = "every model" if self.model is None else f"model {self.model!r}"
        return model if self.tenant is None else f"tenant {self.tenant.hex()} of {model}"


EVERYTHING = Target()


class ClearLog:
    """Immutable. It maps the digests of targets to Unix times in nanoseconds."""

    def __init__(self, times_ns: Mapping[bytes, int] | None = None) -> None:
        times_ns, everything = dict(times_ns or {}), _ANY + _ANY
        if len(times_ns) > MAX_TARGETS:  # Only a merge can overflow. Forgetting would be unsafe.
            times_ns = {everything: max(times_ns.values()) + 1}
        floor_ns = times_ns.get(everything, 0)
        self._times_ns = {
            target: at for target, at in times_ns.items() if at > floor_ns or target == everything
        }

    def __len__(self) -> int:
        return len(self._times_ns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClearLog) and self._times_ns == other._times_ns

    def __or__(self, other: "ClearLog") -> "ClearLog":
        rows = sorted([*self._times_ns.items(), *other._times_ns.items()])
        return ClearLog(dict(rows))

    def has_room_for(self, target: Target) -> bool:
        return len(self) < MAX_TARGETS or target == EVERYTHING or target.digest in self._times_ns

    def plus(self, target: Target, now_ns: int) -> "ClearLog":
        """The new clear is the latest, even if the clock has gone back."""
        latest_ns = max(self._times_ns.values(), default=0)
        return ClearLog(self._times_ns | {target.digest: max(now_ns, latest_ns + 1)})

    def cleared_at_ns(self, digest: bytes) -> int:
        """The time of the last clear that covered the target with this digest, or 0."""
        if not self._times_ns:
            return 0
        model, tenant = digest[: len(_ANY)], digest[len(_ANY) :]
        return max(self._times_ns.get(m + t, 0) for m in (_ANY, model) for t in (_ANY, tenant))

    def encode(self) -> bytes:
        return b"".join(_ROW.pack(*row) for row in sorted(self._times_ns.items()))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Rows of zeros are padding. Raises `ValueError` for a partial row."""
        if len(data) % _ROW.size:
            raise ValueError("a log of clears is cut short")
        return cls({target: at for target, at in _ROW.iter_unpack(data) if at})
