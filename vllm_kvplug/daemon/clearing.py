"""Carries out `kvplug clear`, and keeps the log of clears in a file for the next pool."""

import asyncio
import logging
import os
import time
from pathlib import Path

from vllm_kvplug.daemon.socket_files import open_private
from vllm_kvplug.errors import ConfigError, PoolError
from vllm_kvplug.rpc.protocol import Clear, Cleared
from vllm_kvplug.shm.clears import EVERYTHING, MAX_TARGETS, ClearLog, Target
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.storage.manager import TierManager

logger = logging.getLogger(__name__)


async def clear(pool: Pool, tiers: TierManager | None, request: Clear) -> Cleared:
    """The pool serves none of it from the first line on. The rest is waiting for its tiers."""
    target, log = Target(request.model, request.tenant), pool.namespaces.clears
    if not log.has_room_for(target):
        raise PoolError(
            f"{MAX_TARGETS:,} models and tenants have been cleared, which is the most that a pool "
            "can remember: `kvplug clear --all` starts the count again"
        )
    dropped = pool.learn_clears(log.plus(target, time.time_ns()))
    entries, size_bytes = len(dropped), sum(entry.size_bytes for entry in dropped)
    logger.info("cleared %s: %d entries were in memory", target, entries)
    syncs = tiers.clear_syncs if tiers else []
    outcomes = await asyncio.gather(*(sync.complete_clear() for sync in syncs))
    return Cleared(entries, size_bytes, outcomes)


def remember_clears(pool: Pool, socket: Path) -> None:
    """Give the pool the clears of earlier pools on this socket, and save those that it learns."""
    path = Path(f"{socket}.clears")

    def save() -> None:
        try:
            with open(open_private(new := Path(f"{path}.new")), "wb") as file:
                file.write(pool.namespaces.clears.encode())
                file.truncate()
                os.fsync(file.fileno())
            new.replace(path)
        except (OSError, ConfigError) as error:
            logger.warning("the log of clears was not saved: %s", error)

    data = b""
    if path.exists():
        with open(open_private(path, os.O_RDONLY), "rb") as file:
            data = file.read()
    try:
        pool.learn_clears(ClearLog.decode(data))
    except ValueError:
        logger.warning("%s is damaged, so all is cleared", path)
        pool.learn_clears(pool.namespaces.clears.plus(EVERYTHING, time.time_ns()))
    if pool.namespaces.clears.encode() != data:
        save()
    pool.on_cleared.append(lambda _: save())
