"""Turns a request's positions and block tables into store jobs."""

from collections.abc import Iterable, Mapping

from vllm_kvplug.connector.jobs import Snapshot, Store, Tables
from vllm_kvplug.engines.vllm.admission import Admission
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.projection.regions import NULL_BLOCK


def snapshot_at(
    schema: Schema,
    admission: Admission,
    position: int,
    kind: PointKind,
    tables: Tables,
    state_blocks: Mapping[int, int],
) -> Snapshot | None:
    """None if vLLM has freed a block that the point needs.

    `state_blocks` names, by group, the states that do not lie in `tables`.
    """
    geometry, tables = schema.geometry, list(tables)
    for index, block in state_blocks.items():
        column = (position - 1) // geometry.groups[index].tokens_per_block
        tables[index] = [NULL_BLOCK] * column + [block]
    snapshot = Snapshot(schema.point(admission.chain.point_key(position), position, kind), tables)
    for index, table, tokens in snapshot.reads(geometry):
        columns = geometry.groups[index].columns(tokens)
        if columns.stop > len(table) or NULL_BLOCK in table[columns.start : columns.stop]:
            return None
    return snapshot


def store_up_to(
    admission: Admission,
    position: int,
    skip_chunks: int,
    tables: Tables,
    snapshots: Iterable[Snapshot | None],
) -> Store | None:
    """The chunks from `skip_chunks` to `position`, and `snapshots`. None if that is nothing."""
    kept = [snapshot for snapshot in snapshots if snapshot]
    depth = position // admission.chain.chunk_tokens
    if depth <= skip_chunks and not kept:
        return None
    admission.offered_chunks = max(admission.offered_chunks, depth)
    return Store(admission.chain.keys(position), min(skip_chunks, depth), tables, kept)
