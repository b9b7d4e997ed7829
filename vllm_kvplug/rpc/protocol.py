"""The messages between a client and its pool, beside the lookups of `prefix.queries`.

A connection serves one `Scope`, and `parts` are indices into that scope's parts. A lease ends with
its connection, except that a reservation lasts while its client may still write: see `lifeline`.
The next release's pool must serve this release's engines: docs/formats.md says what may change.
"""

import json
from typing import Annotated, Any

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import (
    MARKER_PREFIX,
    MAX_KEYS,
    MAX_LABEL_BYTES,
    MAX_MODEL_CHARACTERS,
    MAX_PARTS,
    ChainKeys,
    CheckedKey,
    Point,
    Scope,
)
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.outcome import Outcome
from vllm_kvplug.prefix.owner import ANYONE, MAX_PIN_S, Owner, Tenant
from vllm_kvplug.prefix.queries import OWN, Answer, Keys, Query, Whose
from vllm_kvplug.shm.listing import NamespaceStats, TierClearance
from vllm_kvplug.shm.retention import Rules
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.shm.stats import PoolStats

PROTOCOL_VERSION = 2
MAX_MESSAGE_BYTES = 16 << 20

NO_LEASE = 0
"""The lease of a reservation with no slots. It need not be ended."""

HAND_OVER_LEASE_S = 30.0
"""The longest that a pool holds a prefill's entries for a decode engine."""

ChunkCount = Annotated[int, Meta(ge=0, le=MAX_KEYS)]
PartIndices = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=MAX_PARTS)]


class Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Reserve(Message, frozen=True):
    """Ask for slots to write: see `Session.reserve`."""

    chain: ChainKeys
    skip_chunks: ChunkCount
    points: Annotated[list[Point], Meta(max_length=MAX_KEYS)]
    parts: PartIndices
    owner: Owner = ANYONE


class Retain(Message, frozen=True):
    """A request's timed pin: see `Session.retain`. The reply is `Done`."""

    chain: ChainKeys
    points: Keys
    seconds: Annotated[float, Meta(gt=0, le=MAX_PIN_S)]


class Pin(Message, frozen=True):
    """Ask for slots to read: see `Session.pin`. The point's slots have index 0."""

    chain: ChainKeys
    skip_chunks: ChunkCount
    point: CheckedKey | None
    parts: PartIndices
    counts: bool = True
    """Whether to count a hit. All of a host's ranks pin for one load, and only the first counts."""
    namespace: Whose = OWN
    """With a sibling's, `parts` are indices into the parts of that one's scope."""


class Granted(Message, frozen=True):
    """The reply to `Reserve`, perhaps with no slots, and to a `Pin` that succeeds."""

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


class OpenHandOver(Message, frozen=True):
    """Hold this entry for a decode engine, from when it is resident. The reply is `Done`."""

    key: CheckedKey


class EndHandOver(Message, frozen=True):
    """Undo one `OpenHandOver`, in this pool and in its peers. The reply is `Done`."""

    key: CheckedKey


class Watch(Message, frozen=True):
    """Which of the scope's entries were stored or evicted since this connection last asked?"""

    continues: bool = False
    """Whether the client has asked before. If that was on another connection, changes were lost."""


class Changes(Message, frozen=True):
    """The reply to `Watch`. A key is in at most one list, by what happened to it last."""

    resident: list[Key]
    evicted: list[Key]
    """These two are chunks."""
    overflowed: bool
    """Whether changes were lost, so that all earlier knowledge is in doubt."""
    resident_points: list[Key] = []
    evicted_points: list[Key] = []


class Served(Message, frozen=True):
    """From a scheduler, for `kvplug stats`: its latest requests. The reply is `Done`."""

    outcomes: list[Outcome]
    is_private: bool
    """Whether the engine's namespace is its own, so that it shares nothing."""


class Hello(Message, frozen=True):
    """A connection's first message. With no scope, it is a command's, and has no leases."""

    scope: Scope | None
    wants_memory: bool = False
    """If so, the descriptors of a `Lifeline` come with this message."""


class Welcome(Message, frozen=True):
    """The reply to `Hello`. The memfd comes with it, if it was wanted.

    It comes again, unasked, when a restart has resized the pool. Later slots lie in that mapping.
    """

    size_bytes: int
    storage_digest: bytes
    """Tells whether two `storage` settings are equal, and nothing else about them."""
    resizes: int = 0
    rules: Rules = Rules()


class Stats(Message, frozen=True):
    """Ask for a `Report`."""


class Report(Message, frozen=True):
    stats: PoolStats


class List(Message, frozen=True):
    """Ask for a `Listing`."""


class Listing(Message, frozen=True):
    namespaces: list[NamespaceStats]
    models: list[str]
    """Those that have entries in memory, or a connected engine."""
    rules: Rules
    shares: bool
    """Whether the pool has tiers, or serves peers."""


class Clear(Message, frozen=True):
    """None stands for every model, or for every tenant. The reply may take as long as a scan."""

    model: Annotated[str, Meta(max_length=MAX_MODEL_CHARACTERS)] | None
    tenant: Tenant | None


class Cleared(Message, frozen=True):
    entries: int
    size_bytes: int
    """These two were in memory."""
    tiers: list[TierClearance]


class Stop(Message, frozen=True):
    """Make the pool exit. The reply is `Done`."""


class Restart(Message, frozen=True):
    """Hand the pool to a new process of the `kvplug` that `command` runs."""

    command: Annotated[list[str], Meta(min_length=1)]
    settings: dict[str, Any]
    """As a user typed them. They override those that the pool was given."""
    environment: dict[str, str]
    """The pool's own variables override these."""


class Restarted(Message, frozen=True):
    """The reply to `Restart`. The field names are those of `kvplug restart --json`."""

    pid: int
    version: str
    size_bytes: int
    entries: int
    pause_seconds: float


class NotRestarted(Message, frozen=True):
    """The other reply to `Restart`. The old process goes on serving."""

    reason: str
    is_config_error: bool = False


class Refused(Message, frozen=True):
    """The reply to a request that is malformed or past a limit. It changed nothing."""

    reason: Annotated[str, Meta(max_length=1000)]


HandOverRequest = OpenHandOver | EndHandOver
Request = (
    Query
    | HandOverRequest
    | Served
    | Reserve
    | Retain
    | Pin
    | Commit
    | Release
    | Watch
    | Hello
    | Stats
    | List
    | Clear
    | Stop
    | Restart
)
Reply = (
    Answer
    | Granted
    | Missing
    | Done
    | Changes
    | Welcome
    | Report
    | Listing
    | Cleared
    | Refused
    | Restarted
    | NotRestarted
)


def storage_digest(storage: object) -> bytes:
    return blake3(json.dumps(storage, default=str).encode()).digest()


def check_scope(scope: Scope) -> None:
    """Raise `PoolError` for a scope that is malformed or past a limit."""
    try:
        msgspec.convert(msgspec.to_builtins(scope), Scope)
    except msgspec.ValidationError as error:
        raise PoolError(str(error)) from None
    labels = [part.label for part in scope.parts]
    if any(len(x.encode()) > MAX_LABEL_BYTES or x.startswith(MARKER_PREFIX) for x in labels):
        raise PoolError(f"a label is over {MAX_LABEL_BYTES} bytes, or starts with {MARKER_PREFIX}")
    if len(set(labels)) < len(labels):
        raise PoolError("two parts have the same label")
