"""Runs one rank's stores (reserve, copy, commit) and loads (pin, copy, release)."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.job_queue import JobQueue, Slices
from vllm_kvplug.connector.jobs import JobResult, LoadJob, StoreJob, Tables
from vllm_kvplug.connector.sibling_loads import SiblingLoader
from vllm_kvplug.errors import GeometryError, PoolError
from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.prefix.siblings import SiblingEntries
from vllm_kvplug.projection.regions import Projector, Region
from vllm_kvplug.rpc.protocol import NO_LEASE, Commit, Granted, Pin, Release, Reserve, Retain
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.transfer.block_records import resolve
from vllm_kvplug.transfer.copier import Blank, Copier, Copy, Pages, TiledPages
from vllm_kvplug.transfer.plain import copy_page

logger = logging.getLogger(__name__)

LOAD_SLICE_BYTES = 256 << 20
"""A load is copied in slices of about this size, and a smaller load may run between two. A faster
copier gets larger slices, since PCIe is idle while a slice is planned."""
MAX_QUEUED_SHARE, SLOW_STORE_S = 0.25, 1.0
"""Queued stores keep the engine's blocks. Once a store has taken this long, the queue is cut back
to this share of the engine's cache."""


class _Evicted(PoolError):
    pass


@dataclass(frozen=True, slots=True)
class _LocalShard:
    group_index: int
    projector: Projector
    pages: Pages


