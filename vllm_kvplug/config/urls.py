"""The URLs and tables that name storage tiers in the `storage` setting."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from vllm_kvplug.errors import ConfigError

TierSpec = str | Mapping[str, Any]
"""A URL, or a table that holds an LMCache adapter's own configuration."""

SCHEMES = ("lmcache+fs", "lmcache+redis", "lmcache+rediss", "lmcache+s3", "mooncake", "rdma", "tcp")
PORT_OPTIONS = ("device", "port", "link")
"""The options that choose an RDMA port."""


def check_spec(spec: TierSpec) -> None:
    """Refuse a malformed spec without opening it.

    No message repeats a URL, which may hold a password.
    """
    if not isinstance(spec, str):
        if not isinstance(spec.get("type"), str):
            raise ConfigError('a storage table needs the `type` of an LMCache adapter, as "valkey"')
        return
    try:
        url = urlsplit(spec)
        _ = url.port
    except ValueError:
        raise ConfigError("a storage URL has a malformed host or port") from None
    if url.scheme not in SCHEMES:
        schemes = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise ConfigError(f"a storage URL must start with one of {schemes}")
    if "@" in url.netloc:
        raise ConfigError(f"{url.scheme}:// takes credentials from the environment, not the URL")


def url_options(url: str, *known: str) -> dict[str, str]:
    """A URL's query, which may hold only the options `known`."""
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if parts.fragment or options.keys() - set(known):
        takes = f"only the options {', '.join(known)}" if known else "no options"
        raise ConfigError(f"{parts.scheme}:// takes {takes}; write a literal ? as %3F and # as %23")
    return options
