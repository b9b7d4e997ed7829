"""What a tier holds for one entry."""

from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.slots import record_extents
from vllm_kvplug.storage.markers import (
    SPANS,
    cell_marker,
    chunk_labels,
    kind_marker,
    point_labels,
    span_marker,
)
from vllm_kvplug.storage.tier import Origin, Record, RecordId

BATCH_ENTRIES = 256
"""The most entries per read or write."""

_ALL_PARTS = -1


def records_of(entry: Entry, part_bits: int = _ALL_PARTS) -> list[Record]:
    origin = Origin(entry.namespace.digest, entry.namespace.cleared_at_ns, entry.stored_at)
    parts = entry.tree.scope.parts
    return [
        Record(RecordId(entry.key, parts[part].label), record_extents(slot), origin)
        for part, slot in enumerate(entry.slots)
        if slot and part_bits >> part & 1
    ]


def labels_of(entry: Entry) -> list[str]:
    """The labels that a search expects under the entry's own key."""
    if entry.point:
        return [*point_labels(entry.tree.scope), kind_marker(entry.key, entry.point.kind).label]
    return chunk_labels(entry.tree.scope) if entry.parent else []


def markers_of(entry: Entry) -> list[RecordId]:
    """One for each expected label that has no record, and those that lead to a resume point."""
    filled = {record.id.label for record in records_of(entry)}
    markers = [RecordId(entry.key, label) for label in labels_of(entry) if label not in filled]
    return markers + markers_leading_to(entry)


def markers_leading_to(entry: Entry) -> list[RecordId]:
    """None for a chunk."""
    if entry.point is None or (chunk := entry.parent) is None:
        return []
    markers = [cell_marker(entry.point.cell)] if entry.point.cell else []
    # Without states or windows, only the last stored chunk is searched for points.
    for span in SPANS if entry.tree.scope.needs_point else SPANS[:1]:
        while chunk.depth % span and chunk.parent is not None:
            chunk = chunk.parent
        markers.append(span_marker(chunk.key, span))
    return markers