class Mover:
    """Loads and stores each have a thread and a connection, so a load never waits for a store.

    Call it from the engine's thread: a job starts once the device work queued so far is done.
    Its future never raises, and once it is done the job no longer touches the engine's pages.
    """

    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        scope: Scope,
        shards: Sequence[tuple[Shard, Pages]],
        copier: Copier,
        counts_hits: bool = True,
        tiled: Sequence[TiledPages] = (),
    ) -> None:
        """All ranks on a host run the same loads, so only the first of them `counts_hits`.

        `tiled` has the same shards, if they can be filled from a sibling's entries.
        """
        self.sibling_loader = SiblingLoader(tiled, copier)
        self._counts_hits = counts_hits
        self._geometry = schema.geometry
        self._copier = copier
        self._shards = {
            schema.shards.index(shard): _LocalShard(
                shard.group_index, Projector(shard.group, pages.layout, shard.dcp_rank), pages
            )
            for shard, pages in shards
        }
        self._chunk_bytes = sum(schema.chunk_bytes(shard) for shard, _ in shards)
        # vLLM's groups all view one allocation, so the largest view stands for the whole cache.
        # SGLang's are separate, so there this is less than the cache, and stores are shed sooner.
        layouts = (pages.layout for _, pages in shards)
        self._cache_bytes = max(
            (x.pages * x.rows_per_page * x.row_bytes for x in layouts), default=0
        )
        self._stores = JobQueue("store", PoolClient(settings, scope, map_memory=True))
        self._loads = JobQueue(
            "load", PoolClient(settings, scope, map_memory=True), smallest_first=True
        )

    def store(self, job: StoreJob) -> Future[JobResult]:
        """Its block copies are queued on the engine's stream before this returns."""
        try:
            for group_index, source, target in job.block_copies:
                for shard in self._shards.values():
                    if shard.group_index == group_index:
                        copy_page(shard.pages, source, target)
        except Exception:
            logger.exception("A state could not be copied to its spare block, and is not stored")
            job = replace(job, snapshots=())
        points = [snapshot.point for snapshot in job.snapshots]
        size_bytes = self._job_bytes(len(job.chain) - 1 - job.skip_chunks, points)
        start = partial(self._store, job=job, after=self._copier.mark())
        return self._stores.submit(start, size_bytes)

    def shed_stores(self) -> None:
        """Call in each step, so that a slow copier cannot keep the engine's blocks."""
        self._stores.shed(int(self._cache_bytes * MAX_QUEUED_SHARE), SLOW_STORE_S)

    def load(self, job: LoadJob, after: object = None) -> Future[JobResult]:
        """`after` is an earlier `Copier.mark`, if the load need not wait for the work since."""
        chunks = len(job.tokens) // self._geometry.chunk_tokens
        size_bytes = self._job_bytes(chunks, [job.point] if job.point else [])
        return self._loads.submit(
            partial(self._load, job=job, after=after or self._copier.mark()), size_bytes
        )

    def close(self) -> None:
        """Finish every job, then disconnect."""
        self._loads.close()
        self._stores.close()

    def _store(self, client: PoolClient, job: StoreJob, after: object) -> Slices:
        yield from ()  # A store is a single slice.
        size_bytes = self._write(client, job, after)
        if job.pin_s and (job.snapshots or not self._geometry.needs_point):
            points = [snapshot.point.key for snapshot in job.snapshots]
            client.call(Retain(job.chain, points, job.pin_s))
        return size_bytes

    def _write(self, client: PoolClient, job: StoreJob, after: object) -> int:
        self._check_groups(job.tables, *(snapshot.tables for snapshot in job.snapshots))
        regions = self._chunk_regions(job.tables, job.skip_chunks, len(job.chain) - 1)
        for snapshot in job.snapshots:
            for group_index, table, tokens in snapshot.reads(self._geometry):
                for shard in self._shards.values():
                    if shard.group_index == group_index:
                        shard.projector.check(table, tokens)

        points = [snapshot.point for snapshot in job.snapshots]
        parts = list(self._shards)
        granted = client.call(Reserve(job.chain, job.skip_chunks, points, parts, job.owner))
        if not isinstance(granted, Granted) or granted.lease == NO_LEASE:
            return 0
        try:
            copies = self._chunk_copies(granted.chunks, regions, job.skip_chunks)
            for slot in granted.points:
                snapshot = job.snapshots[slot.index]
                copies.append(self._point_copy(slot, snapshot.tables, snapshot.point.position))
            self._copier.store(client.memory, resolve(copies)[0], after)
        except Exception:
            client.call(Release(granted.lease))
            raise
        client.call(Commit(granted.lease))
        return _size_bytes(copies)

    def _load(self, client: PoolClient, job: LoadJob, after: object) -> Slices:
        self._check_groups(job.tables)
        if not (job.sibling or job.is_complete(self._geometry)):
            raise GeometryError(f"what was found cannot restore {job.tokens.stop:,} tokens")
        blanks = [
            Blank(s.pages, s.projector.rest_of_block(job.tables[s.group_index], job.tokens.stop))
            for s in self._shards.values()
        ]
        if job.sibling:
            return (yield from self._convert(client, job, job.sibling, blanks, after))
        return (yield from self._read(client, job, blanks, after, self._counts_hits))

    def _convert(
        self,
        client: PoolClient,
        job: LoadJob,
        sibling: SiblingEntries,
        blanks: list[Blank],
        after: object,
    ) -> Slices:
        """Our own chunks are a plain copy, so the sibling supplies only what lies past them."""
        geometry, (start, stop) = self._geometry, (job.tokens.start, job.tokens.stop)
        plain, size_bytes = range(start, min((len(job.chain) - 1) * geometry.chunk_tokens, stop)), 0
        if plain:
            try:
                size_bytes = yield from self._read(client, replace(job, tokens=plain), [], after)
            except _Evicted:
                plain = range(start)
        firsts = (
            plain.stop if group.in_chunks else geometry.point_span(group, stop).start
            for group in geometry.groups
        )
        tokens = [range(max(first, start), stop) for first in firsts]
        size_bytes += yield from self.sibling_loader.load(
            client, sibling, job.tables, tokens, after, self._counts_hits
        )
        self._copier.load(client.memory, [], blanks, after)
        return size_bytes

    def _read(
        self,
        client: PoolClient,
        job: LoadJob,
        blanks: list[Blank],
        after: object,
        counts_hit: bool = False,
    ) -> Slices:
        skip_chunks = job.tokens.start // self._geometry.chunk_tokens
        regions = self._chunk_regions(job.tables, skip_chunks, len(job.chain) - 1, job.tokens)
        point_key = job.point.key if job.point else None
        parts = list(self._shards)
        granted = client.call(Pin(job.chain, skip_chunks, point_key, parts, counts_hit))
        if not isinstance(granted, Granted):
            raise _Evicted("the entries were evicted after the lookup")
        try:
            self._check_nothing_is_missing(job, skip_chunks, granted)
            copies = self._chunk_copies(granted.chunks, regions, skip_chunks)
            if job.point:
                position = job.point.position
                copies += [
                    self._point_copy(s, job.tables, position, job.tokens) for s in granted.points
                ]
            copies, blanks = resolve(copies, blanks)
            memory, size_bytes = client.memory, _size_bytes(copies)
            left_bytes = size_bytes
            slice_bytes = LOAD_SLICE_BYTES * self._copier.relative_speed
            count = max(len(copies) * slice_bytes // max(left_bytes, 1), 1)
            while len(copies) > count:
                self._copier.load(memory, copies[:count], (), after)
                yield (left_bytes := left_bytes - _size_bytes(copies[:count]))
                copies = copies[count:]
            self._copier.load(memory, copies, blanks, after)
        finally:
            # A lease ends with its connection, so this reply proves that it lasted the copy.
            client.call(Release(granted.lease))
        return size_bytes

    def _job_bytes(self, chunks: int, points: Sequence[Point]) -> int:
        point_bytes = (
            size
            for point in points
            for part, size in enumerate(point.part_bytes)
            if part in self._shards
        )
        return max(chunks, 0) * self._chunk_bytes + sum(point_bytes)

    def _check_groups(self, *all_tables: Tables) -> None:
        for tables in all_tables:
            if len(tables) != len(self._geometry.groups):
                raise GeometryError(
                    f"{len(tables)} block tables for {len(self._geometry.groups)} groups"
                )

    def _check_nothing_is_missing(self, job: LoadJob, skip_chunks: int, granted: Granted) -> None:
        chunked = sum(s.projector.group.in_chunks for s in self._shards.values())
        chunks = chunked * max(len(job.chain) - 1 - skip_chunks, 0)
        points = sum(job.point.part_bytes[part] > 0 for part in self._shards) if job.point else 0
        if (len(granted.chunks), len(granted.points)) != (chunks, points):
            raise PoolError("the pool pinned other objects than were asked for")

    def _chunk_regions(
        self, tables: Tables, skip_chunks: int, depth: int, only: range | None = None
    ) -> dict[int, list[Region]]:
        """Per part, where each chunk after the first `skip_chunks` lies in pages."""
        size = self._geometry.chunk_tokens
        chunks = range(skip_chunks * size, depth * size, size)
        return {
            part: shard.projector.project_chunks(tables[shard.group_index], chunks, only)
            for part, shard in self._shards.items()
            if chunks and shard.projector.group.in_chunks
        }

    def _chunk_copies(
        self, slots: Sequence[Slot], regions: dict[int, list[Region]], skip_chunks: int
    ) -> list[Copy]:
        return [
            Copy(self._shards[s.part].pages, regions[s.part][s.index - 1 - skip_chunks], s.extents)
            for s in slots
        ]

    def _point_copy(
        self, slot: Slot, tables: Tables, position: int, only: range | None = None
    ) -> Copy:
        shard = self._shards[slot.part]
        stored = self._geometry.point_span(self._geometry.groups[shard.group_index], position)
        region = shard.projector.project(tables[shard.group_index], stored, only)
        return Copy(shard.pages, region, slot.extents)


def _size_bytes(copies: Sequence[Copy]) -> int:
    return sum(extent.length_bytes for copy in copies for extent in copy.extents)
