"""A deployment's description of its records, which lets another one find and convert them.

It is a stored format: see docs/formats.md. A reader ignores a tiling that it cannot decode, so one
whose meaning changes needs a new `FORMAT`.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.provenance import Provenance
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState, SlidingWindow
from vllm_kvplug.projection.tiles import TEMPORAL, Band, Count, Index, Tile, placed_tiles

FORMAT: Literal[1] = 1
MAX_TILED_HEADS = 1 << 19
"""Over all tiles, which bounds the work of checking a tiling. Kimi-K3 has 27,000."""


class TiledGroup(Struct, frozen=True, array_like=True):
    kind: Literal["full attention", "sliding window", "recurrent state"]
    tokens_per_block: Count
    dcp: Count
    interleave: Count
    window_tokens: Index
    in_pages: bool
    """Whether its records hold whole pages, as SGLang's do. Their tiles still describe a token."""

    @property
    def by_token(self) -> Group:
        sizes = self.tokens_per_block, self.dcp, self.interleave
        if self.kind == SlidingWindow.kind:
            return SlidingWindow(*sizes, window_tokens=self.window_tokens)
        return FullAttention(*sizes) if self.kind == FullAttention.kind else RecurrentState(*sizes)


class TiledShard(Struct, frozen=True, array_like=True):
    group_index: Index
    dcp_rank: Index
    row_bytes: Count
    bands: tuple[Band, ...]


class Keying(Struct, frozen=True, array_like=True):
    """How a prompt becomes the deployment's keys, and where it can resume one."""

    page_tokens: Index = 0
    """If not 0, its keys chain SGLang's hashes of pages of this size, and not tokens."""
    lookahead_tokens: Index = 0
    step_tokens: Count = 1


class Cache(NamedTuple):
    """One component of one layer, over all shards."""

    group_index: int
    tile: Tile
    """Any of its tiles, for the dtype and shape."""


class Tiling(Struct, frozen=True):
    format: Literal[1]
    provenance: Provenance
    keying: Keying
    groups: tuple[TiledGroup, ...]
    shards: tuple[TiledShard, ...]
    """In the order of the scope's parts."""

    def __post_init__(self) -> None:
        bands = (band for shard in self.shards for band in shard.bands)
        heads = sum(len(b.layers) * sum(tile.head_count for tile in b.tiles) for b in bands)
        if heads > MAX_TILED_HEADS or any(group.dcp > len(self.shards) for group in self.groups):
            raise GeometryError("it has too many tiles")

    @classmethod
    def of(
        cls,
        schema: Schema,
        bands: Mapping[str, tuple[Band, ...]],
        provenance: Provenance,
        keying: Keying,
    ) -> Self:
        """`bands` has each shard's, by its label."""
        groups = tuple(
            TiledGroup(
                group.kind,  # type: ignore[arg-type]
                group.tokens_per_block,
                group.dcp,
                group.interleave,
                getattr(group, "window_tokens", 0),
                group.opaque,
            )
            for group in schema.geometry.groups
        )
        shards = (
            TiledShard(s.group_index, s.dcp_rank, s.row_bytes, bands[s.label])
            for s in schema.shards
        )
        return cls(FORMAT, provenance, keying, groups, tuple(shards))

    def schema(self, scope: Scope) -> Schema:
        """The schema of the deployment that has this tiling and `scope`."""
        groups = tuple(replace(each.by_token, opaque=each.in_pages) for each in self.groups)
        shards = (
            Shard(part.label, s.group_index, groups[s.group_index], s.row_bytes, s.dcp_rank)
            for part, s in zip(scope.parts, self.shards, strict=True)
        )
        geometry, page_tokens = Geometry(groups, scope.chunk_tokens), self.keying.page_tokens
        step_tokens = geometry.position_step_tokens
        if max(page_tokens, 1) != step_tokens or scope.chunk_tokens % step_tokens:
            raise GeometryError("its pages do not fit its chunks")
        return Schema(geometry, tuple(shards))

    def caches(self) -> dict[tuple[str, str], Cache]:
        """By layer and component. Raises `GeometryError` unless the tiles cover each exactly once.

        Shards that repeat a head hold the same values, and count as one.
        """
        caches: dict[tuple[str, str], Cache] = {}
        holders = defaultdict[tuple[str, str], list[tuple[int, int, range]]](list)
        stages: dict[tuple[str, str], object] = {}
        for part, shard in enumerate(self.shards):
            stage = [band.layers for band in shard.bands]
            for layer, tile, _ in placed_tiles(shard.bands):
                name = layer, tile.component
                index, known = caches.setdefault(name, Cache(shard.group_index, tile))
                is_alike = (known.dtype, known.shape) == (tile.dtype, tile.shape)
                if (
                    not is_alike
                    or index != shard.group_index
                    or stages.setdefault(name, stage) != stage
                ):
                    raise GeometryError(f"layer {layer} has two caches of its {tile.component}")
                holders[name].append((part, shard.dcp_rank, tile.heads))
        for (layer, component), (index, tile) in caches.items():
            if not _cover_once(holders[layer, component], self.groups[index].dcp, tile.shape[0]):
                raise GeometryError(
                    f"the ranks do not hold the {component} of layer {layer} exactly once"
                )
        return caches

    def sources_in(self, writer: "Tiling") -> set[tuple[int, int]]:
        """Pairs of one of our groups, and a group of the writer's that it takes values from.

        Raises `GeometryError`, with the reason, if the writer's records cannot fill our caches.
        """
        if reason := self.provenance.why_not_from(writer.provenance):
            raise GeometryError(reason)
        theirs, sources = writer.caches(), set()
        for (layer, component), (index, tile) in self.caches().items():
            what = f"the {component} of layer {layer}"
            source = theirs.get((layer, component))
            kinds = FullAttention.kind, self.groups[index].kind
            if source is None or writer.groups[source.group_index].kind not in kinds:
                raise GeometryError(f"the writer does not store all of {what}")
            dtypes = tile.dtype, source.tile.dtype
            converts = component == TEMPORAL and self.provenance.reads_state(*dtypes)
            if tile.shape != source.tile.shape or not (converts or len(set(dtypes)) == 1):
                raise GeometryError(
                    f"{what} is {source.tile.dtype} {list(source.tile.shape)} in the writer, "
                    f"and {tile.dtype} {list(tile.shape)} in the reader"
                )
            sources.add((index, source.group_index))
        return sources


def _cover_once(holders: list[tuple[int, int, range]], dcp: int, heads: int) -> bool:
    distinct = {(dcp_rank, held) for _, dcp_rank, held in holders}
    cells = [(dcp_rank, head) for dcp_rank, held in distinct for head in held if dcp_rank < dcp]
    is_named_twice = len(set(holders)) < len(holders)
    return len(cells) == len(set(cells)) == dcp * heads and not is_named_twice
