"""What a tier holds for one entry."""

from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.slots import record_extents
from vllm_kvplug.storage.markers import chunk_labels, kind_marker, point_labels, point_markers
from vllm_kvplug.storage.tier import Record, RecordId

BATCH_ENTRIES = 256
"""The most in one read or write."""

_ALL_PARTS = -1


def records_of(entry: Entry, part_bits: int = _ALL_PARTS) -> list[Record]:
    return [
        Record(RecordId(entry.key, entry.tree.scope.parts[part].label), record_extents(slot))
        for part, slot in enumerate(entry.slots)
        if slot and part_bits >> part & 1
    ]


def markers_of(entry: Entry) -> list[RecordId]:
    """One for each record that a search asks for but that has no bytes, and a point's signposts."""
    scope = entry.tree.scope
    labels = point_labels(scope) if entry.point else chunk_labels(scope)
    filled = {record.id.label for record in records_of(entry)}
    markers = [RecordId(entry.key, label) for label in labels if label not in filled]
    if entry.point and entry.parent:
        tail_tokens = entry.position % scope.chunk_tokens
        markers.append(kind_marker(entry.key, entry.point.kind))
        markers += point_markers(entry.parent.key, tail_tokens, scope.chunk_tokens)
    return markers
