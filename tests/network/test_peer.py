"""Reads from a peer, and what happens when it, its reader or the cable fails half way."""

import contextlib
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.network.doubles import Cable
from tests.storage.network_backends import Peer
from tests.support.pools import wait_until
from tests.support.records import record_id
from vllm_kvplug.errors import TierError
from vllm_kvplug.rpc.blocking import Channel, deadline_in
from vllm_kvplug.rpc.protocol import Done, Refused
from vllm_kvplug.storage.peer import handshake
from vllm_kvplug.storage.peer.protocol import MAX_BATCH, EndRead, Located, Open, Read
from vllm_kvplug.storage.peer.rdma import runs
from vllm_kvplug.storage.peer.tier import PeerTier

WAIT_S = 30


@contextlib.contextmanager
def admitted(address, secret):
    with Channel(socket.create_connection(address)) as channel:
        handshake.enter(channel, secret, deadline_in(WAIT_S))
        yield channel


def ask(channel, request, expected):
    channel.send(request, deadline_in(WAIT_S))
    return channel.receive(expected, deadline_in(WAIT_S))


@st.composite
def cuts(draw, size):
    """Extents that hold `size` bytes, out of order and with gaps."""
    stops = [*sorted(draw(st.sets(st.integers(1, size - 1), max_size=6))), size]
    places = draw(st.permutations(range(len(stops))))
    pieces = zip(places, [0, *stops], stops, strict=False)
    return [(100 * place, stop - start) for place, start, stop in pieces]


@settings(derandomize=True, deadline=None, database=None)
@given(cuts(40), cuts(40))
def test_runs_pair_up_the_same_bytes_of_two_cuts(source, target):
    def offsets(extents):
        return [offset + n for offset, length in extents for n in range(length)]

    pairs = [(a + n, b + n) for a, b, length in runs(source, target) for n in range(length)]
    assert pairs == list(zip(offsets(source), offsets(target), strict=True))


def test_a_call_may_be_longer_than_a_batch(source, listener, connect):
    ids = [record_id("absent")] * MAX_BATCH + [source.add("last", 1).id]
    assert connect(f"tcp://{listener.address}").exists(ids, WAIT_S) == [False] * MAX_BATCH + [True]


def test_bytes_do_not_count_unless_the_pins_outlasted_them(source, listener, shelf, connect):
    record = source.add("a", 5000)
    place = shelf.blank(record)
    with Cable(listener.address.port) as cable:
        tier = connect(f"tcp://{cable.address}")
        assert tier.exists([record.id], WAIT_S) == [True]
        cable.tap = lambda data, upstream: b"EndRead" not in data
        with pytest.raises(TierError):
            tier.get([place], 0.3)
        wait_until(lambda: not source.pins)


def test_a_frozen_reader_loses_its_pins(secret, source, listener):
    record = source.add("a", 5000)
    with admitted(listener.address, secret) as channel:
        channel.send(Read([record.id], [record.size_bytes], 0.1, True), deadline_in(WAIT_S))
        wait_until(lambda: source.asked and not source.pins)
        with pytest.raises(ConnectionError):
            channel.read(2 * record.size_bytes, deadline_in(WAIT_S))


def test_a_listener_without_rdma_says_why_and_sends_no_bytes_instead(secret, listener):
    with admitted(listener.address, secret) as channel:
        assert "tcp://" in ask(channel, Open(), Refused).reason


def test_an_idle_connection_is_closed_and_made_again(source, listener, shelf):
    ids = [source.add("a", 1).id]
    tier = PeerTier(f"tcp://{listener.address}", shelf.memory, idle_s=0.02)
    with contextlib.closing(tier):
        assert tier.exists(ids, WAIT_S) == [True]
        wait_until(lambda: not listener.readers, timeout_s=10)
        assert tier.exists(ids, WAIT_S) == [True]


@pytest.fixture
def peer(tmp_path):
    with contextlib.closing(Peer(tmp_path)) as peer:
        peer.start()
        yield peer


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
def test_a_peer_lost_mid_transfer_is_an_error_until_it_returns(peer, shelf, connect, fault):
    record = shelf.sealed("large", 20 << 20)  # More than the sockets on the way can hold.
    peer.seed(None, shelf, [record])
    strike = {"killed": peer.kill, "frozen": peer.freeze, "cut off": lambda: False}[fault]
    passed = []

    def tap(data, upstream):
        passed.append(len(data))
        return strike() if sum(passed[:-1]) < 500_000 <= sum(passed) else True

    with Cable(peer.port) as cable:
        tier, place = connect(f"tcp://{cable.address}"), shelf.blank(record)
        cable.tap, started = tap, time.monotonic()
        with pytest.raises(TierError):
            tier.get([place], 2)
        assert time.monotonic() - started < 15
        left = shelf.read(place)
        assert any(left), "the transfer had not begun"
        assert not any(left[-100:]), "the transfer was over"

        if fault == "killed":
            peer.start()
            peer.seed(None, shelf, [record])
        peer.thaw()
        assert tier.get([again := shelf.blank(record)], WAIT_S) == [True]
        assert shelf.payload(again) == shelf.payload(record)
        assert shelf.read(place) == left


@pytest.mark.slow
def test_a_pinned_record_outlives_eviction_and_its_slot_is_sealed_anew(
    secret, peer, shelf, connect
):
    records = [shelf.sealed(n, 12 << 20) for n in range(4)]  # The pool holds two.
    peer.seed(None, shelf, records[:1])
    tier, ids = connect(peer.spec), [record.id for record in records]
    with admitted(("127.0.0.1", peer.port), secret) as channel:
        ask(channel, Read(ids[:1], [records[0].size_bytes], 100.0, True), Located)
        for record in records[1:3]:
            peer.seed(None, shelf, [record])
        assert tier.exists(ids, WAIT_S) == [True, False, True, False]
        place = shelf.blank(records[0])
        shelf.write(place, channel.read(place.size_bytes, deadline_in(WAIT_S)))
        assert shelf.payload(place) == shelf.payload(records[0])
        ask(channel, EndRead(), Done)
    for record in (records[3], records[1]):  # One of them takes the first one's slot.
        peer.seed(None, shelf, [record])
    assert tier.exists(ids, WAIT_S) == [False, True, False, True]
    for record in (records[3], records[1]):
        place = type(place)(record.id, place.extents)
        assert tier.get([place], WAIT_S) == [True]
        assert shelf.payload(place) == shelf.payload(record)
