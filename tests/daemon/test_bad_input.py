"""What is malformed or past a limit is refused, and other clients carry on."""

import contextlib
import resource
import socket

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.pools import PoolProcess, kvplug_after, wait_until
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.daemon import limits
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.prefix.entries import MAX_KEYS, MAX_OBJECT_BYTES, MAX_PARTS, Part, Point, PointKind
from vllm_kvplug.prefix.queries import Fetch, Find, Match, SearchChunks
from vllm_kvplug.rpc.frames import HEADER
from vllm_kvplug.rpc.protocol import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    Commit,
    Done,
    Granted,
    Hello,
    Missing,
    Pin,
    Refused,
    Release,
    Reply,
    Reserve,
    Stats,
    Welcome,
)
from vllm_kvplug.shm.pool import Pool

PROMPT = Prompt.numbered(1)
fuzz = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def pool():
    """One pool for all the abuse. A bystander's prompt must survive it."""
    with PoolProcess() as pool:
        PROMPT.store(bystander := pool.client(HYBRID))
        pinned = bystander.call(PROMPT.pin())
        yield pool
        assert PROMPT.is_right(bystander.memory.view, pinned)
        assert PROMPT.load(bystander)
        assert "Traceback" not in pool.log


class Raw(contextlib.AbstractContextManager):
    """A client that may break the rules."""

    def __init__(self, pool, scope=HYBRID):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(pool.socket))
        self.socket.settimeout(60)
        if scope:
            assert isinstance(self.call(Hello(scope)), Welcome)

    def __exit__(self, *_):
        self.socket.close()

    def send(self, body):
        body = body if isinstance(body, bytes) else msgspec.msgpack.encode(body)
        self.socket.sendall(HEADER.pack(PROTOCOL_VERSION, len(body), 1) + body)

    def receive(self):
        _, size_bytes, _ = HEADER.unpack(self._read(HEADER.size))
        return msgspec.msgpack.decode(self._read(size_bytes), type=Reply)

    def call(self, body):
        self.send(body)
        return self.receive()

    def _read(self, size_bytes):
        data = b""
        while len(data) < size_bytes and (more := self.socket.recv(size_bytes - len(data))):
            data += more
        return data


def with_point(**changes):
    return replace(PROMPT.reserve(), points=[replace(PROMPT.point, **changes)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "request_",
    [
        Match([]),
        Match([b"short"]),
        Fetch(PROMPT.chain, None, float("nan")),
        Find([bytes(32)] * (MAX_KEYS + 1)),
        Find([bytes(32)] * 600_000),
        PROMPT.reserve(skip_chunks=-1),
        *(PROMPT.reserve(parts) for parts in ([-1], [3], [0, 0])),
        replace(PROMPT.reserve(), chain=PROMPT.chain[1:], points=[]),
        with_point(part_bytes=(0, 0, MAX_OBJECT_BYTES + 1)),
        with_point(part_bytes=(0, 0, -1)),
        with_point(part_bytes=(1,)),
        with_point(position=80),
        Hello(DENSE),
        Done(),
    ],
    ids=lambda request: type(request).__name__,
)
def test_a_wrong_request_is_refused_and_the_connection_lives(pool, request_):
    with contextlib.closing(pool.client(HYBRID)) as client:
        client.call(Prompt.numbered(2).reserve())
        with pytest.raises(PoolError, match=r"refused a request|the limit is"):
            client.call(request_)
        assert client.call(Stats()).stats.reserved_slots == 7
    wait_until(lambda: pool.stats().reserved_slots == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        (Part("a", 1), Part("a", 2)),
        (Part("", 1),),
        (Part("@end", 1),),
        (Part("a" * 401, 1),),
        (Part("a", MAX_OBJECT_BYTES + 1),),
        tuple(Part(str(number), 1) for number in range(MAX_PARTS + 1)),
    ],
)
def test_a_wrong_scope_is_refused_on_both_sides(pool, parts):
    with pytest.raises(ConfigError):
        pool.client(replace(DENSE, parts=parts))
    with Raw(pool, None) as raw:
        assert isinstance(raw.call(Hello(replace(DENSE, parts=parts))), Refused)
        assert isinstance(raw.call(Match(PROMPT.chain)), Refused)


