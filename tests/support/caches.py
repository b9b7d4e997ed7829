"""Random caches, and a token-by-token account of where their bytes lie.

The account shares no arithmetic with the projection: it deals tokens out one by one, as an engine
does, and reads addresses off an array that is shaped like the engine's cache.
"""

import math
from collections import Counter

import numpy as np

from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState, SlidingWindow
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Projector

AXIS_ORDERS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
UNUSED = -1


def random_group(rng):
    kind = rng.choice([FullAttention, SlidingWindow, RecurrentState])
    if kind is RecurrentState:
        return kind(rng.randint(1, 40))
    dcp, interleave, tokens_per_row = (rng.choice([1, 1, 2, 3, 4]) for _ in range(3))
    block = dcp * math.lcm(interleave, tokens_per_row) * rng.randint(1, 8)
    window = [rng.randint(1, 2 * block)] if kind is SlidingWindow else []
    opaque = rng.randrange(6) == 5
    return kind(block, dcp, interleave, tokens_per_row, opaque, *window)


class RandomCache:
    """One rank's cache for one group, in one buffer, and one request's block table."""

    def __init__(self, rng):
        self._rng = rng
        self.group = group = random_group(rng)
        self.rank = rng.randrange(group.dcp)
        columns = rng.randint(1, 4)
        blocks = 1 + columns + rng.randint(0, 2)
        self.table = rng.sample(range(1, blocks), columns)
        if rng.randrange(3) == 0:
            self.table.sort()
        self.tokens = columns * group.tokens_per_block

        self._whole_blocks = group.opaque or group.is_recurrent
        rows = group.tokens_per_block // group.dcp // group.tokens_per_row
        rows = 1 if self._whole_blocks else rows
        self._page_rows = rng.choice([n for n in range(rows, 0, -1) if rows % n == 0])
        self._block_pages = rows // self._page_rows
        self._lanes = self._allocate(blocks * self._block_pages)
        planes = tuple(_plane(lanes) for lanes in self._lanes)
        self.layout = PageLayout("random", planes, self._page_rows, blocks * self._block_pages)
        self.projector = Projector(group, self.layout, self.rank)

    def _allocate(self, pages):
        """For each plane, the address of every byte, by page, lane, row and byte of the row."""
        rng = self._rng
        order = rng.choice([*AXIS_ORDERS, "CPU backend"])
        layers, heads, rows = rng.randint(1, 3), rng.randint(1, 3), self._page_rows
        start = rng.randint(0, 70)
        if order == "CPU backend":
            dim = rng.randint(1, 9)
            cache = _addresses(start, (layers, pages, heads, 2, rows * dim * 2))
            planes = []
            for layer, head in np.ndindex(layers, heads):
                planes.append(cache[layer, :, head, 0].reshape(pages, dim, rows, 2))
                planes.append(cache[layer, :, head, 1].reshape(pages, 1, rows, dim * 2))
        else:
            content = rng.choice([1, 7, 64, 100, 513])
            sizes = {"L": layers, "B": pages, "H": heads, "N": rows, "C": content}
            cache = _addresses(start, [sizes[axis] for axis in order])
            planes = list(cache.transpose([order.index(axis) for axis in "LBHNC"]))
            if order.endswith("NHC"):
                planes = [p.transpose(0, 2, 1, 3).reshape(pages, 1, rows, -1) for p in planes]
        self.size_bytes = start + cache.size + rng.randint(0, 70)
        return planes

    def random_ranges(self):
        """The tokens of a chunk, of a resume point or of neither, and perhaps a part of them."""
        rng, group = self._rng, self.group
        step = group.position_step_tokens

        def position(low=0):
            return step * rng.randint(low, self.tokens // step)

        geometry = Geometry.of([group], preferred_chunk_tokens=rng.randint(1, self.tokens))
        stored = geometry.point_span(group, position(1))
        if group.in_chunks and rng.randrange(2):
            stored = geometry.chunk_span(rng.randint(1, self.tokens // geometry.chunk_tokens))
        elif not group.is_recurrent and rng.randrange(2):
            stored = range(*sorted([position(), position()]))
        return stored, range(*sorted([position(), position()])) if rng.randrange(2) else None

    def slot_addresses(self, stored, only=None):
        """Where each byte of a slot lies in the buffer: `UNUSED` for tokens not in `only`."""
        rows = {}
        for token, row in self._deal():
            if token in stored:
                rows[row] = only is None or token in only
        page, page_row = np.array(list(rows), int).reshape(-1, 2).T
        wanted = np.array(list(rows.values()), bool)[:, None]
        by_lane = (lanes[page, :, page_row].transpose(1, 0, 2) for lanes in self._lanes)
        return np.concatenate([np.where(wanted, a, UNUSED).ravel() for a in by_lane])

    def rest_of_block_addresses(self, position):
        if self.group.is_recurrent:
            return np.array([], int)
        stop = position
        while stop % self.group.tokens_per_block:
            stop += 1
        return self.slot_addresses(range(position, stop))

    def _deal(self):
        """Each token that this rank holds, with its page and its row in that page."""
        group, held = self.group, Counter()
        for token in range(self.tokens):
            block = self.table[token // group.tokens_per_block]
            if self._whole_blocks:
                yield token, (block, 0)
            elif token // group.interleave % group.dcp == self.rank:
                page, row = divmod(held[block] // group.tokens_per_row, self._page_rows)
                yield token, (block * self._block_pages + page, row)
                held[block] += 1


def _addresses(start, shape):
    return start + np.arange(math.prod(shape)).reshape(shape)


def _plane(addresses):
    _, lanes, _, row_bytes = addresses.shape
    first = int(addresses[0, 0, 0, 0])
    page_stride = int(addresses[1, 0, 0, 0]) - first
    lane_stride = int(addresses[0, 1, 0, 0]) - first if lanes > 1 else 0
    return Plane(0, first, page_stride, row_bytes, lanes, lane_stride)
