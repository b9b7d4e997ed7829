"""The projection: a token range and a block table give the rows of one rank's pages."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec import Struct

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.kinds import Group
from vllm_kvplug.projection.layout import PageLayout

NULL_BLOCK = 0
"""The engine's placeholder for a column with no data. It is never read or written."""


class Span(NamedTuple):
    """Adjacent rows of one page, and where they lie in each lane of a slot."""

    page: int
    page_row: int
    slot_row: int
    rows: int


class Region(Struct, frozen=True, gc=False):
    """Some or all of a slot's rows, placed in pages."""

    spans: tuple[Span, ...] | npt.NDArray[np.int64]
    """An array has one row per span."""
    slot_rows: int


@dataclass(frozen=True, slots=True)
class Projector:
    """Projects tokens onto the pages that one rank holds for one group."""

    group: Group
    layout: PageLayout
    dcp_rank: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.dcp_rank < self.group.dcp:
            raise GeometryError(f"rank {self.dcp_rank} is outside DCP {self.group.dcp}")
        if self.group.rows_per_block % self.layout.rows_per_page:
            raise GeometryError(
                f"a {self.group.kind} block of {self.group.rows_per_block:,} rows is not made of "
                f"whole pages of {self.layout.rows_per_page:,} rows"
            )

    def check(self, table: Sequence[int], tokens: range) -> None:
        """Refuse `tokens` unless each lies in a real block and no row is split."""
        self._blocks(table, tokens)

    def project(self, table: Sequence[int], stored: range, only: range | None = None) -> Region:
        """Map a slot that holds the tokens `stored` onto pages. `only` selects some of them."""
        tokens = self._part(stored, only)
        self.check(table, tokens)
        slot_rows = self.group.rows(stored, self.dcp_rank)
        spans = self._spans(table, self.group.rows(tokens, self.dcp_rank), slot_rows.start)
        return Region(spans, len(slot_rows))

    def project_chunks(
        self, table: Sequence[int], chunks: range, only: range | None = None
    ) -> list[Region]:
        """`project` for consecutive chunks, whose first tokens are `chunks`, all at once.

        A long prompt has thousands of spans, and this makes no Python object for each.
        """
        tokens = self._part(range(chunks.start, chunks.start + len(chunks) * chunks.step), only)
        blocks = self._blocks(table, tokens)
        wanted = self.group.rows(tokens, self.dcp_rank)
        slot_rows = len(self.group.rows(range(chunks.step), self.dcp_rank))
        slot_starts = (chunks.start // chunks.step + np.arange(len(chunks) + 1)) * slot_rows
        page_rows, block_pages = self.layout.rows_per_page, self._pages_per_block
        page_starts = np.arange(wanted.start + -wanted.start % page_rows, wanted.stop, page_rows)
        slot_edges = np.minimum(np.maximum(slot_starts, wanted.start), wanted.stop)
        edges = np.concatenate([page_starts, slot_edges])
        edges.sort(kind="stable")
        edges = edges[np.append(True, edges[1:] != edges[:-1])]  # `np.unique` is 10 times slower.

        row = edges[:-1]  # Division is numpy's fast path here, and `%` and `divmod` are not.
        page, slot = row // page_rows, row // slot_rows
        column = page // block_pages
        block = blocks[column - self.group.columns(tokens).start]
        spans = np.empty((len(row), 4), np.int64)
        spans[:, 0], spans[:, 1] = page + (block - column) * block_pages, row - page * page_rows
        spans[:, 2], spans[:, 3] = row - slot * slot_rows, edges[1:] - row
        bounds = row.searchsorted(slot_starts).tolist()
        return [Region(spans[first:stop], slot_rows) for first, stop in pairwise(bounds)]

    def locate(
        self, table: Sequence[int], tokens: range
    ) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
        """The page of each row that this rank holds for `tokens`, and its place in that page."""
        blocks, wanted = self._blocks(table, tokens), self.group.rows(tokens, self.dcp_rank)
        rows = np.arange(wanted.start, wanted.stop)
        page = rows // self.layout.rows_per_page
        column = page // self._pages_per_block
        block = blocks[column - self.group.columns(tokens).start]
        in_page = rows - page * self.layout.rows_per_page
        return page + (block - column) * self._pages_per_block, in_page

    def rest_of_block(self, table: Sequence[int], position: int) -> tuple[Span, ...]:
        """The rows from `position` to the end of its block, if it lies inside one."""
        rest_tokens = -position % self.group.tokens_per_block
        if self.group.is_recurrent or not self.group.is_stored or not rest_tokens:
            return ()
        return tuple(self.project(table, range(position, position + rest_tokens)).spans)

    def _blocks(self, table: Sequence[int], tokens: range) -> npt.NDArray[np.int64]:
        """The checked blocks that hold `tokens`."""
        self._check_range(tokens)
        columns = self.group.columns(tokens)
        if columns.stop > len(table):
            raise GeometryError(
                f"tokens [{tokens.start}, {tokens.stop}) need {columns.stop} blocks, "
                f"and the block table is short: it has {len(table)}"
            )
        count = self.layout.pages // self._pages_per_block
        with suppress(struct.error):  # A number past 64 bits.
            packed = struct.pack(f"{len(columns)}q", *table[columns.start : columns.stop])
            blocks = np.frombuffer(packed, np.int64)  # Twice as fast as numpy's own conversions.
            if not columns or NULL_BLOCK < blocks.min() <= blocks.max() < count:
                return blocks
        column = next(column for column in columns if not NULL_BLOCK < table[column] < count)
        raise GeometryError(
            f"column {column} of the block table is block {table[column]}, "
            f"which is not between 1 and {count - 1}"
        )

    def _part(self, stored: range, only: range | None) -> range:
        if only is None:
            return stored
        self._check_range(stored)
        start = max(stored.start, only.start)
        return range(start, max(start, min(stored.stop, only.stop)))

    def _check_range(self, tokens: range) -> None:
        if not 0 <= tokens.start <= tokens.stop:
            raise GeometryError(f"tokens [{tokens.start}, {tokens.stop}) are not a range")
        step = self.group.position_step_tokens
        if tokens.start % step or tokens.stop % step:
            raise GeometryError(
                f"tokens [{tokens.start}, {tokens.stop}) split a row of {step:,} tokens"
            )
        if self.group.is_recurrent and len(self.group.columns(tokens)) > 1:
            raise GeometryError(f"tokens [{tokens.start}, {tokens.stop}) span more than one state")

    @property
    def _pages_per_block(self) -> int:
        return self.group.rows_per_block // self.layout.rows_per_page

    def _spans(self, table: Sequence[int], wanted: range, first_slot_row: int) -> tuple[Span, ...]:
        rows_per_page, pages_per_block = self.layout.rows_per_page, self._pages_per_block
        row, stop, spans = wanted.start, wanted.stop, []
        while row < stop:
            page, page_row = divmod(row, rows_per_page)
            column, page_in_block = divmod(page, pages_per_block)
            rows = min(rows_per_page - page_row, stop - row)
            physical_page = table[column] * pages_per_block + page_in_block
            spans.append(Span(physical_page, page_row, row - first_slot_row, rows))
            row += rows
        return tuple(spans)
