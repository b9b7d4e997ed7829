"""What a client and a pool say to each other, beside the lookups of `prefix.queries`.

A connection serves one `Scope`, and `parts` are indices into that scope's parts. A *ticket*
names the slots of one reservation or pin; it belongs to its connection and ends with it.
"""

from msgspec import Struct

from vllm_kvplug.prefix.entries import Point
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Message

PROTOCOL_VERSION = 1


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """A run of the pool's memory."""

    offset_bytes: int
    length_bytes: int


class Slot(Struct, frozen=True, array_like=True, gc=False):
    """Where one object's payload lies. Its extents, in order, add up to exactly its size."""

    index: int
    """A chunk's depth in the chain, or a resume point's place in the request's points."""
    part: int
    extents: tuple[Extent, ...]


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


class Granted(Message, frozen=True):
    """The reply to `Reserve`, perhaps with no slots, and to a `Pin` that holds."""

    ticket: int
    chunks: list[Slot]
    points: list[Slot]


class Missing(Message, frozen=True):
    """The reply to a `Pin` of something that is not resident."""


class Commit(Message, frozen=True):
    """Make a reservation's slots readable, and end it."""

    ticket: int


class Release(Message, frozen=True):
    """End a pin, or give up a reservation."""

    ticket: int


class Done(Message, frozen=True):
    """The reply to `Commit` and `Release`."""
