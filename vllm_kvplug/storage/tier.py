"""The interface of a storage tier: put, get and exists on immutable records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from vllm_kvplug.prefix.keys import Key, derive_key


class Memory(Protocol):
    """The pool's memory: a memfd, and this process's mapping of it."""

    view: memoryview
    address: int
    size_bytes: int

    @property
    def fd(self) -> int: ...


class RecordId(NamedTuple):
    """One part of one chunk or resume point, or a marker."""

    key: Key
    label: str


PROBE = RecordId(derive_key("probe"), "")
"""Never stored. Asking for it shows whether a tier answers."""


class Origin(NamedTuple):
    """Whose a record is, and how old. The first release's records have all zeros."""

    namespace: bytes = bytes(16)
    """The digest of a model and a tenant."""
    cleared_at_ns: int = 0
    """The last clear of that namespace that the writer knew of."""
    stored_at: int = 0
    """When an engine stored it, in Unix time."""


UNKNOWN_ORIGIN = Origin()


class Record(Struct, frozen=True, gc=False):
    """A record's place in the pool's memory: its header, then its payload."""

    id: RecordId
    extents: tuple[tuple[int, int], ...]
    """Offsets and lengths in bytes. Each starts on a page, and all but the last end on one."""
    origin: Origin = UNKNOWN_ORIGIN
    """That of the entry in this pool. A record that is read brings its own."""

    @property
    def size_bytes(self) -> int:
        size_bytes = 0
        for _, length in self.extents:  # Several times faster than `sum`, and called per record.
            size_bytes += length
        return size_bytes


def in_groups(records: Iterable[Record], min_bytes: int) -> Iterator[list[Record]]:
    """Consecutive records that add up to at least `min_bytes`, and then the rest."""
    group, group_bytes = [], 0
    for record in records:
        group.append(record)
        group_bytes += record.size_bytes
        if group_bytes >= min_bytes:
            yield group
            group, group_bytes = [], 0
    if group:
        yield group


def views_of(view: memoryview, records: Iterable[Record]) -> list[memoryview]:
    """The records' bytes, in order. `view` is all of the pool's memory."""
    return [view[at : at + length] for record in records for at, length in record.extents]


class Tier(ABC):
    """Somewhere that records are kept.

    A tier only moves bytes: its caller writes and checks headers. Methods block,
    may be called from several threads at once, and raise `TierError` when the tier as a whole
    is failing. They should give up after about `timeout_s`, but **must not return or raise
    while the transport can still touch a record's memory**: the caller keeps a slot out of use
    for as long as the call lasts, and stops waiting for it on its own.
    """

    name: str
    """For logs and metrics, so it holds no credentials."""
    writable: bool = True
    refusal: str = "it gave no reason"
    """Why the last `put` that returned a False did so, for the log."""

    @abstractmethod
    def exists(self, ids: Sequence[RecordId], timeout_s: float) -> list[bool]:
        """Which records the tier claims to have."""

    @abstractmethod
    def get(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        """Read into each record's memory. False for one that is absent or could not be read.

        One that is stored with another size should be True, and spoiled (see `record.spoil`), so
        that the caller finds it damaged and has it removed.
        """

    def get_each(self, records: Sequence[Record], timeout_s: float) -> Iterator[bool]:
        """`get`, for a caller that checks each record as its result comes.

        Override it where results can come early: a record that is still in the CPU's cache is
        hashed several times faster. An error voids the results before it.
        """
        return iter(self.get(records, timeout_s))

    @abstractmethod
    def put(self, records: Sequence[Record], timeout_s: float) -> list[bool]:
        """Write from each record's memory. False for one that the tier did not take."""

    @abstractmethod
    def discard(self, ids: Sequence[RecordId], timeout_s: float) -> None:
        """Remove records, so that they can be written again. Absent ones are no error."""

    def delete_where(self, is_unwanted: Callable[[bytes], bool]) -> int | None:
        """Scan the tier, and remove each object whose first `HEADER_BYTES` are unwanted.

        Returns how many, or None if the tier cannot be listed. It may take as long as it needs.
        """
        return None

    def swap_clears(self, log: bytes, timeout_s: float) -> bytes:
        """Give a peer our log of clears, and return its own. A writable tier is never asked."""
        return b""

    def swap_directory(self, model: Key, encoded: bytes, timeout_s: float) -> bytes:
        """The same for one model's directory of deployments."""
        return b""

    def end_hand_over(self, key: Key, timeout_s: float) -> None:  # noqa: B027
        """Say that this pool no longer needs a hand-over. Only a peer holds a lease on one."""

    @abstractmethod
    def close(self) -> None:
        """Let go of connections, threads and the pool's memory."""
