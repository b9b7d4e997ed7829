"""Refuses a scope or a request that is malformed or past a limit, before it changes anything."""

from collections.abc import Sequence

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import MARKER_PREFIX, MAX_LABEL_BYTES, Point, Scope
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.prefix.queries import Fetch, Find, Match, Message
from vllm_kvplug.rpc.protocol import Pin, Reserve
from vllm_kvplug.shm import limits

_MAX_CHUNK_TOKENS = 1 << 31
_MAX_WAIT_S = 24 * 3600


def check_scope(scope: Scope) -> None:
    _within("tokens in a chunk", scope.chunk_tokens, bool(scope.parts), _MAX_CHUNK_TOKENS)
    _within("parts", len(scope.parts), 0, limits.MAX_PARTS)
    _within("characters in a model's name", len(scope.model), 0, limits.MAX_NAME_CHARACTERS)
    for part in scope.parts:
        _within("bytes in a label", len(part.label.encode()), 1, MAX_LABEL_BYTES)
        if part.label.startswith(MARKER_PREFIX):
            raise PoolError(
                f"labels that start with {MARKER_PREFIX} are kept for the tiers' markers"
            )
        _within("bytes in an object", part.chunk_bytes, 0, limits.MAX_OBJECT_BYTES)
    if len({part.label for part in scope.parts}) < len(scope.parts):
        raise PoolError("two parts have the same label")


def check_request(scope: Scope, request: Message) -> None:
    if isinstance(request, Match | Find | Fetch):
        _within("seconds to wait", request.wait_s, -_MAX_WAIT_S, _MAX_WAIT_S)
    match request:
        case Match():
            _check_keys(request.chain, 1)
        case Find():
            _check_keys(request.keys, 0)
        case Fetch():
            _check_keys(request.chain, 1)
            _check_points(scope, request.chain, [request.point] if request.point else [])
        case Reserve():
            _check_transfer(scope, request, len(request.points))
            _check_points(scope, request.chain, request.points)
        case Pin():
            _check_transfer(scope, request, request.point is not None)


def _check_transfer(scope: Scope, request: Reserve | Pin, points: int) -> None:
    _check_keys(request.chain, 1)
    _within("chunks to skip", request.skip_chunks, 0, limits.MAX_KEYS)
    _within("parts", len(request.parts), 0, len(scope.parts))
    for part in request.parts:
        if not (0 <= part < len(scope.parts) and scope.parts[part].local):
            raise PoolError(f"part {part} is not one of the scope's local parts")
    if len(set(request.parts)) < len(request.parts):
        raise PoolError("a part is named twice")
    chunks = max(len(request.chain) - 1 - request.skip_chunks, 0)
    chunk_parts = sum(scope.parts[part].chunk_bytes > 0 for part in request.parts)
    slots = chunks * chunk_parts + points * len(request.parts)
    _within("slots in a request", slots, 0, limits.MAX_SLOTS)


def _check_points(scope: Scope, chain: Sequence[Key], points: Sequence[Point]) -> None:
    _check_keys([point.key for point in points], 0)
    for point in points:
        _within(
            "as a position on this chain", point.position, 0, len(chain) * scope.chunk_tokens - 1
        )
        if len(point.part_bytes) != len(scope.parts):
            raise PoolError("a resume point needs one size for each part")
        for size_bytes in point.part_bytes:
            _within("bytes in an object", size_bytes, 0, limits.MAX_OBJECT_BYTES)


def _check_keys(keys: Sequence[Key], least: int) -> None:
    _within("keys in a request", len(keys), least, limits.MAX_KEYS)
    if set(map(len, keys)) - {KEY_BYTES}:
        raise PoolError(f"a key is not {KEY_BYTES} bytes long")


def _within(what: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:
        raise PoolError(f"{value:,} {what}: the limits are {least:,} and {most:,}")
