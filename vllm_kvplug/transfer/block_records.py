"""Copies for a cache whose records hold whole blocks as they lie in memory.

That is how an opaque layout is stored. So when a layout becomes known, its records keep their keys
and bytes, and only a slot that starts or ends inside a block needs the new knowledge. Such a slot
holds each `Section`'s lanes in turn.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.projection.layout import PageLayout
from vllm_kvplug.projection.regions import Region, Span
from vllm_kvplug.shm.slots import Extent, Extents
from vllm_kvplug.transfer.copier import Blank, Copy, Pages
from vllm_kvplug.transfer.plan import span_table


@dataclass(frozen=True, slots=True)
class Section:
    """The layers of a group whose kernels cut a block into the same pages."""

    pages: Pages
    block_stride_pages: int
    """Page `i` of block `b` is `b * block_stride_pages + i`. Other layers may lie in between."""

    def spans(self, in_blocks: Iterable[Sequence[int]]) -> tuple[Span, ...]:
        page_rows, spans = self.pages.layout.rows_per_page, []
        for block, first_row, slot_row, rows in in_blocks:
            row, stop = first_row, first_row + rows
            while row < stop:
                page, page_row = divmod(row, page_rows)
                count = min(page_rows - page_row, stop - row)
                page += block * self.block_stride_pages
                spans.append(Span(page, page_row, slot_row + row - first_row, count))
                row += count
        return tuple(spans)


@dataclass(frozen=True, eq=False)
class BlockRecords(Pages):
    """Pages to project onto, each a block of rows. They have no buffers: see `resolve`."""

    blocks: Pages
    """The memory, with a whole block as a row."""
    sections: tuple[Section, ...]
    """The same memory, by token."""

    @classmethod
    def of(cls, blocks: Pages, sections: Sequence[Section], block_rows: int) -> "BlockRecords":
        planes = tuple(plane for section in sections for plane in section.pages.layout.planes)
        layout = PageLayout(blocks.layout.name, planes, block_rows, blocks.layout.pages)
        if block_rows * layout.row_bytes != blocks.layout.row_bytes:
            raise GeometryError(
                f"{block_rows:,} rows of {layout.row_bytes:,} bytes are not a block of "
                f"{blocks.layout.row_bytes:,} bytes"
            )
        return cls(layout, (), blocks, tuple(sections))

    def in_blocks(self, copy: Copy) -> Copy | None:
        """None unless the slot starts and ends on block boundaries.

        A load that stops inside a block gets the rest of it too, which the engine overwrites.
        """
        size, spans = self.layout.rows_per_page, span_table(copy.region.spans)
        if copy.region.slot_rows % size or ((spans[:, 1] - spans[:, 2]) % size).any():
            return None
        if spans[:, 1].any():
            raise GeometryError("a copy of whole blocks cannot start inside one")
        whole = spans // (1, 1, size, 1)
        whole[:, 3] = 1
        return Copy(self.blocks, Region(whole, copy.region.slot_rows // size), copy.extents)

    def in_sections(self, copy: Copy) -> Iterator[Copy]:
        start, rows = 0, copy.region.slot_rows
        for section in self.sections:
            stop = start + rows * section.pages.layout.row_bytes
            region = Region(section.spans(span_table(copy.region.spans).tolist()), rows)
            yield Copy(section.pages, region, _between(copy.extents, start, stop))
            start = stop


def resolve(copies: Iterable[Copy], blanks: Iterable[Blank] = ()) -> tuple[list[Copy], list[Blank]]:
    """The same work for a copier, with each `BlockRecords` replaced by its memory."""
    real_copies: list[Copy] = []
    filled: set[tuple[Pages, int]] = set()
    for copy in copies:
        if not isinstance(pages := copy.pages, BlockRecords):
            real_copies.append(copy)
        elif whole := pages.in_blocks(copy):
            real_copies.append(whole)
            filled.update((pages, int(block)) for block, *_ in whole.region.spans[-1:])
        else:
            real_copies += pages.in_sections(copy)
    real_blanks: list[Blank] = []
    for blank in blanks:
        if not isinstance(pages := blank.pages, BlockRecords):
            real_blanks.append(blank)
        elif spans := [span for span in blank.spans if (pages, span.page) not in filled]:
            real_blanks += (Blank(each.pages, each.spans(spans)) for each in pages.sections)
    return real_copies, real_blanks


def _between(extents: Extents, start: int, stop: int) -> Extents:
    """The bytes of a slot from `start` to `stop`."""
    kept, position = [], 0
    for extent in extents:
        first, last = max(start - position, 0), min(stop - position, extent.length_bytes)
        if first < last:
            kept.append(Extent(extent.offset_bytes + first, last - first))
        position += extent.length_bytes
    return tuple(kept)
