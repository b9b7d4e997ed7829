"""Sizes as people write them."""

import re
from decimal import Decimal

from vllm_kvplug.errors import ConfigError

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([KMGTP])(i?))?B?\s*", re.IGNORECASE)


def parse_size(text: str) -> int:
    """The bytes in "64GiB", "1.5 TB", "512Mi" or "4096". GB is 10**9 bytes and GiB is 2**30."""
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = "KMGTP".index(prefix.upper()) + 1 if prefix else 0
        if size_bytes := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return size_bytes
    raise ConfigError(f"{text[:40]!r} is not a size: write one such as 64GiB or 500GB")
