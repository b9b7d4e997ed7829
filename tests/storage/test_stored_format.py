"""What the first release stored, every later one must find and read.

v1/ is a disk tier as that release wrote it. It is never regenerated. The names and offsets here
are spelled out from docs/formats.md, and not taken from the code.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from blake3 import blake3
from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_128_digest

from tests.storage.backends import S3, Disk, Redis
from tests.support.dict_tier import DictTier, TieredPool
from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.lookup import Hit, TierCosts, look_up, run
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention, RecurrentState
from vllm_kvplug.rpc.protocol import Commit, Pin, Reserve
from vllm_kvplug.shm.clears import ClearLog
from vllm_kvplug.storage.record import record_name

FIXTURE = Path(__file__).with_name("v1")
STORED = {path.stem[-64:]: path.read_bytes() for path in FIXTURE.iterdir()}

SCOPE = Scope("fixture", 32, (Part("attention", 12), Part("state", 0)), needs_point=True)
CHAIN = Chain(derive_key("fixture", {"layers": 2}), range(100), SCOPE.chunk_tokens)
POINT = Point(CHAIN.point_key(50), 50, PointKind.END, (0, 7), CHAIN.cell_key(50))
GEOMETRY = Geometry((FullAttention(32), RecurrentState(32)), SCOPE.chunk_tokens)
KEYS = CHAIN.keys(POINT.position)
PAYLOADS = [b"a chunk's KV", b"a state"]


def little(number, size=4):
    return number.to_bytes(size, "little")


def payloads_in(view, granted):
    extents = [slot.extents[0] for slot in granted.chunks + granted.points]
    return [view[extent.offset_bytes :][: extent.length_bytes] for extent in extents]


def test_the_fixture_is_what_the_docs_describe():
    def key(parent, role, tokens):
        return blake3(parent + role + little(len(tokens)) + b"".join(map(little, tokens))).digest()

    def record(key, label, payload):
        fields = little(1) + little(len(label)) + little(len(payload), 8) + xxh3_128_digest(payload)
        fields += key + label.ljust(400, b"\0") + bytes(32)
        return b"KVPLUG\r\n" + xxh3_64_digest(fields) + fields + payload

    chunk = key(blake3(b'["kvplug/1","fixture",{"layers":2}]').digest(), b"chunk", range(32))
    point = key(chunk, b"point", range(32, 50))
    markers = [chunk + b"@", chunk + b"@1", chunk + b"@12", point + b"@end", point + b"attention"]
    described = dict.fromkeys(markers, b"KVPLUG\r\n") | {
        chunk + b"attention": record(chunk, b"attention", PAYLOADS[0]),
        point + b"state": record(point, b"state", PAYLOADS[1]),
    }
    assert {blake3(b"record" + id).hexdigest(): data for id, data in described.items()} == STORED


def tag(name):
    return blake3(b'["kvplug/1","clear","%s"]' % name).digest()[:8]


def with_origin(record, origin):
    payload = record[512:]
    fields = little(2) + record[20:32] + xxh3_128_digest(payload + origin) + record[48:480] + origin
    return record[:8] + xxh3_64_digest(fields) + fields + payload


def test_this_release_adds_an_origin_to_records_and_marks_cells_in_place_of_digits():
    with TieredPool(tier := DictTier()) as pool:
        pool.pool.now = lambda: 1_800_000_000
        pool.pool.learn_clears(ClearLog.decode(tag(b"fixture") + bytes(8) + little(77, 8)))
        talker = pool.talker(SCOPE)
        granted = talker.call(Reserve(KEYS, 0, [POINT], [0, 1]))
        for view, payload in zip(payloads_in(talker.view, granted), PAYLOADS, strict=True):
            view[:] = payload
        talker.call(Commit(granted.lease))
        pool.drain()
    root, chunk, cell = *KEYS, CHAIN.point_key(32 + 3 * 6)
    digits = {blake3(b"record" + chunk + label).hexdigest() for label in (b"@1", b"@12")}
    expected = {name: data for name, data in STORED.items() if name not in digits}
    origin = tag(b"fixture") + tag(b"") + little(77, 8) + little(1_800_000_000, 8)
    expected |= {name: with_origin(data, origin) for name, data in STORED.items() if len(data) > 8}
    for marker in (cell + b"@cell", root + b"@x16", root + b"@x256"):
        expected[blake3(b"record" + marker).hexdigest()] = b"KVPLUG\r\n"
    assert {record_name(id): data for id, data in tier.stored.items()} == expected


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Disk, Redis, S3], indirect=True)
def test_the_first_release_s_records_are_found_and_read(backend):
    match backend:
        case Disk():
            shutil.copytree(FIXTURE, backend.folder / "kvplug")
        case Redis():
            backend.client().mset({f"kvplug@00000000@0@{name}": d for name, d in STORED.items()})
        case S3():
            client = backend.client()
            for name, data in STORED.items():
                key = f"some/prefix/kvplug@00000000@0@{name}"
                client.put_object(Bucket="bucket", Key=key, Body=data)
    with TieredPool(backend.spec) as pool:
        talker = pool.talker(SCOPE)

        def ask(query):
            return talker.call(replace(query, wait_s=60) if hasattr(query, "wait_s") else query)

        schema = SimpleNamespace(
            geometry=GEOMETRY, point=lambda _, at, kind: replace(POINT, kind=kind)
        )
        hit = run(look_up(CHAIN, schema, 0, 99, TierCosts(min_gain_tokens=1)), ask)
        assert hit == Hit(50, POINT, pool.tiers[0].name, 1, 32)
        assert payloads_in(talker.view, talker.call(Pin(KEYS, 0, POINT.key, [0, 1]))) == PAYLOADS
