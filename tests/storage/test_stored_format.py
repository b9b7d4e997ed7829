"""What the first release stored, every later one must find and read.

v1/ is a disk tier as that release wrote it. It is never regenerated.
"""

import shutil
from pathlib import Path

import pytest

from tests.storage.backends import Disk
from tests.support.pools import PoolProcess
from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.queries import Fetch, Fetched, Find, Found, Match, Matched
from vllm_kvplug.shm.protocol import Pin

SCOPE = Scope("fixture", 32, (Part("attention", 12), Part("state", 0)), needs_point=True)
CHAIN = Chain(derive_key("fixture", {"layers": 2}), range(100), SCOPE.chunk_tokens)
POINT = Point(CHAIN.point_key(50), 50, PointKind.END, (0, 7))


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Disk], indirect=True)
def test_the_first_release_s_disk_is_found_and_read(backend):
    shutil.copytree(Path(__file__).with_name("v1"), backend.folder / "kvplug")
    keys = CHAIN.keys(POINT.position)
    with PoolProcess("--storage", backend.spec) as pool:
        client = pool.client(SCOPE)
        assert client.call(Match(CHAIN.keys(100), 60)) == Matched(0, 1, [50])
        assert client.call(Find([POINT.key], 60)) == Found([], [0], [PointKind.END])
        assert client.call(Fetch(keys, POINT, 60)) == Fetched(1, True, backend.spec)
        granted = client.call(Pin(keys, 0, POINT.key, [0, 1]))
        extents = [slot.extents[0] for slot in granted.chunks + granted.points]
        read = [bytes(client.memory.view[e.offset_bytes :][: e.length_bytes]) for e in extents]
    assert read == [b"a chunk's KV", b"a state"]
