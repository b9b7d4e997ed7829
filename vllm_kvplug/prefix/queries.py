"""The three questions of a lookup, and a pool's answers.

A `chain` is a root key and then the keys of a prompt's chunks, so a chunk's *depth* is its
index. An entry is *resident* when all its local parts are committed in the pool's memory,
and *stored* when it is resident or a tier claims to have it. A pool answers within `wait_s`
with what it knows by then. None of these pins anything.
"""

from msgspec import Struct

from vllm_kvplug.prefix.entries import Point, PointKind
from vllm_kvplug.prefix.keys import Key

TIER_SHARE = 0.9
"""Of a lookup's deadline, what a pool may spend on tiers. The rest is for what memory holds."""


class Message(Struct, frozen=True, array_like=True, tag=True):
    """The base of all that is sent to a pool, and of its replies."""


class Match(Message, frozen=True):
    """How much of this chain is there, and where do resume points hang off it?

    Refreshes the recency of what it matches.
    """

    chain: list[Key]
    wait_s: float = 0.0


class Matched(Message, frozen=True):
    resident_chunks: int
    stored_chunks: int
    positions: list[int]
    """Where resume points hang off the stored part of the chain, in any order. Their tails
    may be other prompts' tokens, so only `Find` can tell which ones fit."""


class Find(Message, frozen=True):
    """Which of these resume points are there? The deepest comes first.

    Tiers are asked only about the ones before the first that is resident.
    """

    keys: list[Key]
    wait_s: float = 0.0


class Found(Message, frozen=True):
    resident: list[int]
    """Indices into `Find.keys`."""
    stored: list[int]
    kinds: list[PointKind]
    """The kind of each stored point."""


class Fetch(Message, frozen=True):
    """Make this chain resident, and this resume point, by reading from tiers."""

    chain: list[Key]
    point: Point | None
    wait_s: float = 0.0


class Fetched(Message, frozen=True):
    resident_chunks: int
    point_resident: bool
    tier: str | None
    """The name of the last tier in the list that supplied bytes, if any did."""


Query = Match | Find | Fetch
Answer = Matched | Found | Fetched
