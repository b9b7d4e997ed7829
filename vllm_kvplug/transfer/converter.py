"""Fills one of this rank's shards from a sibling's records.

The CPU converts. Pages in host memory are written directly. For pages on a GPU it writes a record
of our own layout into a staging buffer, which the copier then loads as it would any other.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.tiling import Tiling
from vllm_kvplug.projection.kinds import Group
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Region
from vllm_kvplug.projection.tiles import placed_tiles, planes_of
from vllm_kvplug.shm.memory import PoolMemory, backed_memory
from vllm_kvplug.shm.slots import Extent, Extents
from vllm_kvplug.sizes import whole_pages
from vllm_kvplug.transfer.copier import Copier, Copy, Pages, TiledPages
from vllm_kvplug.transfer.moves import Segments, moves_into
from vllm_kvplug.transfer.plan import Table

STAGING_BYTES = 64 << 20


class SourceRecord(NamedTuple):
    tokens: range
    extents: Extents


class Staging:
    """One buffer for all of a rank's shards, allocated and pinned at its first use."""

    def __init__(self, copier: Copier, shards: Sequence[TiledPages]) -> None:
        self.copier = copier
        self.size_bytes = max(STAGING_BYTES, *(shard.pages.layout.row_bytes for shard in shards))

    @cached_property
    def memory(self) -> PoolMemory:
        memory = backed_memory(whole_pages(self.size_bytes))
        self.copier.prepare(memory)
        return memory

    def as_page(self, shard: TiledPages) -> Pages:
        """The buffer as one page, in the order of a record: one state, or as many rows as fit."""
        layout = shard.pages.layout
        rows = 1 if shard.projector.group.is_recurrent else self.size_bytes // layout.row_bytes
        offsets = accumulate((rows * p.lanes * p.row_bytes for p in layout.planes), initial=0)
        planes = tuple(
            Plane(0, offset, 0, plane.row_bytes, plane.lanes, rows * plane.row_bytes)
            for plane, offset in zip(layout.planes, offsets, strict=False)
        )
        buffer = torch.frombuffer(self.memory.view, dtype=torch.uint8)
        return Pages(PageLayout("staging", planes, rows, 1), (buffer,))


class Converter:
    def __init__(self, shard: TiledPages, sibling: Tiling, staging: Staging | None) -> None:
        self._shard, self._sibling, self._staging = shard, sibling, staging
        self._target = staging.as_page(shard) if staging else shard.pages
        self._moves = moves_into(self._target, shard.bands, sibling.shards)
        self.parts = list(self._moves)
        """Those of the sibling's that it reads."""
        tiled_bytes = sum(tile.size_bytes for _, tile, _ in placed_tiles(shard.bands))
        self._has_gaps = tiled_bytes < shard.pages.layout.row_bytes
        """A conv state's columns for drafts, which must not get an earlier load's bytes."""

    def load(
        self,
        memory: PoolMemory,
        records: Mapping[int, Sequence[SourceRecord]],
        table: Sequence[int],
        tokens: range,
        after: object,
    ) -> Iterator[int]:
        """Fill `tokens` from each part's records, which are in order. Yields each slice's bytes.

        Raises `GeometryError` unless the records hold all those tokens.
        """
        from vllm_kvplug.transfer import move_kernel  # Needs numba.

        projector, row_bytes = self._shard.projector, self._shard.pages.layout.row_bytes
        group, slice_rows = projector.group, max(STAGING_BYTES // row_bytes, 1)
        sources = {part: self._source(memory, part, records.get(part, ())) for part in self.parts}
        if group.is_recurrent:
            held = np.array(tokens, np.int64)
        else:
            held = np.arange(tokens.start, tokens.stop)
            held = held[held // group.interleave % group.dcp == projector.dcp_rank]
        for start in range(0, len(held), slice_rows):
            its_tokens = held[start : start + slice_rows]
            span = range(int(its_tokens[0]), int(its_tokens[-1]) + 1)
            if self._staging:
                if self._has_gaps:
                    self._target.buffers[0].numpy()[:row_bytes] = 0
                pages, rows = np.zeros_like(its_tokens), np.arange(len(its_tokens))
            else:
                pages, rows = projector.locate(table, span)
            for part, source in sources.items():
                if segments := source.segments(memory, its_tokens, pages, rows):
                    move_kernel.execute(self._moves[part], *segments)
            if self._staging:
                layout = self._target.layout
                region = Region(projector.project(table, span).spans, layout.rows_per_page)
                extent = Extent(0, layout.rows_per_page * row_bytes)
                copy = Copy(self._shard.pages, region, (extent,))
                self._staging.copier.load(self._staging.memory, [copy], (), after)
            yield len(its_tokens) * row_bytes

    def _source(self, memory: PoolMemory, part: int, records: Sequence[SourceRecord]) -> "_Part":
        shard = self._sibling.shards[part]
        group = self._sibling.groups[shard.group_index].by_token
        row_bytes = sum(plane.lanes * plane.row_bytes for plane in planes_of(shard.bands))
        return _Part(memory, group, shard.dcp_rank, row_bytes, records)


class _Part:
    """The records of one of a sibling's parts, checked against the pool and their tiles."""

    def __init__(
        self,
        memory: PoolMemory,
        group: Group,
        dcp_rank: int,
        row_bytes: int,
        records: Sequence[SourceRecord],
    ) -> None:
        self._group, self._dcp_rank, self._records = group, dcp_rank, records
        fields = []
        for tokens, extents in records:
            rows = group.rows(tokens, dcp_rank)
            inside = all(
                0 <= e.offset_bytes <= e.offset_bytes + e.length_bytes <= memory.size_bytes
                for e in extents
            )
            if not inside or sum(e.length_bytes for e in extents) != len(rows) * row_bytes:
                raise GeometryError(f"{extents} are not {len(rows):,} rows of {row_bytes:,} bytes")
            address = memory.address + extents[0].offset_bytes if len(extents) == 1 else 0
            fields.append((address, len(rows), rows.start, tokens.start, tokens.stop))
        self._table = np.array(fields, np.int64).reshape(-1, 5)
        self._joined: dict[int, np.ndarray] = {}

    def segments(
        self, memory: PoolMemory, tokens: Table, pages: Table, rows: Table
    ) -> Segments | None:
        """For those of `tokens` that this part holds. They are valid until the next call."""
        group = self._group
        if group.dcp > 1:
            held = tokens // group.interleave % group.dcp == self._dcp_rank
            tokens, pages, rows = tokens[held], pages[held], rows[held]
        if not len(tokens):
            return None
        index = self._table[:, 3].searchsorted(tokens, "right") - 1
        if index[0] < 0 or (tokens >= self._table[index, 4]).any():
            raise GeometryError(f"the sibling's records lack some of tokens {tokens[0]:,} onward")
        self._join(memory, range(index[0], index[-1] + 1))
        records = self._table[index]
        return Segments.of(records, group.row_of(tokens) - records[:, 2], pages, rows)

    def _join(self, memory: PoolMemory, wanted: range) -> None:
        """A move needs its record in one piece, so a scattered one is first copied together."""
        pool, earlier, self._joined = np.frombuffer(memory.view, np.uint8), self._joined, {}
        for index in wanted:
            if len(extents := self._records[index].extents) > 1:
                pieces = [pool[e.offset_bytes :][: e.length_bytes] for e in extents]
                whole = earlier[index] if index in earlier else np.concatenate(pieces)
                self._joined[index], self._table[index, 0] = whole, whole.ctypes.data
