"""What is stored: chunks and resume points, each made of one object a part."""

from enum import StrEnum

from msgspec import Struct

from vllm_kvplug.prefix.keys import Key

MAX_LABEL_BYTES = 400
MARKER_PREFIX = "@"
"""Starts the labels of a tier's markers, so no part's label may start with it."""


class PointKind(StrEnum):
    BOUNDARY = "boundary"
    """Near the end of a prompt that is no chat, or a checkpoint that the engine itself retains."""
    BRANCH = "branch"
    """Where a prompt left a stored chain."""
    END = "end"
    """The last computed token of a finished request, or the last block that its reply crossed."""
    MESSAGE = "message"
    """Before a chat's generation prompt, or after its system prompt and tools."""
    REQUESTED = "requested"
    """Where the request asked for one."""


class Part(Struct, frozen=True, array_like=True):
    """One shard of one cache group. Ranks that replicate a shard share its part."""

    label: str
    """Names the layers, heads, token stride and layout. Unique in a scope; goes into records."""
    chunk_bytes: int
    """Its share of every chunk: 0 for windows and states, which live in resume points."""
    local: bool = True
    """Whether a rank on this pool's host holds it."""


class Scope(Struct, frozen=True, array_like=True):
    """What one engine's entries are made of. Engines with equal scopes share entries."""

    model: str
    """For display only."""
    chunk_tokens: int
    parts: tuple[Part, ...]
    needs_point: bool
    """Whether chunks are of use only above a resume point."""


class Point(Struct, frozen=True, array_like=True):
    """A resume point. It hangs off the last whole chunk before it, or off the root."""

    key: Key
    position: int
    kind: PointKind
    part_bytes: tuple[int, ...]
    """One size for each of the scope's parts; a part with 0 has no object."""
