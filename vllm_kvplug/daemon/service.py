"""A pool process from start to stop: memory, index, tiers and sockets, put together."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import threading
from collections.abc import Callable

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.backing import Backing
from vllm_kvplug.daemon.hand_overs import HandOverLeases
from vllm_kvplug.daemon.headroom import available_bytes, choose_pool_bytes
from vllm_kvplug.daemon.limits import MAX_CONNECTIONS
from vllm_kvplug.daemon.server import Server
from vllm_kvplug.daemon.socket_files import claim
from vllm_kvplug.rpc.protocol import storage_digest
from vllm_kvplug.shm.memory import create_memory, populate_in_background
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.sizes import format_size
from vllm_kvplug.storage.manager import open_tiers
from vllm_kvplug.storage.peer.source import serve_peers

logger = logging.getLogger(__name__)


def run_pool(
    settings: Settings, on_ready: Callable[[Server], None], idle_exit_s: float | None = None
) -> None:
    """Serve until stopped. Whatever is wrong with `settings` is raised before `on_ready`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with claim(settings.socket) as listener:
        asyncio.run(_serve(settings, listener, on_ready, idle_exit_s))


async def _serve(
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[Server], None],
    idle_exit_s: float | None,
) -> None:
    loop = asyncio.get_running_loop()
    memory = create_memory(choose_pool_bytes(settings.pool_size, available_bytes()))
    backing = Backing(memory, settings.huge_pages, settings.numa_nodes)
    pool = Pool(memory.size_bytes)
    async with contextlib.AsyncExitStack() as stack:
        tiers = None
        if settings.storage:
            tiers = await stack.enter_async_context(open_tiers(settings.storage, pool, memory))
            populate_in_background(memory)
        hand_overs = HandOverLeases(pool, tiers, has_listener=bool(settings.listen))
        if settings.listen:
            peers = serve_peers(pool, memory, settings.listen, hand_overs.end)
            await stack.enter_async_context(peers)
        listener.listen(MAX_CONNECTIONS)
        server = Server(
            listener, pool, memory, storage_digest(settings.storage), hand_overs, tiers, idle_exit_s
        )
        stack.callback(server.close)
        if settings.metrics:
            from vllm_kvplug.daemon.metrics import serve_metrics

            await stack.enter_async_context(serve_metrics(settings.metrics, server.stats))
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
