"""Times one private pool loading from another, beside plain sockets that carry the same bytes."""

import asyncio
import os
import secrets
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.prefix.queries import Fetch, Fetched
from vllm_kvplug.shm.memory import PoolMemory, create_memory
from vllm_kvplug.shm.peering import offer
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.protocol import Commit, Extent, Granted, Reserve
from vllm_kvplug.shm.tiering import Tiering
from vllm_kvplug.shm.tiering.bench import pool_bytes
from vllm_kvplug.storage.peer.handshake import SECRET_VARIABLE
from vllm_kvplug.storage.tier import Tier
from vllm_kvplug.storage.urls import open_tier

_PATIENCE_S = 600.0
_STREAMS = (1, 4)
"""A load uses up to four connections, so plain sockets get the better of one and four."""


class PeerSpeeds(NamedTuple):
    """Medians over the rounds. A ratio is taken within each round."""

    tier: str
    record_bytes: int
    records: int
    socket_gb_per_s: float
    first_get_gb_per_s: float
    """The peer also computes each record's checksum, once."""
    first_get_vs_socket: float
    get_gb_per_s: float
    get_vs_socket: float


def measure(url: str, record_bytes: int, records: int, rounds: int) -> PeerSpeeds:
    """Both ends run here, so `url` is an address of this host to listen on."""
    os.environ[SECRET_VARIABLE] = secrets.token_hex()
    bench = _Bench(record_bytes, records)
    seconds = [asyncio.run(bench.round(url)) for _ in range(rounds)]

    def rate(step: str) -> float:
        return record_bytes * records / 1e9 / statistics.median(one[step] for one in seconds)

    def ratio(step: str) -> float:
        return statistics.median(one["socket"] / one[step] for one in seconds)

    figures = (rate("socket"), rate("first"), ratio("first"), rate("again"), ratio("again"))
    return PeerSpeeds(url, record_bytes, records, *figures)


class _Bench:
    def __init__(self, record_bytes: int, records: int) -> None:
        self._scope = Scope("bench", 1, (Part("bench", record_bytes),), needs_point=False)
        self._chain = [Key(os.urandom(KEY_BYTES)) for _ in range(1 + records)]
        size_bytes = pool_bytes(record_bytes, records)
        self._source, self._target = create_memory(size_bytes), create_memory(size_bytes)
        for memory in (self._source, self._target):
            np.random.default_rng().random(out=np.frombuffer(memory.view, np.float64))

    async def round(self, url: str) -> dict[str, float]:
        pool = Pool(self._source.size_bytes)
        session = pool.connect(self._scope)
        granted = session.handle(Reserve(self._chain, 0, [], [0]))
        assert isinstance(granted, Granted)
        session.handle(Commit(granted.ticket))
        extents = [extent for slot in granted.chunks for extent in slot.extents]
        async with offer(pool, self._source, url) as listener:
            bound = urlsplit(url)._replace(netloc=str(listener.address)).geturl()
            with closing(open_tier(bound, self._target)) as tier:
                seconds = {step: await self._load(tier) for step in ("first", "again")}
        host = listener.address.host
        return seconds | {"socket": min(self._send(host, extents, n) for n in _STREAMS)}

    async def _load(self, tier: Tier) -> float:
        pool = Pool(self._target.size_bytes)
        tiering, session = Tiering(pool, self._target, [tier]), pool.connect(self._scope)
        started_at = time.perf_counter()
        fetched = await tiering.ask(session, Fetch(self._chain, None, _PATIENCE_S))
        if not isinstance(fetched, Fetched) or fetched.resident_chunks != len(self._chain) - 1:
            raise TierError(f"{tier.name} did not return every record")
        return time.perf_counter() - started_at

    def _send(self, host: str, extents: list[Extent], streams: int) -> float:
        def views(memory: PoolMemory, stream: int) -> list[memoryview]:
            return [
                memory.view[e.offset_bytes :][: e.length_bytes] for e in extents[stream::streams]
            ]

        def send(end: socket.socket, stream: int) -> None:
            for view in views(self._source, stream):
                end.sendall(view)

        def receive(end: socket.socket, stream: int) -> None:
            for view in views(self._target, stream):
                end.recv_into(view, 0, socket.MSG_WAITALL)

        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with ExitStack() as stack, ThreadPoolExecutor(2 * streams) as threads:
            server = stack.enter_context(socket.create_server((host, 0), family=family))
            jobs = []
            for stream in range(streams):
                near = stack.enter_context(socket.create_connection(server.getsockname()[:2]))
                far = stack.enter_context(server.accept()[0])
                jobs += [(send, far, stream), (receive, near, stream)]
            started_at = time.perf_counter()
            for job in [threads.submit(*job) for job in jobs]:
                job.result()
            return time.perf_counter() - started_at
