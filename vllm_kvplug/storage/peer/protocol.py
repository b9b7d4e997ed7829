"""What a reader and a listener say to each other after the handshake.

A read is `Read`, `Located`, the bytes, `EndRead`, `Done`. The reader trusts the bytes only after
`Done`, which proves that the pins outlasted the transfer: a listener that loses patience lets go
of them and hangs up.
"""

from typing import Annotated

from msgspec import Meta

from vllm_kvplug.prefix.entries import MAX_LABEL_BYTES, CheckedKey
from vllm_kvplug.rpc.protocol import EndHandOver, Message
from vllm_kvplug.shm.clears import MAX_LOG_BYTES, ClearLog
from vllm_kvplug.shm.directory import MAX_DIRECTORY_BYTES

MAX_BATCH = 4096
MAX_HOLD_S = 120.0
IDLE_S = 30.0
"""A reader closes a connection after this long unused, and a listener after three times it."""

Id = tuple[CheckedKey, Annotated[str, Meta(max_length=MAX_LABEL_BYTES)]]
Ids = Annotated[list[Id], Meta(max_length=MAX_BATCH)]
OffsetAndLength = tuple[Annotated[int, Meta(ge=0)], Annotated[int, Meta(gt=0)]]


class Exists(Message, frozen=True):
    ids: Ids


class Existing(Message, frozen=True):
    found: list[bool]


class Read(Message, frozen=True):
    """Hold the records that are there with these sizes, for at most `hold_s`."""

    ids: Ids
    sizes_bytes: Annotated[list[int], Meta(max_length=MAX_BATCH)]
    hold_s: Annotated[float, Meta(gt=0, le=MAX_HOLD_S)]
    stream: bool
    """Whether their bytes should follow the reply, in order."""

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.sizes_bytes):
            raise ValueError("each id needs one size")


class Located(Message, frozen=True):
    extents: list[list[OffsetAndLength]]
    """Where each record lies in the listener's memory; empty if it is not held."""


class EndRead(Message, frozen=True):
    pass


class SwapClears(Message, frozen=True):
    """The sender's log of clears. The reply is another, with the listener's."""

    log: Annotated[bytes, Meta(max_length=MAX_LOG_BYTES)]

    def __post_init__(self) -> None:
        ClearLog.decode(self.log)


class SwapDirectory(Message, frozen=True):
    """The sender's directory of one model. The reply is another, with the listener's."""

    model: CheckedKey
    encoded: Annotated[bytes, Meta(max_length=MAX_DIRECTORY_BYTES)]


class Open(Message, frozen=True):
    """Ask for an RDMA endpoint, which lasts as long as the connection."""


class Opened(Message, frozen=True):
    endpoint: bytes
    """DLSlime's description of it."""


class Connect(Message, frozen=True):
    """Join the opened endpoint to the reader's."""

    endpoint: bytes


PeerRequest = Exists | Read | Open | Connect | EndHandOver | SwapClears | SwapDirectory
