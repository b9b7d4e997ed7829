"""Stores and loads, as a scheduler describes them to every rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_kvplug.prefix.entries import Point, PointKind
from vllm_kvplug.prefix.keys import Chain, Key
from vllm_kvplug.prefix.owner import ANYONE, Owner
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.prefix.siblings import SiblingEntries
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.regions import NULL_BLOCK

Tables = Sequence[Sequence[int]]
"""One block table for each group."""


class BlockCopy(NamedTuple):
    """Copies one group's running state to a spare block, before the next step overwrites it."""

    group_index: int
    source: int
    target: int


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A resume point, and the blocks that hold it."""

    point: Point
    tables: Tables
    block_copies: Sequence[BlockCopy] = ()
    """They fill blocks of `tables`, and must run before the engine's next forward pass."""
    is_running_state: bool = False
    """If so, the request's next step would overwrite it, and must wait for the store."""

    def reads(self, geometry: Geometry) -> Iterator[tuple[int, Sequence[int], range]]:
        """Each group's index and table, and the tokens read from it."""
        for index, group in enumerate(geometry.groups):
            yield index, self.tables[index], geometry.point_span(group, self.point.position)


@dataclass(frozen=True, slots=True)
class StoreJob:
    """Stores `snapshots` and the chunks of `chain` after `skip_chunks`, where they are new."""

    chain: list[Key]
    skip_chunks: int
    tables: Tables
    snapshots: Sequence[Snapshot] = ()
    owner: Owner = ANYONE
    pin_s: float = 0.0
    """How long the pool should then keep the chain and the snapshots."""

    @property
    def block_copies(self) -> list[BlockCopy]:
        return [copy for snapshot in self.snapshots for copy in snapshot.block_copies]

    def reads(self, geometry: Geometry) -> Iterator[tuple[int, Sequence[int], range]]:
        """Each group's index and table, and the tokens that the job may read from it."""
        size = geometry.chunk_tokens
        tokens = range(self.skip_chunks * size, (len(self.chain) - 1) * size)
        for index, group in enumerate(geometry.groups):
            if group.in_chunks:
                yield index, self.tables[index], tokens
        for snapshot in self.snapshots:
            yield from snapshot.reads(geometry)


@dataclass(frozen=True, slots=True)
class LoadJob:
    """Restores `tokens` from the chunks of `chain` and from `point`. Writes no other token."""

    chain: list[Key]
    point: Point | None
    tokens: range
    tables: Tables
    sibling: SiblingEntries | None = None
    """If set, it has all that lies past the chunks of `chain`, and there is no `point`."""

    def is_complete(self, geometry: Geometry) -> bool:
        """Whether the entries hold all that continuing after `tokens` needs."""
        depth = len(self.chain) - 1
        if self.point is None:
            return not geometry.needs_point and self.tokens.stop <= depth * geometry.chunk_tokens
        if self.point.position // geometry.chunk_tokens != depth:
            return False
        if geometry.needs_point:
            return self.tokens.stop == self.point.position
        return self.tokens.stop <= self.point.position


class JobResult(NamedTuple):
    """How a job ended. A store is ok even if the pool already had its entries, or had no room."""

    ok: bool
    size_bytes: int
    seconds: float


def snapshot_at(
    schema: Schema, chain: Chain, position: int, kind: PointKind, tables: Tables
) -> Snapshot | None:
    """None if the engine has freed a block that the point needs."""
    snapshot = Snapshot(schema.point(chain, position, kind), tables)
    for index, table, tokens in snapshot.reads(schema.geometry):
        columns = schema.geometry.groups[index].columns(tokens)
        if columns.stop > len(table) or NULL_BLOCK in table[columns.start : columns.stop]:
            return None
    return snapshot
