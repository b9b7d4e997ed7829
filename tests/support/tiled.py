"""Deployments with no engine: each rank has pages, tiles and a mover on a real pool.

A test reads and writes the pages through torch views, which share no code with a conversion.
"""

import contextlib
import random
from dataclasses import dataclass, replace

import torch

from vllm_kvplug.connector.deployment import Deployment, WorkerInfo
from vllm_kvplug.connector.jobs import LoadJob, Snapshot, StoreJob
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.connector.portable import RankTiles
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain, derive_key, token_root
from vllm_kvplug.prefix.provenance import Provenance
from vllm_kvplug.prefix.queries import Announce
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.prefix.siblings import SiblingEntries
from vllm_kvplug.prefix.tiling import Keying
from vllm_kvplug.projection import tiles
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState, SlidingWindow
from vllm_kvplug.projection.layout import PageLayout, Plane
from vllm_kvplug.projection.regions import Projector
from vllm_kvplug.projection.tiles import Band, Lanes, StateShape, Stride, TpRank
from vllm_kvplug.transfer.copier import Pages, TiledPages
from vllm_kvplug.transfer.cpu import CpuCopier

ORDERS = ("token-major", "head-major", "keys apart", "transposed keys")
PROVENANCE = Provenance("engine", "1", {}, default_state_dtype="bfloat16")


@dataclass(frozen=True)
class Spec:
    layers: int = 2
    heads: int = 4
    dim: int = 8
    is_latent: bool = False
    window: int = 0
    """If not 0, there are as many window layers again."""
    state: StateShape | None = None
    state_layers: int = 2
    max_tokens: int = 200

    tp: int = 1
    dcp: int = 1
    interleave: int = 1
    block: int = 16
    chunk: int = 32
    order: str = "token-major"
    state_dtype: str = "float32"
    draft_columns: int = 0
    channels_first: bool = False
    state_is_transposed: bool = False
    provenance: Provenance = PROVENANCE
    step_tokens: int = 1

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def groups(self):
        groups = [FullAttention(self.block * self.dcp, self.dcp, self.interleave)]
        if self.window:
            groups.append(SlidingWindow(self.block, window_tokens=self.window))
        return groups + [RecurrentState(self.block)] * bool(self.state)


