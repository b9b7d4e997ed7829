"""One request that goes wrong costs that request, and never the connection's later ones."""

import contextlib
import socket
from contextlib import closing

import pytest

from tests.support.pools import PoolProcess, kvplug_after, wait_until
from tests.support.prompts import HYBRID, Prompt
from tests.support.switchboard import Switchboard
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.queries import Find, Match, SearchChunks, SearchPoints
from vllm_kvplug.rpc.protocol import Commit, Hello

pytestmark = pytest.mark.slow

PROMPT = Prompt.numbered(1)


@pytest.fixture
def board(pool):
    with Switchboard() as board:
        board.pool = pool
        yield board


def impatient_client(board, **options):
    settings = board.pool.settings_with(socket=board.socket, pool_timeout=0.1)
    return closing(PoolClient(settings, HYBRID, **options))


def looks_up(client):
    """As a scheduler does: `call` would end a connection that is late."""
    with contextlib.suppress(PoolError):
        return client.wait(client.send(Match(PROMPT.chain)), 30)


def is_refused(client):
    return client.send(Match(PROMPT.chain)).done()


def test_a_lookup_that_fails_on_its_way_to_the_tiers_is_refused():
    buggy = kvplug_after(
        "from vllm_kvplug.storage.manager import TierManager; del TierManager._search_points"
    )
    secret = {"KVPLUG_PEER_SECRET": "a dummy secret for peers"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with PoolProcess("--storage", url, env=secret, command=buggy) as pool:
            client = pool.client(HYBRID)
            with pytest.raises(PoolError, match="see its log"):
                client.wait(client.send(SearchPoints([PROMPT.point.key], wait_s=0.01)), 10)
            assert client.call(SearchChunks(PROMPT.chain, wait_s=0.01)).stored_chunks == 0
            assert "AttributeError" in pool.log


@pytest.mark.parametrize("map_memory", [False, True])
def test_lookups_come_back_after_a_lost_reply(board, map_memory):
    with impatient_client(board, map_memory=map_memory) as client:
        wait_until(lambda: looks_up(client))
        lost = board.trip(Find, lambda: None, deliver=False)
        client.cancel(client.send(Find([])))
        assert lost.wait(60)
        wait_until(lambda: is_refused(client))
        wait_until(lambda: looks_up(client), timeout_s=15)


def test_lookups_come_back_after_a_lost_greeting(board, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.client.pool._GREETING_S", 0.0)
    lost = board.trip(Hello, lambda: None, deliver=False)
    with impatient_client(board) as client:
        client.connect()
        assert lost.wait(60)
        wait_until(lambda: is_refused(client))
        wait_until(lambda: looks_up(client), timeout_s=15)


def test_a_scheduler_gives_up_its_pins_to_reconnect(board, pool):
    PROMPT.store(pool.client(HYBRID))
    with impatient_client(board) as client:
        pin = client.send(PROMPT.pin())
        assert client.wait(pin, 60).lease
        board.trip(Find, lambda: None, deliver=False)
        client.send(Find([]))
        wait_until(lambda: is_refused(client))
        wait_until(lambda: looks_up(client), timeout_s=15)
        wait_until(lambda: pool.stats().pinned_slots == 0)
        client.cancel(pin)
        wait_until(lambda: looks_up(client))


def test_a_writer_keeps_a_stalled_connection_for_its_slots(board, pool, monkeypatch):
    monkeypatch.setattr("vllm_kvplug.client.pool._STALL_S", 0.0)
    with impatient_client(board, map_memory=True) as client:
        granted = client.wait(client.send(PROMPT.reserve()), 60)
        board.trip(Find, lambda: None, deliver=False)
        client.send(Find([]))
        wait_until(lambda: is_refused(client))
        PROMPT.write(client.memory.view, granted)
        client.call(Commit(granted.lease), timeout_s=60)
    assert PROMPT.load(pool.client(HYBRID))


def test_an_unread_reply_does_not_hide_that_the_pool_has_restarted(pool):
    with closing(PoolClient(pool.settings, HYBRID)) as client:
        client.connect()
        client.send(Match(PROMPT.chain))
        wait_until(lambda: "match" in pool.stats().latencies)
        pool.restart()
        assert looks_up(client)
