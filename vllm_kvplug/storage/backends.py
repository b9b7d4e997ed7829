"""Opens the tier that a URL or table names. A tier's libraries load only if it is used."""

from importlib import import_module
from urllib.parse import urlsplit

from vllm_kvplug.config.urls import TierSpec, check_spec
from vllm_kvplug.storage.tier import Memory, Tier

# Each of these modules has `open_tier(spec, memory) -> Tier`. LMCache serves all other specs.
_MODULE_BY_SCHEME = {"mooncake": "mooncake.tier", "rdma": "peer.tier", "tcp": "peer.tier"}


def open_tier(spec: TierSpec, memory: Memory) -> Tier:
    """Raises `ConfigError` for what cannot work. A server that is merely down is no error."""
    check_spec(spec)
    scheme = urlsplit(spec).scheme if isinstance(spec, str) else ""
    module = import_module(f"{__package__}.{_MODULE_BY_SCHEME.get(scheme, 'lmcache')}")
    tier: Tier = module.open_tier(spec, memory)
    return tier
