"""What strangers, impostors and malformed messages get from a listener, and from a reader."""

import contextlib
import socket
import threading

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.network.doubles import Cable
from tests.support.pools import wait_until
from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.rpc.blocking import MAX_MESSAGE_BYTES, Channel, deadline_in
from vllm_kvplug.rpc.frames import HEADER
from vllm_kvplug.rpc.protocol import Refused
from vllm_kvplug.storage.peer import handshake, protocol
from vllm_kvplug.storage.peer import listener as listening
from vllm_kvplug.storage.peer.handshake import GREETING, NONCE_BYTES, SECRET_VARIABLE
from vllm_kvplug.storage.peer.protocol import MAX_BATCH, Exists, Located, Read

WAIT_S = 30
OPENING_BYTES = len(GREETING) + NONCE_BYTES
KEY = bytes(32)

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
fuzz = settings(
    derandomize=True,
    max_examples=120,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def framed(body):
    return HEADER.pack(0, len(body), 0) + body


def message(value):
    return framed(msgspec.msgpack.encode(value))


def reply_to(listener, data, secret=None, hang_up=True):
    """All that the listener says until it hangs up, after the handshake if there is a secret."""
    with socket.create_connection(listener.address, WAIT_S) as ours:
        if secret:
            handshake.enter(Channel(ours), secret, deadline_in(WAIT_S))
        reply = b""
        with contextlib.suppress(ConnectionError):
            ours.sendall(data)
            if hang_up:
                with contextlib.suppress(OSError):
                    ours.shutdown(socket.SHUT_WR)
            while piece := ours.recv(1 << 16):
                reply += piece
        return reply


@contextlib.contextmanager
def impostor(act):
    """The URL of a server that runs `act(channel)` on its one connection."""

    def serve():
        with contextlib.suppress(OSError), Channel(server.accept()[0]) as channel:
            act(channel)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve)).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        thread.join()


@pytest.mark.parametrize("value", ["", "short", " " * 40])
def test_neither_side_starts_without_a_real_secret(monkeypatch, source, connect, value):
    monkeypatch.setenv(SECRET_VARIABLE, value)
    with pytest.raises(ConfigError, match=SECRET_VARIABLE):
        listening.Listener("127.0.0.1:0", source)
    with pytest.raises(ConfigError, match=SECRET_VARIABLE):
        connect("tcp://127.0.0.1:1")


def test_a_secret_may_keep_its_files_line_end(monkeypatch, secret, source, listener, connect):
    monkeypatch.setenv(SECRET_VARIABLE, secret.decode() + "\r\n")
    assert connect(f"tcp://{listener.address}").exists([source.add("a", 1).id], WAIT_S) == [True]


def test_a_wrong_secret_learns_nothing_and_tells_nothing(monkeypatch, source, listener, connect):
    monkeypatch.setenv(SECRET_VARIABLE, "another secret, also long enough")
    record, heard = source.add("a", 100), {True: b"", False: b""}
    with Cable(listener.address.port) as cable:
        cable.tap = lambda data, upstream: heard.update({upstream: heard[upstream] + data})
        with pytest.raises(TierError, match=SECRET_VARIABLE):
            connect(f"tcp://{cable.address}").exists([record.id], WAIT_S)
    assert len(heard[False]) == OPENING_BYTES
    assert record.id.key not in heard[True]
    assert not source.asked


def test_a_recorded_session_cannot_be_replayed(secret, source, listener, connect):
    record, said = source.add("a", 100), []
    with Cable(listener.address.port) as cable:
        cable.tap = lambda data, upstream: said.append(data * upstream)
        assert connect(f"tcp://{cable.address}").exists([record.id], WAIT_S) == [True]
    assert secret not in b"".join(said)
    assert len(reply_to(listener, b"".join(said))) == OPENING_BYTES
    assert source.asked == [record.id]


def test_a_listener_that_echoes_the_readers_proof_hears_no_key(source, connect):
    heard = []

    def echo(channel):
        channel.write(GREETING + bytes(NONCE_BYTES), deadline_in(WAIT_S))
        channel.write(channel.read(OPENING_BYTES + 32, deadline_in(WAIT_S))[-32:], deadline_in(9))
        heard.append(channel.read(1, deadline_in(WAIT_S)))

    with impostor(echo) as url, pytest.raises(TierError, match=SECRET_VARIABLE):
        connect(url).exists([source.add("a", 1).id], WAIT_S)
    assert not heard


def test_another_protocol_version_is_named(source, connect):
    def newer(channel):
        channel.write(b"kvplug peer 003\n" + bytes(NONCE_BYTES), deadline_in(WAIT_S))

    with impostor(newer) as url, pytest.raises(TierError, match="protocol version"):
        connect(url).exists([source.add("a", 1).id], WAIT_S)


