"""The shards of an engine's cache, and the sizes of the objects that they store."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import Group


@dataclass(frozen=True, slots=True)
class Shard:
    """What one rank holds of one group. Ranks that hold the same bytes have equal shards."""

    label: str
    group_index: int
    group: Group
    row_bytes: int
    dcp_rank: int = 0

    def size_bytes(self, tokens: range) -> int:
        return len(self.group.rows(tokens, self.dcp_rank)) * self.row_bytes


@dataclass(frozen=True, slots=True)
class Schema:
    """A geometry and all its shards. Shard `i` is part `i` of the `Scope` that the pool sees."""

    geometry: Geometry
    shards: tuple[Shard, ...]

    def __post_init__(self) -> None:
        for index, group in enumerate(self.geometry.groups):
            held = {shard.dcp_rank for shard in self.shards if shard.group_index == index}
            if missing := set(range(group.dcp)) - held:
                raise GeometryError(
                    f"no worker holds group {index} ({group.kind}) for DCP rank {min(missing)}"
                )
        if len({shard.label for shard in self.shards}) < len(self.shards):
            raise GeometryError("two different shards have the same label")

    @classmethod
    def of(cls, geometry: Geometry, shards: Iterable[Shard]) -> "Schema":
        """From every rank's shards, in any order: replicas are merged."""
        return cls(geometry, tuple(sorted(set(shards), key=lambda s: (s.group_index, s.label))))

    def scope(self, model: str, local: Collection[Shard] | None = None) -> Scope:
        """For the pool of a host that holds the shards `local`; by default, all of them."""
        parts = tuple(
            Part(shard.label, self.chunk_bytes(shard), local is None or shard in local)
            for shard in self.shards
        )
        return Scope(model, self.geometry.chunk_tokens, parts, self.geometry.needs_point)

    def chunk_bytes(self, shard: Shard) -> int:
        if not shard.group.in_chunks:
            return 0
        return shard.size_bytes(self.geometry.chunk_span(1))

    def point(self, chain: Chain, position: int, kind: PointKind) -> Point:
        geometry = self.geometry
        spans = [geometry.point_span(group, position) for group in geometry.groups]
        sizes = tuple(shard.size_bytes(spans[shard.group_index]) for shard in self.shards)
        cell = chain.cell_key(geometry.cell_start(position))
        return Point(chain.point_key(position), position, kind, sizes, cell)