class Rank:
    """`views` has, per group, each layer's components as `[block, row, head, ...]`."""

    def __init__(self, spec, rank):
        self.spec, self.rank, self.views, self.held, self.tiled = spec, rank, [], [], []
        for index, group in enumerate(spec.groups):
            is_state, dcp_rank = group.is_recurrent, rank % group.dcp
            layers = spec.state_layers if is_state else spec.layers
            blocks = 2 if is_state else 2 + spec.max_tokens // group.tokens_per_block
            names = tuple(f"{index}.{layer}" for layer in range(layers))
            built = [(self._state if is_state else self._attention)(blocks) for _ in names]
            planes = tuple(replace(p, buffer=at) for at, b in enumerate(built) for p in b[2])
            layout = PageLayout(spec.order, planes, group.rows_per_block, blocks)
            pages = Pages(layout, tuple(each[0] for each in built))
            _, _, its_planes, its_tiles = built[0]
            lanes = tuple(Lanes(plane.lanes, plane.row_bytes) for plane in its_planes)
            label = f"{group.kind} {[tile.first_head for tile in its_tiles]} {dcp_rank}"
            self.held.append((Shard(label, index, group, layout.row_bytes, dcp_rank), pages))
            bands = (Band(names, lanes, tuple(its_tiles)),)
            self.tiled.append(TiledPages(index, Projector(group, layout, dcp_rank), pages, bands))
            self.views.append({name: each[1] for name, each in zip(names, built, strict=True)})

    def share(self, total):
        count = max(total // self.spec.tp, 1)
        return slice(first := self.rank * total // self.spec.tp, first + count)

    def _attention(self, blocks):
        spec, rows, dim = self.spec, self.spec.block, self.spec.dim
        names = ["latent"] if spec.is_latent else ["key", "value"]
        heads = TpRank(self.rank, spec.tp).heads(spec.heads)
        count, parts, size = len(heads), len(names), 2 * dim
        memory = torch.full((blocks, rows * count * parts * dim), -1, dtype=torch.int16)
        page = memory[0].nbytes

        def tile(part, *place, heads=heads):
            return tiles.row_tile(names[part], "bfloat16", (spec.heads, dim), heads, *place)

        if spec.order == "token-major":
            views = memory.view(blocks, rows, count, parts, dim).unbind(3)
            planes = [Plane(0, 0, page, count * parts * size)]
            its = [tile(p, Stride(0, parts * size), 0, p * size) for p in range(parts)]
        elif spec.order == "head-major":
            views = memory.view(blocks, count, rows, parts, dim).transpose(1, 2).unbind(3)
            planes = [Plane(0, 0, page, parts * size, count, page // count)]
            its = [tile(p, Stride(1, 0), 0, p * size) for p in range(parts)]
        elif spec.order == "keys apart":
            views = memory.view(parts, blocks, rows, count, dim).unbind(0)
            apart = page // parts
            planes = [Plane(0, p * blocks * apart, apart, count * size) for p in range(parts)]
            its = [tile(p, Stride(0, size), p) for p in range(parts)]
        else:
            keys, values = memory.view(blocks, count, 2, rows * dim).unbind(2)
            keys, values = keys.unflatten(2, (dim, rows)), values.unflatten(2, (rows, dim))
            views, planes, its = (keys.permute(0, 3, 1, 2), values.transpose(1, 2)), [], []
            for at in range(count):
                start, one = at * 2 * rows * size, heads[at : at + 1]
                planes.append(Plane(0, start, page, 2, dim, rows * 2))
                planes.append(Plane(0, start + rows * size, page, size))
                its += [tile(p, Stride(0, 0), 2 * at + p, 0, not p, heads=one) for p in (0, 1)]
        views = {name: (view, spec.heads) for name, view in zip(names, views, strict=True)}
        return memory.view(torch.uint8).flatten(), views, planes, its

    def _state(self, blocks):
        spec, state, tp = self.spec, self.spec.state, TpRank(self.rank, self.spec.tp)
        keys, values = (state.groups, state.state_dim), (state.heads, state.head_dim)
        parts = [values, keys, keys] if state.family == "mamba2" else [keys, keys, values]
        widths = [max(total // spec.tp, 1) * dim for total, dim in parts]
        taps, dtype = state.conv_kernel - 1, getattr(torch, spec.state_dtype)
        conv_shape = (taps + spec.draft_columns, sum(widths))[:: -1 if spec.channels_first else 1]
        shape = state.heads // spec.tp, state.head_dim, state.state_dim
        conv_bytes = 2 * conv_shape[0] * conv_shape[1]
        page = conv_bytes + dtype.itemsize * shape[0] * shape[1] * shape[2]
        memory = torch.full((blocks, page), 255, dtype=torch.uint8)

        conv = memory[:, :conv_bytes].view(torch.int16).unflatten(1, conv_shape)
        conv = (conv.transpose(1, 2) if spec.channels_first else conv)[:, :taps]
        views = {
            f"conv {at}": (part.unflatten(2, (-1, dim)).transpose(1, 2)[:, None], total)
            for at, (part, (total, dim)) in enumerate(
                zip(conv.split(widths, 2), parts, strict=True)
            )
        }
        temporal = memory[:, conv_bytes:].view(dtype)
        if spec.state_is_transposed:
            temporal = temporal.unflatten(1, (shape[0], shape[2], shape[1])).mT
        else:
            temporal = temporal.unflatten(1, shape)
        views["temporal"] = temporal[:, None], state.heads
        described = spec.state_dtype, shape, conv_bytes, spec.state_is_transposed
        its = [
            *tiles.conv_tiles(state, tp, "bfloat16", conv_shape, spec.channels_first),
            tiles.temporal_tile(state, tp, *described),
        ]
        return memory.flatten(), views, [Plane(0, 0, page, page)], its


class TiledDeployment(contextlib.ExitStack):
    def __init__(self, spec, pool=None, copier=None):
        super().__init__()
        self.spec, self.ranks = spec, [Rank(spec, rank) for rank in range(spec.tp)]
        weights = derive_key(spec.layers, spec.heads, spec.dim, spec.window, spec.state)
        key, workers = derive_key(repr(spec)), []
        for rank in self.ranks:
            described = RankTiles.of(weights, spec.provenance, rank.held, rank.tiled)
            shards = tuple(shard for shard, _ in rank.held)
            workers.append(WorkerInfo(rank.rank, "host", key, shards, tiles=described))
        geometry = Geometry.of(spec.groups, spec.chunk)
        self.deployment = Deployment.of(geometry, workers, "model", Keying(0, 0, spec.step_tokens))
        self.schema, self.scope = self.deployment.schema, self.deployment.scopes["host"]
        self.model, self.advert = self.deployment.advert
        self.movers = []
        if pool:
            pool.client(self.scope).call(Announce(self.model, self.advert))
            for rank in self.ranks:
                parts = rank.held, copier or CpuCopier(), not rank.rank, rank.tiled
                self.movers.append(Mover(pool.settings, self.schema, self.scope, *parts))
                self.callback(self.movers[-1].close)
        blocks = [pages.layout.pages - 1 for _, pages in self.ranks[0].held]
        self.tables = [random.Random(0).sample(range(1, count + 1), count) for count in blocks]
        if spec.state:
            self.tables[-1] *= spec.max_tokens

    def chain(self, tokens):
        return Chain(token_root(self.deployment.namespace, None, None), tokens, self.spec.chunk)

    def entries(self, tokens, position):
        chain, has_point = self.chain(tokens), self.schema.geometry.has_point_at(position)
        point = self.schema.point(chain, position, PointKind.END) if has_point else None
        return SiblingEntries(self.advert, chain.keys(position), point)

    def store(self, tokens, position):
        entries = self.entries(tokens, position)
        snapshots = [Snapshot(entries.point, self.tables)] if entries.point else []
        for mover in self.movers:
            assert mover.store(StoreJob(entries.chain, 0, self.tables, snapshots)).result().ok

    def job_from(self, writer, tokens, wanted, own_chunks=0):
        entries = writer.entries(tokens, wanted.stop)
        if writer is self:
            return LoadJob(entries.chain, entries.point, wanted, self.tables)
        own = self.chain(tokens).keys(own_chunks * self.spec.chunk)
        return LoadJob(own, None, wanted, self.tables, entries)

    def load(self, job):
        """Whether every rank succeeded."""
        results = [mover.load(job).result() for mover in self.movers]
        return all(result.ok for result in results)

    def compute(self, tokens):
        """Write what the model would, for the tokens in this range."""
        for view, index, values in self._values(tokens):
            view[index] = values

    def holds(self, tokens, ranks=None):
        return all(view[at].equal(values) for view, at, values in self._values(tokens, ranks))

    def _values(self, tokens, ranks=None):
        for rank in ranks or self.ranks:
            for index, group in enumerate(self.spec.groups):
                span = range(tokens.stop) if group.in_chunks else group.point_span(tokens.stop, 1)
                held = torch.arange(max(span.start, tokens.start), tokens.stop)
                turn = held // group.interleave
                held, turn = (x[turn % group.dcp == rank.rank % group.dcp] for x in (held, turn))
                local = turn // group.dcp * group.interleave + held % group.interleave
                blocks = torch.tensor(self.tables[index])[local // self.spec.block]
                rows = local % self.spec.block * (not group.is_recurrent)
                for layer, views in rank.views[index].items():
                    for name, (view, heads) in views.items():
                        shape = self.spec.max_tokens if not group.is_recurrent else 1, heads
                        truth = _truth((layer, name), (*shape, *view.shape[3:]), view.dtype)
                        values = truth[held * (not group.is_recurrent), rank.share(heads)]
                        yield view, (blocks, rows), values


def _truth(name, shape, dtype):
    """A float32 state gets values that bfloat16 holds exactly."""
    generator = torch.Generator().manual_seed(int.from_bytes(derive_key(name)[:4]))
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).bfloat16().to(dtype)
    return torch.randint(1, 1 << 15, shape, generator=generator, dtype=dtype)
