"""What a rank's rows mean, in the model's terms. This module alone knows how TP splits a cache.

A layer's cache has named *components*: key and value, MLA's latent, or the parts of a state. Per
row, a component is `[heads, a, b]` values. A *tile* is the heads of it that one rank holds, and
where those lie in the rank's planes. Tiles are a stored format: see docs/formats.md.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from vllm_kvplug.errors import GeometryError

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
TEMPORAL = "temporal state"

Count = Annotated[int, Meta(ge=1, le=1 << 30)]
Index = Annotated[int, Meta(ge=0, le=1 << 30)]


class Stride(NamedTuple):
    """From one index of an axis to the next: so many lanes on, and so many bytes along the row."""

    lanes: Index
    row_bytes: Index


class Lanes(NamedTuple):
    """A plane's shape, which is the same in pages and in a record."""

    lanes: Count
    row_bytes: Count


class Tile(Struct, frozen=True, array_like=True):
    component: str
    dtype: str
    shape: tuple[Count, Count, Count]
    """Over all ranks."""
    first_head: Index
    head_count: Count
    plane: Index
    """Among its layer's planes."""
    offset_bytes: Index
    """In a row of that plane's first lane."""
    strides: tuple[Stride, Stride, Stride]

    @property
    def heads(self) -> range:
        return range(self.first_head, self.first_head + self.head_count)

    @property
    def size_bytes(self) -> int:
        return self.head_count * self.shape[1] * self.shape[2] * ITEM_BYTES[self.dtype]


class Band(Struct, frozen=True, array_like=True):
    """Consecutive layers of a shard, each with the same planes and tiles."""

    layers: tuple[str, ...]
    planes: tuple[Lanes, ...]
    tiles: tuple[Tile, ...]

    def __post_init__(self) -> None:
        for tile in self.tiles:
            if tile.dtype not in ITEM_BYTES or not self._holds(tile):
                raise GeometryError(f"the {tile.component} lies outside its layer's rows")

    def _holds(self, tile: Tile) -> bool:
        if tile.plane >= len(self.planes) or tile.heads.stop > tile.shape[0]:
            return False
        axes = list(zip((tile.head_count, *tile.shape[1:]), tile.strides, strict=True))
        last_lane = sum((size - 1) * stride.lanes for size, stride in axes)
        last_byte = tile.offset_bytes + sum((size - 1) * stride.row_bytes for size, stride in axes)
        plane = self.planes[tile.plane]
        return last_lane < plane.lanes and last_byte + ITEM_BYTES[tile.dtype] <= plane.row_bytes


class TpRank(NamedTuple):
    rank: int
    size: int

    def heads(self, total: int) -> range:
        """Heads are dealt out in order. If there are too few, consecutive ranks repeat one."""
        if total % self.size and self.size % total:
            raise GeometryError(f"TP {self.size} does not divide {total} heads")
        first = self.rank * total // self.size
        return range(first, first + max(total // self.size, 1))


class StateShape(NamedTuple):
    """Of one layer over all ranks. GDN's and KDA's key heads are Mamba2's groups."""

    family: str
    heads: int
    head_dim: int
    state_dim: int
    groups: int
    conv_kernel: int

    @property
    def conv_parts(self) -> list[tuple[str, int, int]]:
        """Each part's name, heads and channels per head. A rank holds its share of each in turn."""
        values, keys = (self.heads, self.head_dim), (self.groups, self.state_dim)
        if self.family == "mamba2":
            return [("conv x", *values), ("conv B", *keys), ("conv C", *keys)]
        return [("conv q", *keys), ("conv k", *keys), ("conv v", *values)]


def row_tile(
    component: str,
    dtype: str,
    shape: tuple[int, int],
    heads: range,
    head_stride: Stride,
    plane: int = 0,
    offset_bytes: int = 0,
    is_transposed: bool = False,
) -> Tile:
    """Keys, values or a latent of `[heads, dim]`. If `is_transposed`, each channel is a lane."""
    channel = Stride(1, 0) if is_transposed else Stride(0, ITEM_BYTES[dtype])
    sizes, strides = (shape[0], 1, shape[1]), (head_stride, Stride(0, 0), channel)
    return Tile(component, dtype, sizes, heads.start, len(heads), plane, offset_bytes, strides)


def conv_tiles(
    state: StateShape, tp: TpRank, dtype: str, held: Sequence[int], channels_first: bool
) -> list[Tile]:
    """Of a tensor of shape `held`. Its columns past the kernel's are for drafts, and hold none."""
    channels, columns = held if channels_first else reversed(held)
    item_bytes, taps = ITEM_BYTES[dtype], state.conv_kernel - 1
    tap_bytes, channel_bytes = item_bytes * channels, item_bytes
    if channels_first:
        tap_bytes, channel_bytes = item_bytes, item_bytes * columns
    tiles, first = [], 0
    for name, total, dim in state.conv_parts:
        heads, offset_bytes = tp.heads(total), first * channel_bytes
        strides = Stride(0, dim * channel_bytes), Stride(0, tap_bytes), Stride(0, channel_bytes)
        shape = total, taps, dim
        tiles.append(Tile(name, dtype, shape, heads.start, len(heads), 0, offset_bytes, strides))
        first += len(heads) * dim
    if first != channels or columns < taps:
        raise GeometryError(f"a conv state of shape {tuple(held)} is not what the config describes")
    return tiles


def temporal_tile(
    state: StateShape,
    tp: TpRank,
    dtype: str,
    held: Sequence[int],
    offset_bytes: int = 0,
    is_transposed: bool = False,
) -> Tile:
    """Of a tensor of shape `held`. If `is_transposed`, its kernels swap the last two axes."""
    heads, rows, columns = tp.heads(state.heads), state.head_dim, state.state_dim
    if tuple(held) != (len(heads), rows, columns):
        raise GeometryError(f"a state of shape {tuple(held)} is not what the config describes")
    head, row, column = (
        Stride(0, items * ITEM_BYTES[dtype])
        for items in (rows * columns, *((1, rows) if is_transposed else (columns, 1)))
    )
    shape, strides = (state.heads, rows, columns), (head, row, column)
    return Tile(TEMPORAL, dtype, shape, heads.start, len(heads), 0, offset_bytes, strides)


def merge_bands(bands: Iterable[Band]) -> tuple[Band, ...]:
    alike = groupby(bands, key=lambda band: (band.planes, band.tiles))
    return tuple(
        Band(tuple(layer for band in run for layer in band.layers), *form) for form, run in alike
    )


def planes_of(bands: Iterable[Band]) -> list[Lanes]:
    return [plane for band in bands for _ in band.layers for plane in band.planes]


def placed_tiles(bands: Iterable[Band]) -> Iterator[tuple[str, Tile, int]]:
    """Each tile of a shard, with its layer and the index of its plane among the shard's."""
    first_plane = 0
    for band in bands:
        for layer in band.layers:
            yield from ((layer, tile, first_plane + tile.plane) for tile in band.tiles)
            first_plane += len(band.planes)
