"""From one item of the `storage` setting to a tier. A tier's libraries load only if it is used."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.tier import Memory, Tier

TierSpec = str | Mapping[str, Any]
"""A URL, or a table that holds an LMCache adapter's own configuration."""

_LMCACHE = "vllm_kvplug.storage.lmcache"
# Each of these modules has `open_tier(spec, memory) -> Tier`.
_MODULE_BY_SCHEME = {
    "lmcache+fs": _LMCACHE,
    "lmcache+redis": _LMCACHE,
    "lmcache+s3": _LMCACHE,
    "mooncake": "vllm_kvplug.storage.mooncake.tier",
    "rdma": "vllm_kvplug.storage.peer.tier",
    "tcp": "vllm_kvplug.storage.peer.tier",
}


def open_tier(spec: TierSpec, memory: Memory) -> Tier:
    """Raises `ConfigError` for what cannot work. A server that is merely down is no error."""
    tier: Tier = import_module(check_spec(spec)).open_tier(spec, memory)
    return tier


def check_spec(spec: TierSpec) -> str:
    """Refuse a malformed spec without opening it, and name the module that serves it.

    No message repeats a URL, which may hold a password.
    """
    if not isinstance(spec, str):
        if not isinstance(spec.get("type"), str):
            raise ConfigError('a storage table needs the `type` of an LMCache adapter, as "valkey"')
        return _LMCACHE
    try:
        url = urlsplit(spec)
        _ = url.port
    except ValueError:
        raise ConfigError("a storage URL has a malformed host or port") from None
    if url.scheme not in _MODULE_BY_SCHEME:
        schemes = ", ".join(f"{scheme}://" for scheme in _MODULE_BY_SCHEME)
        raise ConfigError(f"a storage URL must start with one of {schemes}")
    if "@" in url.netloc:
        raise ConfigError(f"{url.scheme}:// takes credentials from the environment, not the URL")
    return _MODULE_BY_SCHEME[url.scheme]


def url_options(url: str, *known: str) -> dict[str, str]:
    """A URL's query, which may hold only the options `known`."""
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if parts.fragment or options.keys() - set(known):
        takes = f"only the options {', '.join(known)}" if known else "no options"
        raise ConfigError(f"{parts.scheme}:// takes {takes}; write a literal ? as %3F and # as %23")
    return options
