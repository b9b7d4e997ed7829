"""Tiers on LMCache's storage adapters, which read and write the pool's slots in place."""

import os
from importlib.util import find_spec

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.tier import Memory, Tier
from vllm_kvplug.storage.urls import TierSpec


def open_tier(spec: TierSpec, memory: Memory) -> Tier:
    if find_spec("lmcache") is None:
        raise ConfigError(
            'this storage needs LMCache: run `pip install ".[lmcache]"` in a clone of vllm-kvplug.'
            " If it conflicts with the engine, give the pool an environment of its own and name"
            " that environment's `kvplug` in the setting `pool_command`"
        )
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    # It logs every failed call, and we report a failing tier once.
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")
    from vllm_kvplug.storage.lmcache.disk import DiskTier
    from vllm_kvplug.storage.lmcache.redis import RedisTier
    from vllm_kvplug.storage.lmcache.s3 import S3Tier
    from vllm_kvplug.storage.lmcache.tier import AdapterTier

    if isinstance(spec, str):
        scheme = spec.partition(":")[0].lower()
        if scheme == "lmcache+fs":
            return DiskTier(spec, memory)
        return (RedisTier if scheme == "lmcache+redis" else S3Tier).from_url(spec, memory)
    mended: dict[str, type[AdapterTier]] = {"resp": RedisTier, "s3": S3Tier}
    kind = mended.get(spec["type"], AdapterTier)
    return kind(f"lmcache:{spec['type']}", spec, memory)
