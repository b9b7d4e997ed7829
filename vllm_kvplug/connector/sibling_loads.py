"""The part of a load that comes from a sibling's entries: pin, convert, release."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.connector.job_queue import Slices
from vllm_kvplug.connector.jobs import Tables
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import MAX_ADVERTS, Advert
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.prefix.siblings import SiblingEntries, read_advert
from vllm_kvplug.rpc.protocol import Granted, Pin, Release
from vllm_kvplug.transfer.converter import Converter, SourceRecord, Staging
from vllm_kvplug.transfer.copier import Copier, TiledPages


class SiblingLoader:
    """Used from one thread."""

    def __init__(self, shards: Sequence[TiledPages], copier: Copier) -> None:
        self._shards = shards
        is_on_host = all(shard.pages.buffers[0].is_cpu for shard in shards)
        self.staging = None if is_on_host else Staging(copier, shards)
        self._converters = lru_cache(MAX_ADVERTS)(self._plan)

    def load(
        self,
        client: PoolClient,
        entries: SiblingEntries,
        tables: Tables,
        tokens: Sequence[range],
        after: object,
        counts_hit: bool,
    ) -> Slices:
        """`tokens` has those to fill in each group."""
        schema, converters = self._converters(entries.advert)
        parts = sorted({part for converter in converters for part in converter.parts})
        wanted = [tokens[shard.group_index] for shard in self._shards]
        chunked = (
            its_tokens.start
            for its_tokens, converter in zip(wanted, converters, strict=True)
            if any(schema.shards[part].group.in_chunks for part in converter.parts)
        )
        first = min(chunked, default=max(its_tokens.stop for its_tokens in tokens))
        skip_chunks, point = first // schema.geometry.chunk_tokens, entries.point
        namespace = entries.advert.namespace
        pin = Pin(
            entries.chain, skip_chunks, point.key if point else None, parts, counts_hit, namespace
        )
        if not isinstance(granted := client.call(pin), Granted):
            raise PoolError("the sibling's entries were evicted after the lookup")
        left_bytes = size_bytes = sum(
            len(s.projector.group.rows(its_tokens, s.projector.dcp_rank)) * s.pages.layout.row_bytes
            for its_tokens, s in zip(wanted, self._shards, strict=True)
        )
        try:
            records, memory = (
                _records(schema, granted, point.position if point else 0),
                client.memory,
            )
            for shard, converter in zip(self._shards, converters, strict=True):
                index = shard.group_index
                for done_bytes in converter.load(
                    memory, records, tables[index], tokens[index], after
                ):
                    if left_bytes := left_bytes - done_bytes:
                        yield left_bytes
        finally:
            client.call(Release(granted.lease))
        return size_bytes

    def _plan(self, advert: Advert) -> tuple[Schema, list[Converter]]:
        tiling, schema = read_advert(advert)
        return schema, [Converter(shard, tiling, self.staging) for shard in self._shards]


def _records(schema: Schema, granted: Granted, position: int) -> dict[int, list[SourceRecord]]:
    """By part, in the order of their tokens."""
    geometry, records = schema.geometry, defaultdict[int, list[SourceRecord]](list)
    for slot in granted.chunks:
        records[slot.part].append(SourceRecord(geometry.chunk_span(slot.index), slot.extents))
    for slot in granted.points:
        tokens = geometry.point_span(schema.shards[slot.part].group, position)
        records[slot.part].append(SourceRecord(tokens, slot.extents))
    return records
