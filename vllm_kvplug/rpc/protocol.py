"""What a client and a pool say to each other, beside the lookups of `prefix.queries`.

A connection serves one `Scope`, and `parts` are indices into that scope's parts. A *lease*
names the slots of one reservation or pin; it belongs to its connection and ends with it.
But a reservation outlasts a lost connection for as long as its client may write: see `lifeline`.
"""

from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Answer, Message, Query
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.shm.stats import PoolStats

PROTOCOL_VERSION = 2

NO_LEASE = 0
"""The lease of a reservation with no slots. It need not be ended."""


class Reserve(Message, frozen=True):
    """Ask for slots for the chunks deeper than `skip_chunks`, and for `points`.

    Granted is what nobody has committed or reserved, what hangs off a chain that is unbroken
    back to the root, and what fits, shallowest first.
    """

    chain: list[Key]
    skip_chunks: int
    points: list[Point]
    parts: list[int]


class Pin(Message, frozen=True):
    """Hold the chunks deeper than `skip_chunks`, and `point`, while they are read: all or none.

    The point's slots have index 0.
    """

    chain: list[Key]
    skip_chunks: int
    point: Key | None
    parts: list[int]
    counts: bool = True
    """Whether this is a hit. Of a host's ranks that share one load, only the first says so."""


class Granted(Message, frozen=True):
    """The reply to `Reserve`, perhaps with no slots, and to a `Pin` that holds."""

    lease: int
    chunks: list[Slot]
    points: list[Slot]


class Missing(Message, frozen=True):
    """The reply to a `Pin` of something that is not resident."""


class Commit(Message, frozen=True):
    """Make a reservation's slots readable, and end it."""

    lease: int


class Release(Message, frozen=True):
    """End a pin, or give up a reservation."""

    lease: int


class Done(Message, frozen=True):
    """The reply to `Commit` and `Release`."""


class Watch(Message, frozen=True):
    """Which of the scope's chunks came or went since this connection last asked?"""


class Changes(Message, frozen=True):
    """The reply to `Watch`. A key is in at most one list, by what happened to it last."""

    resident: list[Key]
    evicted: list[Key]
    overflowed: bool
    """Whether changes were lost, so that all earlier knowledge is in doubt."""


class Hello(Message, frozen=True):
    """A connection's first message. With no scope, it can only ask for `Stats` and `Stop`."""

    scope: Scope | None
    wants_memory: bool = False
    """If so, the descriptors of a `Lifeline` come with this message."""


class Welcome(Message, frozen=True):
    """The reply to `Hello`. The memfd comes with it, if it was wanted."""

    size_bytes: int
    storage_digest: bytes
    """Tells whether two `storage` settings are equal, and nothing else about them."""


class Stats(Message, frozen=True):
    """Ask for a `Report`."""


class Report(Message, frozen=True):
    stats: PoolStats


class Stop(Message, frozen=True):
    """Make the pool exit. The reply is `Done`."""


class Refused(Message, frozen=True):
    """The reply to a request that is malformed or past a limit. It changed nothing."""

    reason: str


Request = Query | Reserve | Pin | Commit | Release | Watch | Hello | Stats | Stop
Reply = Answer | Granted | Missing | Done | Changes | Welcome | Report | Refused