@pytest.mark.slow
def test_a_small_request_for_too_many_slots_is_refused(pool):
    wide = replace(DENSE, parts=tuple(Part(str(n), 1) for n in range(MAX_PARTS)))
    with Raw(pool, wide) as raw:
        request = Prompt.numbered(6, limits.MAX_SLOTS // MAX_PARTS + 1, wide).reserve()
        assert "slots in a request" in raw.call(request).reason


@pytest.mark.slow
def test_lookups_that_pile_up_behind_a_silent_tier_are_refused():
    secret = {"KVPLUG_PEER_SECRET": "a dummy secret for peers"}
    few = kvplug_after(
        "import vllm_kvplug.daemon.limits as limits; limits.MAX_WAITING_REQUESTS = 3"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with PoolProcess("--storage", url, env=secret, command=few) as pool, Raw(pool) as raw:
            body = msgspec.msgpack.encode(SearchChunks(PROMPT.chain, wait_s=60))
            raw.socket.sendall((HEADER.pack(PROTOCOL_VERSION, len(body), 1) + body) * 4)
            assert "limit" in raw.receive().reason
            PROMPT.store(client := pool.client(HYBRID))
            assert PROMPT.load(client)


@pytest.mark.slow
def test_a_client_cannot_end_the_lease_of_another(pool):
    prompt = Prompt.numbered(7)
    with Raw(pool) as owner, Raw(pool) as other:
        lease = owner.call(prompt.reserve()).lease
        assert all(isinstance(other.call(end(lease)), Refused) for end in (Commit, Release))
        assert other.call(prompt.pin()) == Missing()
        assert owner.call(Release(lease)) == Done()


@pytest.mark.slow
def test_a_huge_frame_is_refused_unread_and_its_senders_slots_stay_its_own(pool):
    with Raw(pool) as raw:
        assert raw.call(Prompt.numbered(3).reserve()).chunks
        raw.socket.sendall(HEADER.pack(PROTOCOL_VERSION, MAX_MESSAGE_BYTES + 1, 1))
        assert "limit" in raw.receive().reason
        assert pool.stats().reserved_slots == 7
    wait_until(lambda: pool.stats().reserved_slots == 0)


@pytest.mark.slow
def test_a_client_that_reads_nothing_is_held_back_until_it_does(pool):
    request = Prompt.numbered(4, 1000, DENSE)
    request.store(pool.client(DENSE))
    with Raw(pool, DENSE) as raw:
        raw.socket.settimeout(2)
        sent = 0
        with contextlib.suppress(TimeoutError):
            while sent < 1500:
                raw.send(request.pin(counts=False))
                sent += 1
        assert sent < 1500
        assert PROMPT.load(pool.client(HYBRID))
        raw.socket.settimeout(60)
        assert all(isinstance(raw.receive(), Granted) for _ in range(sent))


@pytest.mark.slow
def test_connections_past_the_limit_are_turned_away():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with PoolProcess() as pool:
        client = pool.client(HYBRID)
        with contextlib.ExitStack() as stack:
            for _ in range(limits.MAX_CONNECTIONS - 1):
                stack.enter_context(Raw(pool))
            with pytest.raises(PoolError, match="limit"):
                pool.stats()
            PROMPT.store(client)
        wait_until(lambda: client.call(Stats()).stats.clients == 1)
        assert PROMPT.load(pool.client(HYBRID))


bodies = [Match(PROMPT.chain), Prompt.numbered(5).reserve(), PROMPT.pin(), Commit(7), Hello(DENSE)]


@pytest.mark.slow
@fuzz
@given(st.sampled_from(bodies), st.integers(0, 260), st.binary(max_size=6), st.booleans())
def test_any_damaged_message_gets_a_reply(pool, message, place, damage, greeted):
    body = msgspec.msgpack.encode(message)
    place %= len(body)
    with Raw(pool, HYBRID if greeted else None) as raw:
        reply = raw.call(body[:place] + damage + body[place + max(len(damage), 1) :])
    assert "see its log" not in getattr(reply, "reason", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "tail", [b"\xdd\x7f\xff\xff\xff", b"\x90\x00" + b"\x91" * 100_000], ids=len
)
def test_a_message_that_claims_a_vast_list_or_depth_is_refused(pool, tail):
    with Raw(pool) as raw:
        assert isinstance(raw.call(b"\x94\xa4Find" + tail), Refused)


# So few keys that they collide: as roots, chunks and points, and twice in one chain.
keys = st.sampled_from([bytes([n]) * 32 for n in range(6)])
chains = st.lists(keys, min_size=1, max_size=4)
part_lists = st.lists(st.integers(0, 2), unique=True)
sizes = st.sampled_from([0, 1, 50_000, 1 << 30])
points = st.builds(
    Point, keys, st.integers(0, 40), st.sampled_from(PointKind), st.tuples(sizes, sizes, sizes)
)
requests = st.one_of(
    st.builds(Reserve, chains, st.integers(0, 2), st.lists(points, max_size=2), part_lists),
    st.builds(Pin, chains, st.integers(0, 5), st.none() | keys, part_lists),
    st.builds(Fetch, chains, st.none() | points),
    st.builds(Match, chains),
    st.builds(Find, chains),
)


@settings(fuzz, max_examples=80)
@given(st.lists(st.tuples(requests, st.booleans()), min_size=4, max_size=10))
def test_well_formed_nonsense_leaves_the_index_sound(steps):
    pool = Pool(10 * 16384)
    session = RequestHandler(pool, HYBRID)
    for request, commit in steps:
        if isinstance(reply := session.handle(request), Granted) and commit:
            session.handle(Commit(reply.lease))
    session.close()
    assert (
        len(RequestHandler(pool, DENSE).handle(Prompt.numbered(1, 10, DENSE).reserve()).chunks)
        == 20
    )