def test_silent_strangers_are_displaced_and_keep_nobody_out(monkeypatch, source, listener, connect):
    monkeypatch.setattr(listening, "HANDSHAKE_S", 10 * WAIT_S)
    with contextlib.ExitStack() as stack:
        strangers = []
        for _ in range(listening.MAX_HANDSHAKES):
            strangers.append(
                stack.enter_context(socket.create_connection(listener.address, WAIT_S))
            )
            assert strangers[-1].recv(99)
        assert connect(f"tcp://{listener.address}").exists([source.add("a", 1).id], WAIT_S) == [
            True
        ]
        assert strangers[0].recv(99) == b""


def test_a_stranger_has_only_so_long(monkeypatch, listener):
    monkeypatch.setattr(listening, "HANDSHAKE_S", 0.05)
    assert len(reply_to(listener, GREETING, hang_up=False)) <= OPENING_BYTES


def test_a_reader_past_the_limit_is_told_so(monkeypatch, source, listener, connect):
    monkeypatch.setattr(listening, "MAX_READERS", 1)
    first, second = (connect(f"tcp://{listener.address}") for _ in range(2))
    ids = [source.add("a", 1).id]
    assert first.exists(ids, WAIT_S) == [True]
    with pytest.raises(TierError, match="limit of 1 readers"):
        second.exists(ids, WAIT_S)
    assert first.exists(ids, WAIT_S) == [True]


@pytest.mark.parametrize(
    "data",
    [
        HEADER.pack(0, MAX_MESSAGE_BYTES + 1, 0),
        message(Exists([(KEY, "")] * (MAX_BATCH + 1))),
        message(Exists([(b"short", "")])),
        message(Exists([(KEY, "x" * 401)])),
        message(["Read", [(KEY, "")], [], 1.0, True]),
        message(Read([(KEY, "")], [1], float("inf"), True)),
        message(Read([(KEY, "")], [1], float("nan"), True)),
        message(Read([(KEY, "")], [1], 1.0, stream=False)),
        message(protocol.Connect(b"{}")),
        message(protocol.EndRead()),
        framed(b"\x91" * 100_000),
    ],
    ids=range(11),
)
def test_a_request_past_a_limit_or_out_of_turn_ends_the_connection(secret, source, listener, data):
    assert reply_to(listener, data, secret, hang_up=False) == b""
    assert not source.asked


@fuzz
@given(st.binary(max_size=200) | st.binary(min_size=64, max_size=200).map(GREETING.__add__))
def test_noise_before_the_handshake_gets_only_the_opening(source, listener, noise):
    assert len(reply_to(listener, noise + message(Exists([(KEY, "")])))) <= OPENING_BYTES
    assert not source.asked


@st.composite
def mangled(draw, values):
    """The frame of one of `values`, perhaps with a few bytes changed or its end cut off."""
    body = bytearray(msgspec.msgpack.encode(draw(st.sampled_from(values))))
    for _ in range(draw(st.integers(0, 3))):
        body[draw(st.integers(0, len(body) - 1))] = draw(st.integers(0, 255))
    return framed(body[: draw(st.none() | st.integers(0, len(body)))])


def test_noise_after_the_handshake_leaves_no_pin_and_harms_nobody(
    secret, source, listener, shelf, connect
):
    record = source.add("a", 100)
    pins = [Read([record.id], [record.size_bytes], 5.0, stream) for stream in (True, False)]
    others = [Exists([record.id]), protocol.EndRead(), protocol.Open(), protocol.Connect(b"{}")]
    bystander = connect(f"tcp://{listener.address}")

    @fuzz
    @given(st.lists(mangled(pins + others), min_size=1, max_size=4))
    def run(frames):
        reply_to(listener, b"".join(frames), secret)
        wait_until(lambda: not source.pins)
        assert bystander.get([place := shelf.blank(record)], WAIT_S) == [True]
        assert shelf.read(place) == source.shelf.read(record)

    run()


def test_a_lying_listener_cannot_write_outside_the_record(secret, source, shelf, connect):
    size = (record := source.add("a", 100)).size_bytes
    answers = [[[(0, size)]], [[(0, size + 1)]], [[(0, size)]] * 2, [], [[]], [[(-1, size)]]]
    place = shelf.blank(record)
    ((start, _),) = place.extents

    @fuzz
    @given(mangled([*map(Located, answers), Refused("\x1b[2J")]))
    def run(frame):
        def lie(channel):
            handshake.admit(channel, secret, deadline_in(WAIT_S))
            channel.receive(Read, deadline_in(WAIT_S))
            channel.write(frame + b"\xff" * 10_000, deadline_in(WAIT_S))
            channel.read(1, deadline_in(WAIT_S))

        with impostor(lie) as url, pytest.raises(TierError) as raised:
            connect(url).get([place], WAIT_S)
        assert str(raised.value).isprintable()
        assert not any(shelf.memory.view[:start]) + any(shelf.memory.view[start + size :][:20_000])

    run()
