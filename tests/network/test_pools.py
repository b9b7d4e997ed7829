"""One real pool resumes what another stored."""

from pathlib import Path

import pytest

from tests.network.conversation import (
    KEYS,
    POINTS,
    SCOPE,
    WAIT_S,
    assert_hands_over,
    assert_resumes,
    store,
)
from tests.network.doubles import Cable
from tests.support.clusters import mooncake_pools, peer_pools
from tests.support.pools import PoolProcess, free_port, wait_until
from vllm_kvplug.prefix.queries import Fetch, SearchChunks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("scheme", "pools"), [("tcp", peer_pools), ("mooncake", mooncake_pools)])
def test_chunks_and_every_kind_of_point_cross_between_pools(scheme, pools):
    with pools() as (first, second):
        assert second.client(SCOPE).call(SearchChunks(KEYS, wait_s=WAIT_S)).stored_chunks == 0
        store(first)
        assert_resumes(second, scheme)
        assert_hands_over(first, second)


def test_a_lost_peer_is_a_miss_and_is_used_again_when_it_returns():
    with peer_pools() as (source, reader):
        client = reader.client(SCOPE)

        def stored_chunks(wait_s):
            return client.call(SearchChunks(KEYS, wait_s=wait_s)).stored_chunks

        store(source)
        source.freeze()
        assert stored_chunks(0.2) == 0
        source.kill()
        assert stored_chunks(0.2) == 0
        source.start()
        store(source)
        wait_until(lambda: stored_chunks(WAIT_S) == 3)
        assert_resumes(reader, "tcp")


@pytest.mark.parametrize("fault", ["cut off", "altered"])
def test_a_load_spoiled_on_the_wire_is_a_miss_and_the_next_is_right(fault):
    port, passed = free_port(), []

    def tap(data, upstream):
        passed.append(0 if upstream else len(data))
        if upstream or len(data) < 10_000 or sum(passed) < 100_000:
            return True
        return fault == "altered" and data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]

    with (
        PoolProcess("--listen", f"tcp://127.0.0.1:{port}") as source,
        Cable(port) as cable,
        PoolProcess("--storage", f"tcp://{cable.address}") as reader,
    ):
        store(source)
        cable.tap = tap
        client = reader.client(SCOPE)
        wait_s = 0.5 if fault == "cut off" else WAIT_S
        assert not client.call(Fetch(KEYS[:1], POINTS[2], wait_s)).point_resident

        def figures():
            return reader.stats().tiers[f"tcp://{cable.address}"]

        wait_until(lambda: figures()["errors" if fault == "cut off" else "damaged_records"])
        cable.tap = lambda *_: True
        wait_until(lambda: figures()["up"])
        assert_resumes(reader, "tcp")


def test_of_several_peers_the_one_that_has_it_serves_it():
    down, empty, full = (f"tcp://127.0.0.1:{free_port()}" for _ in range(3))
    with (
        PoolProcess("--listen", empty),
        PoolProcess("--listen", full) as source,
        PoolProcess("--storage", down, "--storage", empty, "--storage", full) as reader,
    ):
        store(source)
        assert_resumes(reader, "tcp")
        tiers = reader.stats().tiers
        assert [name for name, tier in tiers.items() if tier["read_bytes"]] == [full]


def test_listening_without_a_secret_is_refused():
    with pytest.raises(RuntimeError, match="KVPLUG_PEER_SECRET"):
        PoolProcess("--listen", "127.0.0.1:0", env={"KVPLUG_PEER_SECRET": ""})


@pytest.mark.parametrize("flags", [(), ("--listen", "tcp://127.0.0.1:0")])
def test_a_pool_has_a_tcp_socket_only_if_asked_to(flags):
    with PoolProcess(*flags) as pool:
        process = Path(f"/proc/{pool.pid}")
        rows = (process / "net/tcp").read_text().splitlines()[1:]
        sockets = {f"socket:[{row.split()[9]}]" for row in rows}
        owned = [fd for fd in (process / "fd").iterdir() if fd.resolve().name in sockets]
        assert len(owned) == bool(flags)
