"""Tiers on LMCache's storage adapters, which read and write the pool's slots in place."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from vllm_kvplug.config.urls import TierSpec
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.tier import Memory, Tier


def open_tier(spec: TierSpec, memory: Memory) -> Tier:
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    # LMCache would log every failed call. kvplug logs a failing tier once.
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")
    try:
        if isinstance(spec, str):
            return _from_url(spec, memory)
        return _from_table(spec, memory)
    except ImportError as error:
        raise ConfigError(
            f'this storage needs LMCache ({error}): run `pip install ".[lmcache]"` in a clone of'
            " vllm-kvplug. If it conflicts with the engine, give the pool an environment of its"
            " own and name that environment's `kvplug` in the setting `pool_command`"
        ) from None


def _from_url(url: str, memory: Memory) -> Tier:
    match urlsplit(url).scheme:
        case "lmcache+fs":
            from vllm_kvplug.storage.lmcache.disk import DiskTier

            return DiskTier(url, memory)
        case "lmcache+redis" | "lmcache+rediss":
            from vllm_kvplug.storage.lmcache.redis import RedisTier

            return RedisTier.from_url(url, memory)
        case _:
            from vllm_kvplug.storage.lmcache.s3 import S3Tier

            return S3Tier.from_url(url, memory)


def _from_table(table: Mapping[str, Any], memory: Memory) -> Tier:
    name = f"lmcache:{table['type']}"
    match table["type"]:
        case "resp":
            from vllm_kvplug.storage.lmcache.redis import RedisTier

            return RedisTier(name, table, memory)
        case "s3":
            from vllm_kvplug.storage.lmcache.s3 import S3Tier

            return S3Tier(name, table, memory)
        case _:
            from vllm_kvplug.storage.lmcache.tier import AdapterTier

            return AdapterTier(name, table, memory)
