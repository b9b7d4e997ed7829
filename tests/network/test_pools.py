"""One real pool resumes what another stored."""

from pathlib import Path

import pytest

from tests.network.conversation import KEYS, SCOPE, WAIT_S, assert_resumes, store
from tests.support.clusters import mooncake_pools, peer_pools
from tests.support.pools import PoolProcess, wait_until
from vllm_kvplug.prefix.queries import Match

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("scheme", "pools"), [("tcp", peer_pools), ("mooncake", mooncake_pools)])
def test_chunks_and_every_kind_of_point_cross_between_pools(scheme, pools):
    with pools() as (first, second):
        assert second.client(SCOPE).call(Match(KEYS, WAIT_S)).stored_chunks == 0
        store(first)
        assert_resumes(second, scheme)


def test_a_lost_peer_is_a_miss_and_is_used_again_when_it_returns():
    with peer_pools() as (source, reader):
        client = reader.client(SCOPE)

        def stored_chunks(wait_s):
            return client.call(Match(KEYS, wait_s)).stored_chunks

        store(source)
        source.freeze()
        assert stored_chunks(0.2) == 0
        source.kill()
        assert stored_chunks(0.2) == 0
        source.start()
        store(source)
        wait_until(lambda: stored_chunks(WAIT_S) == 3)
        assert_resumes(reader, "tcp")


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
