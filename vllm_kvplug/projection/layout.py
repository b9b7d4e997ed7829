"""Where the rows of a page lie in memory.

A *lane* is a contiguous run of bytes with one piece of each row of a page. Token-major KV has one
lane, head-major KV has one per head, and transposed keys have one per channel.
A slot holds the same lanes in the same order, back to back, whatever the block size.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Plane:
    """Evenly spaced lanes of one layer.

    Row `r` of lane `l` of page `p` is the `row_bytes` bytes at
    `offset_bytes + p * page_stride_bytes + l * lane_stride_bytes + r * row_bytes`.
    """

    buffer: int
    """Which of the group's allocations the offset refers to."""
    offset_bytes: int
    page_stride_bytes: int
    row_bytes: int
    lanes: int = 1
    lane_stride_bytes: int = 0


@dataclass(frozen=True, slots=True)
class PageLayout:
    """One group's layers on one rank. A page is a block, or one kernel block of it."""

    name: str
    """Names the order of bytes in a slot. Layouts whose slots differ have different names."""
    planes: tuple[Plane, ...]
    rows_per_page: int
    pages: int

    @property
    def row_bytes(self) -> int:
        """The bytes of one row, over all layers."""
        return sum(plane.lanes * plane.row_bytes for plane in self.planes)
