"""Times one private pool loading from another, beside plain sockets that carry the same bytes."""

import asyncio
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from vllm_kvplug.cli.bench.tier_speed import pool_bytes
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.entries import Part, Scope
from vllm_kvplug.prefix.keys import KEY_BYTES, Key
from vllm_kvplug.prefix.queries import Fetch, Fetched
from vllm_kvplug.shm.memory import PoolMemory, create_memory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.shm.slots import Extent
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.manager import TierManager
from vllm_kvplug.storage.peer.handshake import SECRET_VARIABLE
from vllm_kvplug.storage.peer.source import serve_peers
from vllm_kvplug.storage.tier import Tier

_PATIENCE_S = 600.0
_LOAD_STREAMS = 4
"""The most connections that one load uses."""


class PeerSpeeds(NamedTuple):
    """Medians over the rounds. A ratio is taken within each round."""

    tier: str
    record_bytes: int
    records: int
    socket_gb_per_s: float
    four_sockets_gb_per_s: float
    first_get_gb_per_s: float
    """The reader also connects, and the peer computes each record's checksum."""
    first_get_vs_socket: float
    get_gb_per_s: float
    get_vs_socket: float
    get_vs_four_sockets: float


class Seconds(NamedTuple):
    """What one round took to move the same bytes in each way."""

    first_get: float
    get: float
    socket: float
    four_sockets: float


def measure(url: str, record_bytes: int, records: int, rounds: int) -> PeerSpeeds:
    timed = time_rounds(url, record_bytes, records, rounds)
    rates = Seconds(
        *(record_bytes * records / 1e9 / median(way) for way in zip(*timed, strict=True))
    )
    return PeerSpeeds(
        url,
        record_bytes,
        records,
        socket_gb_per_s=rates.socket,
        four_sockets_gb_per_s=rates.four_sockets,
        first_get_gb_per_s=rates.first_get,
        first_get_vs_socket=median(one.socket / one.first_get for one in timed),
        get_gb_per_s=rates.get,
        get_vs_socket=median(one.socket / one.get for one in timed),
        get_vs_four_sockets=median(one.four_sockets / one.get for one in timed),
    )


def time_rounds(url: str, record_bytes: int, records: int, rounds: int) -> list[Seconds]:
    """Both ends run here, so `url` is an address of this host to listen on.

    Replaces this process's peer secret, so that no real peer is admitted meanwhile.
    """
    os.environ[SECRET_VARIABLE] = secrets.token_hex()
    bench = _Bench(record_bytes, records)
    return [asyncio.run(bench.round(url)) for _ in range(rounds)]


class _Bench:
    def __init__(self, record_bytes: int, records: int) -> None:
        self._scope = Scope("bench", 1, (Part("bench", record_bytes),), needs_point=False)
        self._chain = [Key(os.urandom(KEY_BYTES)) for _ in range(1 + records)]
        size_bytes = pool_bytes(record_bytes, records)
        self._source, self._target = create_memory(size_bytes), create_memory(size_bytes)
        for memory in (self._source, self._target):
            np.random.default_rng().random(out=np.frombuffer(memory.view, np.float64))

    async def round(self, url: str) -> Seconds:
        pool = Pool(self._source.size_bytes)
        session = Session(pool, self._scope)
        granted = session.reserve(self._chain, 0, [], [0])
        granted.commit()
        extents = [extent for slot in granted.chunks for extent in slot.extents]
        async with serve_peers(pool, self._source, url) as listener:
            bound = urlsplit(url)._replace(netloc=str(listener.address)).geturl()
            with closing(open_tier(bound, self._target)) as tier:
                loads = await self._load(tier), await self._load(tier)
        host = listener.address.host
        return Seconds(*loads, *(self._send(host, extents, n) for n in (1, _LOAD_STREAMS)))

    async def _load(self, tier: Tier) -> float:
        pool = Pool(self._target.size_bytes)
        tiering = TierManager(pool, self._target, [tier])
        started_at = time.perf_counter()
        fetched = await tiering.answer(self._scope, Fetch(self._chain, None, _PATIENCE_S))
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
            for _ in range(2):  # The first pass opens the congestion windows.
                started_at = time.perf_counter()
                for running in [threads.submit(*job) for job in jobs]:
                    running.result()
            return time.perf_counter() - started_at
