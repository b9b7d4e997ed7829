"""`kvplug restart`: hand the pool to a new process."""

import json

import msgspec

from vllm_kvplug.cli.options import (
    Config,
    Json,
    Listen,
    Metrics,
    ModelQuota,
    NewPoolSize,
    PinBudget,
    Socket,
    Storage,
    TenantQuota,
    Ttl,
)
from vllm_kvplug.client.admin import restart_pool
from vllm_kvplug.config.settings import Settings, overriding
from vllm_kvplug.sizes import format_size


def restart(
    pool_size: NewPoolSize = None,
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
) -> None:
    """Hand the pool's memory and index to a new process of this release, under running engines.

    It keeps every setting that is not given here. If the new process fails, the old one goes on.

    Example: kvplug restart --pool-size 512GiB
    """
    flags = {"pool_size": pool_size, "storage": storage or None, "listen": listen, "ttl": ttl}
    flags |= {"model_quota": model_quota, "tenant_quota": tenant_quota, "pin_budget": pin_budget}
    given = flags | {"metrics": metrics, "socket": socket, "config": config}
    settings = Settings.parse(given)
    done = restart_pool(settings, overriding(given))
    if as_json:
        print(json.dumps({"socket": str(settings.socket)} | msgspec.structs.asdict(done)))
    else:
        print(
            f"Restarted the pool on {settings.socket}: kvplug {done.version}, pid {done.pid}, "
            f"{format_size(done.size_bytes)}. It kept {done.entries:,} entries, "
            f"and paused for {done.pause_seconds * 1000:,.0f} ms."
        )
