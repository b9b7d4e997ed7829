"""`kvplug serve`: run the pool."""

import json
import logging
import os
from typing import Annotated

import typer

from vllm_kvplug.cli.options import (
    Config,
    Json,
    Listen,
    Metrics,
    ModelQuota,
    PinBudget,
    PoolSize,
    Socket,
    Storage,
    TenantQuota,
    Ttl,
)
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.daemon.detach import IDLE_EXIT_S, serve_detached


def serve(
    pool_size: PoolSize = None,
    storage: Storage = None,
    listen: Listen = None,
    metrics: Metrics = None,
    model_quota: ModelQuota = None,
    tenant_quota: TenantQuota = None,
    pin_budget: PinBudget = None,
    ttl: Ttl = None,
    socket: Socket = None,
    config: Config = None,
    as_json: Json = False,
    for_engine: Annotated[bool, typer.Option("--for-engine", hidden=True)] = False,
    successor: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run this host's pool until it is stopped.

    Example: kvplug serve --pool-size 256GiB --storage lmcache+fs:///mnt/nvme/kv
    """
    from vllm_kvplug.daemon.server import Server
    from vllm_kvplug.daemon.service import run_pool, run_successor

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("vllm_kvplug").setLevel(logging.INFO)
    if for_engine:
        serve_detached(lambda given, ready: run_pool(given, lambda _: ready(), IDLE_EXIT_S))
        return
    if successor is not None:
        run_successor(successor)
        return
    flags = {"pool_size": pool_size, "storage": storage or None, "listen": listen, "ttl": ttl}
    flags |= {"model_quota": model_quota, "tenant_quota": tenant_quota, "pin_budget": pin_budget}
    given = flags | {"metrics": metrics, "socket": socket, "config": config}
    settings = Settings.parse(given)

    def announce(server: Server) -> None:
        if as_json:
            ready = {"socket": str(settings.socket), "size_bytes": server.memory.size_bytes}
            print(json.dumps(ready | {"pid": os.getpid()}), flush=True)

    run_pool(given, announce)
