"""A pool process from start to stop: memory, index, tiers and sockets, put together."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.backing import Backing
from vllm_kvplug.daemon.clearing import remember_clears
from vllm_kvplug.daemon.hand_overs import HandOverLeases
from vllm_kvplug.daemon.headroom import available_bytes, choose_pool_bytes
from vllm_kvplug.daemon.limits import MAX_CONNECTIONS
from vllm_kvplug.daemon.ports import Opener, Ports
from vllm_kvplug.daemon.restart import stand_in
from vllm_kvplug.daemon.restart.invocation import Invocation
from vllm_kvplug.daemon.restart.predecessor import Predecessor
from vllm_kvplug.daemon.restart.successor import Successor
from vllm_kvplug.daemon.server import Server
from vllm_kvplug.daemon.socket_files import claim
from vllm_kvplug.rpc.protocol import Welcome, storage_digest
from vllm_kvplug.shm.memory import PoolMemory, create_memory, populate_in_background
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.retention import Rules
from vllm_kvplug.shm.stats import PoolStats
from vllm_kvplug.sizes import format_size
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.manager import join_tiers, usable_bytes
from vllm_kvplug.storage.peer.source import serve_peers

logger = logging.getLogger(__name__)


def run_pool(
    given: dict[str, Any], on_ready: Callable[[Server], None], idle_exit_s: float | None = None
) -> None:
    """Serve until stopped. Whatever is wrong with the `given` settings is raised before `on_ready`.

    `idle_exit_s` is for a pool that an engine started, and that nothing else will ever stop.
    """
    settings = Settings.parse(given)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with claim(settings.socket) as claimed:
        is_watched = idle_exit_s is None
        pid_fd = stand_in.new_pid_file() if is_watched else None
        invocation = Invocation(given, claimed, idle_exit_s, pid_fd, is_watched)
        memory = create_memory(choose_pool_bytes(settings.pool_size, available_bytes()))
        asyncio.run(_serve(settings, invocation, memory, on_ready))


def run_successor(link_fd: int) -> None:
    """Take over from the pool at the other end of this socket, and serve until stopped."""
    successor = Successor(link_fd)
    with successor.exiting_on_failure():
        settings = Settings.parse(successor.invocation.given)
        memory = successor.map_memory(settings.pool_size)
    with contextlib.closing(successor.invocation.claim):
        asyncio.run(_serve(settings, successor.invocation, memory, lambda _: None, successor))


async def _serve(
    settings: Settings,
    invocation: Invocation,
    memory: PoolMemory,
    on_ready: Callable[[Server], None],
    successor: Successor | None = None,
) -> None:
    loop, listener = asyncio.get_running_loop(), invocation.claim.listener
    async with contextlib.AsyncExitStack() as stack:
        with successor.exiting_on_failure() if successor else contextlib.nullcontext():
            backing = Backing(memory, settings.huge_pages, settings.numa_nodes)
            pool = Pool(memory.size_bytes, rules=Rules.of(settings))
            closers = stack.enter_context(contextlib.ExitStack())
            opened = [
                closers.enter_context(contextlib.closing(open_tier(spec, memory)))
                for spec in settings.storage
            ]
            if successor:
                successor.wait_until_vacated(usable_bytes(memory.size_bytes, opened))
            tiers = None
            if opened:
                tiers = await stack.enter_async_context(join_tiers(pool, memory, opened))
                populate_in_background(memory)
            hand_overs = HandOverLeases(pool, tiers, has_listener=bool(settings.listen))
            ports = Ports(_tcp_servers(settings, pool, memory, hand_overs, lambda: server.stats()))
            stack.push_async_callback(ports.close)
            await ports.open()
            resizes = successor.resizes if successor else 0
            digest = storage_digest(settings.storage)
            welcome = Welcome(memory.size_bytes, digest, resizes, pool.rules)
            server = Server(
                listener, pool, memory, welcome, hand_overs, tiers, invocation.idle_exit_s
            )
            stack.callback(server.close)
            inheriting = successor.take_over(server) if successor else None
        remember_clears(pool, settings.socket)
        listener.listen(MAX_CONNECTIONS)  # This also sets the pid that new clients see.
        predecessor = Predecessor(invocation, server, ports, closers.close, inheriting)
        server.on_restart = predecessor.start
        stack.callback(predecessor.cancel)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop_signal, server.stopping.set)

        def on_short(backed_bytes: int) -> None:
            loop.call_soon_threadsafe(pool.shrink_to, backed_bytes)

        threading.Thread(target=backing.fill, args=(on_short,), name="fill", daemon=True).start()
        gc.freeze()  # With torch and LMCache imported, each full collection would take 0.1 s.
        on_ready(server)
        logger.info("serving %s on %s", format_size(memory.size_bytes), settings.socket)
        await server.stopping.wait()
        logger.info("stopping")


def _tcp_servers(
    settings: Settings,
    pool: Pool,
    memory: PoolMemory,
    hand_overs: HandOverLeases,
    read_stats: Callable[[], PoolStats],
) -> Iterator[Opener]:
    if settings.listen:
        yield partial(serve_peers, pool, memory, settings.listen, hand_overs.end)
    if settings.metrics:
        from vllm_kvplug.daemon.metrics import serve_metrics

        yield partial(serve_metrics, settings.metrics, read_stats)
