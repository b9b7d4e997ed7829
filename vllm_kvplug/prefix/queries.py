"""The queries of a lookup, and a pool's answers. No query pins anything.

An entry is *resident* when all its local parts are committed in the pool's memory, and *stored*
when it is resident or a tier claims to have it. `Match` and `Find` ask about memory alone. The
others reach into the tiers, and a pool answers them within `wait_s` with what it knows by then.
"""

from typing import Annotated

from msgspec import Meta, Struct

from vllm_kvplug.prefix.entries import (
    MAX_ADVERTS,
    MAX_KEYS,
    Advert,
    ChainKeys,
    CheckedKey,
    Point,
    PointKind,
)
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.prefix.owner import NO_TENANT, Tenant

Seconds = Annotated[float, Meta(ge=0, le=86_400)]
Depth = Annotated[int, Meta(ge=0, le=MAX_KEYS)]
Keys = Annotated[list[CheckedKey], Meta(max_length=MAX_KEYS)]

Whose = Annotated[Key, Meta(max_length=KEY_BYTES)]
"""The namespace of a sibling's advert, or `OWN` for the connection's own scope."""
OWN = Key(b"")


class _Tagged(Struct, frozen=True, array_like=True, tag=True):
    pass


class Match(_Tagged, frozen=True):
    """How much of this chain is resident, and where do resume points hang off it?"""

    chain: ChainKeys


class Matched(_Tagged, frozen=True):
    resident_chunks: int
    positions: list[int]
    """In any order. Their tails may be other prompts' tokens: `Find` tells which ones fit."""
    has_tiers: bool = False
    directory_version: int = 0
    """If it is not that of the last `Announced`, the engine's siblings may have changed."""


class Find(_Tagged, frozen=True):
    """Which of these resume points are resident? The deepest comes first."""

    keys: Keys


class Found(_Tagged, frozen=True):
    resident: list[int]
    """Indices into the query's keys."""
    stored: list[int]
    kinds: list[PointKind]
    """The kind of each stored point."""


class SearchChunks(_Tagged, frozen=True):
    """How much of this chain is stored, and which of its chunks have resume points in a tier?"""

    chain: ChainKeys
    known_chunks: Depth = 0
    """How many chunks the asker already knows to be stored."""
    first_depth: Depth = 0
    """Resume points under shallower chunks are of no use."""
    recompute_s: Seconds = 86_400
    """The most prefill time that a tier could save. One that answers slower is not asked."""
    wait_s: Seconds = 0.0


class ChunksFound(_Tagged, frozen=True):
    stored_chunks: int
    depths: list[int]
    """The deepest few chunks with resume points. Those may be on other prompts' tokens."""


class SearchCells(_Tagged, frozen=True):
    """Which of these cells hold a resume point? See `Geometry.cell_tokens`."""

    cells: Keys
    chunks: Annotated[dict[Depth, CheckedKey], Meta(max_length=8)]
    """The chunks that the cells follow, by depth, to look for version 1 markers."""
    wait_s: Seconds = 0.0


class CellsFound(_Tagged, frozen=True):
    cells: list[int]
    """Indices into the query's cells."""
    positions: list[int]
    """Where version 1 markers say that resume points lie."""


class SearchPoints(_Tagged, frozen=True):
    """Like `Find`, but tiers are asked about the points before the first resident one."""

    keys: Keys
    chunks: Keys = []
    """The chunks that the points hang off. Tiers that had nothing under those are not asked."""
    wait_s: Seconds = 0.0
    may_be_spread: bool = False
    """Whether a point's parts may lie on several peers. Its last part then stands for all."""


class Fetch(_Tagged, frozen=True):
    """Make this chain resident, and this resume point, by reading from tiers."""

    chain: ChainKeys
    point: Point | None
    wait_s: Seconds = 0.0
    recompute_s: Seconds = 0.0
    """If longer than `wait_s`, the asker will ask again for this long while the load goes on."""
    tenant: Tenant = NO_TENANT
    """Whose entries these become."""
    is_expected: bool = False
    """Whether another engine is storing these entries, so that the pool waits for absent ones."""


class Fetched(_Tagged, frozen=True):
    resident_chunks: int
    point_resident: bool
    tier: str | None
    """The name of the last tier in the list that supplied bytes, if any did."""
    is_arriving: bool = False
    """Whether the load is making progress, and is expected to end within `recompute_s`."""


TierQuery = SearchChunks | SearchCells | SearchPoints | Fetch
ScopedQuery = Match | Find | TierQuery
ScopedAnswer = Matched | Found | ChunksFound | CellsFound | Fetched


class Across(_Tagged, frozen=True):
    """One query for each of several deployments' entries, all answered at once.

    If they are expected fetches, the first to end ends them all.
    """

    namespaces: Annotated[list[Whose], Meta(min_length=1, max_length=MAX_ADVERTS)]
    queries: list[ScopedQuery]
    wait_s: Seconds = 0.0
    """It stands in for each query's own."""

    def __post_init__(self) -> None:
        if len(self.namespaces) != len(self.queries):
            raise ValueError("each query needs one namespace")


class Answers(_Tagged, frozen=True):
    answers: list[ScopedAnswer]


class Announce(_Tagged, frozen=True):
    """Add this deployment to its model's directory. Which others are there?"""

    model: CheckedKey
    """Covers the weights."""
    advert: Advert
    may_displace: bool = True
    """Whether it may take another deployment's place in a full directory."""
    must_sync: bool = False
    """Whether to wait for the tiers' directories, even if the pool has read them before."""
    wait_s: Seconds = 0.0


class Announced(_Tagged, frozen=True):
    adverts: list[Advert]
    """The latest first."""
    directory_version: int


Query = ScopedQuery | Across | Announce
Answer = ScopedAnswer | Answers | Announced
