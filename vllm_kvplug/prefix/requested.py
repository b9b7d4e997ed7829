"""A client's own resume points: `"kv_transfer_params": {"kvplug": {"checkpoints": [N]}}`."""

from collections.abc import Mapping
from typing import NamedTuple

MAX_REQUESTED = 4


class Requested(NamedTuple):
    positions: list[int]
    ignored: int
    """How many values were malformed, outside `allowed`, or past the first `MAX_REQUESTED`."""


def read_requested(kv_transfer_params: object, allowed: range) -> Requested:
    """Never raises, and reads a bounded part of its input: any client can set the field."""
    values = kv_transfer_params
    for name in ("kvplug", "checkpoints"):
        if values is not None and not isinstance(values, Mapping):
            return Requested([], 1)
        values = values.get(name) if values else None
    if not isinstance(values, list | tuple):
        return Requested([], int(values is not None))
    positions = [
        value for value in values[:MAX_REQUESTED] if type(value) is int and value in allowed
    ]
    return Requested(positions, len(values) - len(positions))
