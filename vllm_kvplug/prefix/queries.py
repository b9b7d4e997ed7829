"""The three queries of a lookup, and a pool's answers.

An entry is *resident* when all its local parts are committed in the pool's memory, and *stored*
when it is resident or a tier claims to have it. A pool answers within `wait_s` with what it knows
by then. No query pins anything.
"""

from typing import Annotated

from msgspec import Meta, Struct

from vllm_kvplug.prefix.entries import MAX_KEYS, ChainKeys, CheckedKey, Point, PointKind

TIER_SHARE = 0.9
"""The share of a lookup's deadline that may go on tiers. The rest is kept for hits in memory."""

WaitSeconds = Annotated[float, Meta(ge=-86_400, le=86_400)]


class _Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


class Match(_Tagged, frozen=True):
    """How much of this chain is there, and where do resume points hang off it?

    Refreshes the recency of what it matches.
    """

    chain: ChainKeys
    wait_s: WaitSeconds = 0.0


class Matched(_Tagged, frozen=True):
    resident_chunks: int
    stored_chunks: int
    positions: list[int]
    """Where resume points hang off the stored part of the chain, in any order. Their tails
    may be other prompts' tokens, so only `Find` can tell which ones fit."""


class Find(_Tagged, frozen=True):
    """Which of these resume points are there? The deepest comes first.

    Tiers are asked only about the ones before the first that is resident.
    """

    keys: Annotated[list[CheckedKey], Meta(max_length=MAX_KEYS)]
    wait_s: WaitSeconds = 0.0


class Found(_Tagged, frozen=True):
    resident: list[int]
    """Indices into `Find.keys`."""
    stored: list[int]
    kinds: list[PointKind]
    """The kind of each stored point."""


class Fetch(_Tagged, frozen=True):
    """Make this chain resident, and this resume point, by reading from tiers."""

    chain: ChainKeys
    point: Point | None
    wait_s: WaitSeconds = 0.0


class Fetched(_Tagged, frozen=True):
    resident_chunks: int
    point_resident: bool
    tier: str | None
    """The name of the last tier in the list that supplied bytes, if any did."""


Query = Match | Find | Fetch
Answer = Matched | Found | Fetched
