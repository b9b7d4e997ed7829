"""What is stored: chunks and resume points, each made of one object per part.

The limits on these types are checked when a pool decodes a message. docs/operations.md lists them.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from vllm_kvplug.prefix.keys import KEY_BYTES, Key

MAX_KEYS = 1 << 17
"""Per request. A prompt of 10M tokens in chunks of 256 has 39,063."""
MAX_PARTS = 4096
MAX_OBJECT_BYTES = 4 << 30
MAX_LABEL_BYTES = 400
MAX_MODEL_CHARACTERS = 1024
MAX_TILING_BYTES = 1 << 20
MAX_ADVERTS = 16
"""Per model."""
MARKER_PREFIX = "@"
"""Starts the labels of a tier's markers, so no part's label may start with it."""

CheckedKey = Annotated[Key, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
ChainKeys = Annotated[list[CheckedKey], Meta(min_length=1, max_length=MAX_KEYS)]
"""A root key, then the keys of a prompt's chunks. So a chunk's *depth* is its index."""
ObjectBytes = Annotated[int, Meta(ge=0, le=MAX_OBJECT_BYTES)]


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


class Part(Struct, frozen=True):
    """A `Shard` as the pool sees it: only a label and a size. Part `i` is a schema's shard `i`."""

    label: Annotated[str, Meta(min_length=1)]
    """Names the layers, heads, token stride and layout. Unique in a scope; goes into records."""
    chunk_bytes: ObjectBytes
    """Its share of every chunk: 0 for windows and states, which live in resume points."""
    local: bool = True
    """Whether a rank on this pool's host holds it."""


class Scope(Struct, frozen=True):
    """What one engine's entries are made of. Engines with equal scopes share entries."""

    model: Annotated[str, Meta(max_length=MAX_MODEL_CHARACTERS)]
    """The name under which its entries are listed, charged and cleared. No key covers it."""
    chunk_tokens: Annotated[int, Meta(ge=1, le=1 << 31)]
    parts: Annotated[tuple[Part, ...], Meta(max_length=MAX_PARTS)]
    needs_point: bool
    """Whether a request can resume only at a resume point, and not from chunks alone."""


class Advert(Struct, frozen=True):
    """A deployment's entry in its model's directory, by which others find and read its records."""

    namespace: CheckedKey
    scope: Scope
    """With every part local."""
    tiling: Annotated[bytes, Meta(max_length=MAX_TILING_BYTES)]
    """An encoded `Tiling`, which the pool does not read."""


class Point(Struct, frozen=True, array_like=True):
    """A resume point. It hangs off the last whole chunk before it, or off the root."""

    key: CheckedKey
    position: Annotated[int, Meta(ge=0)]
    kind: PointKind
    part_bytes: tuple[ObjectBytes, ...]
    """One size for each of the scope's parts; a part with 0 has no object."""
    cell: CheckedKey | None = None
    """The key of the prefix before its cell. Tiers mark that key, so that lookups find it."""
