"""What a predecessor and its successor say to each other, in the order in which they say it.

The two are different releases, so these types evolve by the rules of `rpc.protocol`.
"""

from typing import Any

from msgspec import Struct

from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.owner import Tenant
from vllm_kvplug.rpc.protocol import Hello, Message
from vllm_kvplug.shm.changes import Unreported
from vllm_kvplug.shm.eviction import Learned, Standing
from vllm_kvplug.shm.slots import Extents
from vllm_kvplug.shm.stats import Counters

EntryName = tuple[int, Key]
"""The number of its tree, from `NewTree`, and its key."""


class Offer(Message, frozen=True):
    """With the descriptors of the memory, the listening socket, its lock, and any `pid_fd`."""

    settings: dict[str, Any]
    size_bytes: int
    resizes: int
    idle_exit_s: float | None


class Prepared(Message, frozen=True):
    """The successor's settings work."""

    usable_bytes: int
    """No slot may lie past this offset."""
    stand_in: list[str]
    """The command of its `stand_in`, since the predecessor's own files may be gone."""


class Failed(Message, frozen=True):
    """In place of any message from the successor."""

    reason: str
    is_config_error: bool


class Vacated(Message, frozen=True):
    """Nothing lies past `usable_bytes`, and the ports for peers and metrics are free."""


class NewTree(Message, frozen=True):
    """Trees are numbered from 0, in the order of these messages."""

    scope: Scope


class Removed(Message, frozen=True):
    """Starts a round."""

    entries: list[EntryName]
    clears: bytes


class Row(Struct, frozen=True, array_like=True, gc=False):
    """The fields of an `Entry` that cannot be derived."""

    key: Key
    parent: Key
    depth: int
    point: Point | None
    slots: tuple[Extents, ...]
    size_bytes: int
    model: str
    tenant: Tenant
    stored_at: int
    missing: int
    reused: bool
    standing: Standing


class Added(Message, frozen=True):
    tree: int
    rows: list[Row]
    """A parent comes before its children."""


class EndOfRound(Message, frozen=True):
    """The reply is `CaughtUp`."""


class CaughtUp(Message, frozen=True):
    pass


class OpenLease(Struct, frozen=True, array_like=True):
    held: list[EntryName]
    writes: list[tuple[EntryName, int]]
    pinned_slots: int
    is_reservation: bool
    """Even one whose entries were all cleared since, which leaves no `writes`."""


class HandlerState(Struct, frozen=True):
    """What a `RequestHandler` holds."""

    scope: Scope
    is_private: bool
    leases: dict[int, OpenLease]
    last_written: list[Key]
    """The incomplete entries that it was the last to reserve."""
    unreported: Unreported | None


class Client(Message, frozen=True):
    """One connection, with the descriptors of its socket (unless lost) and of its lifeline."""

    hello: Hello | None
    is_lost: bool
    unanswered: bytes
    """Frames that were read from the socket. The last may be cut short."""
    handler: HandlerState | None


class Progress(Struct, frozen=True, array_like=True):
    """The present state of an entry that was incomplete when it was sent."""

    entry: EntryName
    missing: int
    doomed: bool
    stored_at: int


class Usage(Struct, frozen=True, array_like=True):
    """The counters of a `Namespace`."""

    model: str
    tenant: Tenant
    hits: int
    hit_tokens: int
    used_at: int


class IndexState(Struct, frozen=True):
    """All that changes too often to be sent before the pause."""

    entries: int
    """A check: the successor must have as many."""
    progress: list[Progress]
    quarantined: list[Extents]
    """Slots of no entry, which some open lease may still touch."""
    pinned_until: list[tuple[EntryName, float]]
    usage: list[Usage]
    learned: Learned
    counters: Counters
    directories: dict[Key, bytes] = {}
    """Each model's, encoded."""


class Last(Message, frozen=True):
    """Follows the last round and the clients. The reply is `Ready`."""

    index: IndexState
    own_leases: list[OpenLease]
    """Those of the predecessor's tiers. Their threads run on until it is gone."""
    own_pages: list[Extents]
    """Its tiers' scratch memory, likewise."""
    unwritten: list[EntryName]
    """The entries that some tier has still to be given."""
    hand_overs: list[tuple[Key, int, float]]
    """See `HandOverLeases.describe`."""


class Ready(Message, frozen=True):
    version: str
    size_bytes: int
    entries: int


class Go(Message, frozen=True):
    """From here on, the pool is the successor's."""


class Closed(Message, frozen=True):
    """The predecessor's driver processes have ended. Its threads end when the link does."""


ToSuccessor = Offer | Vacated | NewTree | Removed | Added | EndOfRound | Client | Last | Go | Closed
ToPredecessor = Prepared | Failed | CaughtUp | Ready
