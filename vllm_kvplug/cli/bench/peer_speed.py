"""Times one private pool loading from another, and plain sockets that carry the same bytes."""

import asyncio
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from vllm_kvplug.cli.bench import private_pool as private
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.peer.handshake import SECRET_VARIABLE
from vllm_kvplug.storage.peer.source import serve_peers

_LOAD_STREAMS = 4
"""The most connections that one load uses."""


def time_rounds(url: str, record_bytes: int, records: int, rounds: int) -> list[dict[str, float]]:
    """Each round's seconds per step. Both pools run here, so `url` is an address to listen on.

    Replaces this process's peer secret, so that no real peer is admitted meanwhile.
    """
    os.environ[SECRET_VARIABLE] = secrets.token_hex()
    source, target = (private.random_memory(record_bytes, records) for _ in range(2))
    chain = private.random_chain(records)

    async def time_round() -> dict[str, float]:
        peer, seconds = private.PrivatePool(source, record_bytes), {}
        extents = [extent for slot in peer.store(chain) for extent in slot]
        async with serve_peers(peer.pool, source, url) as listener:
            bound = urlsplit(url)._replace(netloc=str(listener.address)).geturl()
            with closing(open_tier(bound, target)) as tier:
                # The first get also connects, and makes the peer compute each record's checksum.
                for step in ("first_get", "get"):
                    seconds[step] = await private.TieredPool(target, record_bytes, tier).load(chain)
        buffers = private.views(source, extents), private.views(target, extents)
        for step, streams in (("socket", 1), ("four_sockets", _LOAD_STREAMS)):
            seconds[step] = _time_sockets(listener.address.host, *buffers, streams)
        return seconds

    return [asyncio.run(time_round()) for _ in range(rounds)]


def _time_sockets(
    host: str, sources: list[memoryview], targets: list[memoryview], streams: int
) -> float:
    def send(end: socket.socket, stream: int) -> None:
        for view in sources[stream::streams]:
            end.sendall(view)

    def receive(end: socket.socket, stream: int) -> None:
        for view in targets[stream::streams]:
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
