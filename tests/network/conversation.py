"""A hybrid's conversation at the level of a pool: three chunks, and a point of each kind."""

import random

from tests.support.clusters import wait_for_no_lease, wait_for_writes
from tests.support.conversations import TOKENS, Talker
from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.queries import (
    Fetch,
    Match,
    SearchCells,
    SearchChunks,
    SearchPoints,
)
from vllm_kvplug.rpc.protocol import Commit, EndHandOver, OpenHandOver, Pin, Release, Reserve

WAIT_S = 60
SCOPE = Scope("hybrid", 256, (Part("attention", 70_001), Part("state", 0)), needs_point=True)
_CHAIN = Chain(derive_key("conversation"), range(900), SCOPE.chunk_tokens)
KEYS = _CHAIN.keys(900)
CELLS = [_CHAIN.cell_key(start) for start in (896, 512, 16)]
POINTS = [
    Point(_CHAIN.point_key(899), 899, PointKind.END, (35_000, 300_003), CELLS[0]),
    Point(_CHAIN.point_key(512), 512, PointKind.BOUNDARY, (0, 300_003), CELLS[1]),
    Point(_CHAIN.point_key(17), 17, PointKind.BRANCH, (4_000, 300_003), CELLS[2]),
]


def _payload(key, slot):
    size_bytes = sum(extent.length_bytes for extent in slot.extents)
    return random.Random(key + bytes([slot.part])).randbytes(size_bytes)


def _slots(granted, points):
    yield from ((KEYS[slot.index], slot) for slot in granted.chunks)
    yield from ((points[slot.index].key, slot) for slot in granted.points)


def store(pool):
    """Commit it all, and wait until the pool's tiers have it."""
    client = pool.client(SCOPE)
    granted = client.call(Reserve(KEYS, 0, POINTS, [0, 1]))
    for key, slot in _slots(granted, POINTS):
        data = _payload(key, slot)
        for extent in slot.extents:
            start, size = extent.offset_bytes, extent.length_bytes
            client.memory.view[start : start + size], data = data[:size], data[size:]
    client.call(Commit(granted.lease))
    wait_for_writes(pool)


def assert_resumes(pool, scheme):
    """The empty `pool` finds every point in a tier, and reads back every byte."""
    client = pool.client(SCOPE)
    matched = client.call(Match(KEYS))
    assert (matched.resident_chunks, matched.positions, matched.has_tiers) == (0, [], True)
    chunks = client.call(SearchChunks(KEYS, wait_s=WAIT_S))
    assert (chunks.stored_chunks, sorted(chunks.depths)) == (3, [0, 2, 3])
    cells = client.call(SearchCells([_CHAIN.cell_key(880), *CELLS], {}, WAIT_S))
    assert sorted(cells.cells) == [1, 2, 3]
    keys = [_CHAIN.point_key(900), *(point.key for point in POINTS)]
    found = client.call(SearchPoints(keys, wait_s=WAIT_S))
    assert (found.stored, found.kinds) == ([1, 2, 3], [point.kind for point in POINTS])

    compared_bytes = 0
    for point in POINTS:
        chain = KEYS[: point.position // SCOPE.chunk_tokens + 1]
        fetched = client.call(Fetch(chain, point, WAIT_S))
        assert fetched.point_resident, pool.log
        assert fetched.tier.startswith(f"{scheme}://")
        granted = client.call(Pin(chain, 0, point.key, [0, 1]))
        for key, slot in _slots(granted, [point]):
            view = client.memory.view
            data = b"".join(view[e.offset_bytes :][: e.length_bytes] for e in slot.extents)
            assert data == _payload(key, slot)
            compared_bytes += len(data)
        client.call(Release(granted.lease))
    assert compared_bytes == 5 * 70_001 + 3 * 300_003 + 39_000


def assert_hands_over(prefill_pool, decode_pool):
    """Decode asks for another prompt before it is stored, gets every byte, and leaves no lease."""
    prefill, decode = Talker.of(prefill_pool), Talker.of(decode_pool)
    tokens, waiter = TOKENS[:700], decode_pool.client(decode.scope, pool_timeout=2 * WAIT_S)
    chain = decode.chain(tokens)
    point = decode.point(chain, 699, PointKind.REQUESTED)
    prefill.call(OpenHandOver(point.key))
    fetch = waiter.send(Fetch(chain.keys(699), point, WAIT_S, is_expected=True))
    assert (waiter.wait(fetch, 0.2), prefill_pool.stats().hand_over_leases) == (None, 1)
    prefill.store(tokens, {point.position: point.kind})
    assert waiter.wait(fetch, WAIT_S).point_resident
    assert decode.resume(tokens, costs=None) == 699
    decode.call(EndHandOver(point.key))
    wait_for_no_lease(prefill_pool)
    assert not prefill_pool.stats().counters.hand_overs_expired
