"""What a client asks of the cache, as in `"kv_transfer_params": {"kvplug": {"store": false}}`.

Any client can set these fields, so the readers never raise, and read a bounded part of their input.
"""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from vllm_kvplug.prefix.owner import MAX_PIN_S

MAX_REQUESTED = 4
DEFAULT_PIN_S = 300


class Requested(NamedTuple):
    positions: list[int]
    ignored: int
    """How many values were malformed, outside `allowed`, or past the first `MAX_REQUESTED`."""


def read_requested(kv_transfer_params: object, allowed: range) -> Requested:
    """The client's own resume points: `{"kvplug": {"checkpoints": [N]}}`."""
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


class RequestOptions(NamedTuple):
    store_tokens: int = sys.maxsize
    """Nothing past this position is stored."""
    load_tokens: int = sys.maxsize
    """The most tokens to load beyond the engine's own hit."""
    explain: bool = False
    pin_s: float = 0.0


def read_options(kv_transfer_params: object) -> RequestOptions:
    """Ours, and the opt-outs of LMCache and of vLLM's offloading connectors.

    A client that sends an opt-out means it, so a value that is not clearly "go ahead" opts out.
    """
    params = kv_transfer_params if isinstance(kv_transfer_params, Mapping) else {}
    ours = params["kvplug"] if isinstance(params.get("kvplug"), Mapping) else {}
    skips_store = ours.get("store") not in (None, True, "true")
    skips_store |= params.get("lmcache.skip_save") not in (None, False, "false")
    skips_load = ours.get("load") not in (None, True, "true")
    return RequestOptions(
        0 if skips_store else _token_limit(params.get("max_offload_tokens")),
        0 if skips_load else _token_limit(params.get("max_load_tokens")),
        ours.get("explain") in (True, "true"),
        _pin_s(ours.get("pin")),
    )


def _pin_s(value: object) -> float:
    if isinstance(value, bool) or value == "true":
        return DEFAULT_PIN_S if value else 0
    return min(value, MAX_PIN_S) if isinstance(value, int | float) and value > 0 else 0


def _token_limit(value: object) -> int:
    """As in vLLM, anything but a whole number that is not negative means no limit."""
    return value if type(value) is int and value >= 0 else sys.maxsize
