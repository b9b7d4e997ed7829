"""What a tier holds for one entry."""

from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.slots import record_extents
from vllm_kvplug.storage.markers import chunk_labels, kind_marker, point_labels, point_markers
from vllm_kvplug.storage.tier import Record, RecordId

BATCH_ENTRIES = 256
"""The most entries per read or write."""

_ALL_PARTS = -1


def records_of(entry: Entry, part_bits: int = _ALL_PARTS) -> list[Record]:
    return [
        Record(RecordId(entry.key, entry.tree.scope.parts[part].label), record_extents(slot))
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
    if entry.point and entry.parent:
        markers += point_markers(entry.parent.key, entry.position, entry.tree.scope.chunk_tokens)
    return markers
