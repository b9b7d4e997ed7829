"""Fills one of this rank's shards from a sibling's records.

The CPU converts. Pages in host memory are written directly. For pages on a GPU it writes a record
of our own layout into a staging buffer, which the copier then loads as it would any other.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.tiling import Tiling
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
        self.parts = [part for moves in self._moves for part in moves.parts]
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
        sources = [_Records(memory, self._sibling, each.parts, records) for each in self._moves]
        if group.is_recurrent:
            held = np.array(tokens, np.int64)
        else:
            held = np.arange(tokens.start, tokens.stop)
            held = held[group.holds(held, projector.dcp_rank)]
        for start in range(0, len(held), slice_rows):
            its_tokens = held[start : start + slice_rows]
            span = range(int(its_tokens[0]), int(its_tokens[-1]) + 1)
            if self._staging:
                if self._has_gaps:
                    self._target.buffers[0].numpy()[:row_bytes] = 0
                pages, rows = np.zeros_like(its_tokens), np.arange(len(its_tokens))
            else:
                pages, rows = projector.locate(table, span)
            for moves, source in zip(self._moves, sources, strict=True):
                if segments := source.segments(its_tokens, pages, rows):
                    move_kernel.execute(moves.table, source.table, *segments)
            if self._staging:
                layout = self._target.layout
                region = Region(projector.project(table, span).spans, layout.rows_per_page)
                extent = Extent(0, layout.rows_per_page * row_bytes)
                copy = Copy(self._shard.pages, region, (extent,))
                self._staging.copier.load(self._staging.memory, [copy], (), after)
            yield len(its_tokens) * row_bytes


class _Records:
    """Those of some parts that hold the same tokens, checked against the pool and their tiles."""

    def __init__(
        self,
        memory: PoolMemory,
        sibling: Tiling,
        parts: Sequence[int],
        records: Mapping[int, Sequence[SourceRecord]],
    ) -> None:
        shards, self._pool = (
            [sibling.shards[part] for part in parts],
            np.frombuffer(memory.view, np.uint8),
        )
        self._group = group = sibling.groups[shards[0].group_index].by_token
        self._dcp_rank = shards[0].dcp_rank
        row_bytes = [sum(p.lanes * p.row_bytes for p in planes_of(shard.bands)) for shard in shards]
        self._entries = list(zip(*(records.get(part, ()) for part in parts), strict=True))
        spans, table = [], []
        for entry in self._entries:
            tokens = entry[0].tokens
            rows = group.rows(tokens, self._dcp_rank)
            spans.append((tokens.start, tokens.stop, rows.start))
            sizes = (len(rows) * each for each in row_bytes)
            table.append([len(rows), *map(partial(_address, memory, tokens), entry, sizes)])
        self._starts, self._stops, self._first_rows = np.array(spans, np.int64).reshape(-1, 3).T
        self.table = np.array(table, np.int64).reshape(-1, 1 + len(parts))
        """Per entry, its rows and then the address of each part's record."""
        self._joined: list[np.ndarray] = []

    def segments(self, tokens: Table, pages: Table, rows: Table) -> Segments | None:
        """For those of `tokens` that these parts hold. They are valid until the next call."""
        group = self._group
        if group.dcp > 1:
            held = np.flatnonzero(group.holds(tokens, self._dcp_rank))
            tokens, pages, rows = tokens[held], pages[held], rows[held]
        if not len(tokens):
            return None
        entries = self._starts.searchsorted(tokens, "right") - 1
        if entries[0] < 0 or (tokens >= self._stops[entries]).any():
            raise GeometryError(f"the sibling's records lack some of tokens {tokens[0]:,} onward")
        self._join(range(entries[0], entries[-1] + 1))
        return Segments.of(entries, group.row_of(tokens) - self._first_rows[entries], pages, rows)

    def _join(self, entries: range) -> None:
        """A move needs its record in one piece, so a scattered one is first copied together."""
        self._joined = []
        for entry in entries:
            for column, (_, extents) in enumerate(self._entries[entry], 1):
                if len(extents) > 1:
                    pieces = [self._pool[e.offset_bytes :][: e.length_bytes] for e in extents]
                    self._joined.append(np.concatenate(pieces))
                    self.table[entry, column] = self._joined[-1].ctypes.data


def _address(memory: PoolMemory, tokens: range, record: SourceRecord, size_bytes: int) -> int:
    """Of its first extent. The kernel checks no bounds, so this does."""
    extents, limit = record.extents, memory.size_bytes
    inside = all(0 <= e.offset_bytes <= e.offset_bytes + e.length_bytes <= limit for e in extents)
    if not inside or record.tokens != tokens or sum(e.length_bytes for e in extents) != size_bytes:
        raise GeometryError(f"{extents} are not the {size_bytes:,} bytes of tokens {tokens}")
    return memory.address + extents[0].offset_bytes
