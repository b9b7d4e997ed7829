"""Lenient parsers for the values of settings. Each accepts any object, or raises `ConfigError`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, get_args

from vllm_kvplug.config.address import Address, listen_url
from vllm_kvplug.config.urls import TierSpec, check_spec
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.sizes import parse_size, quote, split_quantity

MAX_SOCKET_PATH_BYTES = 107
MIN_POOL_BYTES = 1 << 16
MAX_TIMEOUT_S = 3600
_UNIT_S = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def as_text(value: object) -> str:
    """A scalar as text. Empty for anything else, which every parser refuses."""
    if isinstance(value, int) and value.bit_length() > 64:
        return ""
    return str(value).strip() if isinstance(value, str | int | float | Path) else ""


def expand_home(path: str) -> str:
    return os.path.expanduser(path) if path.isprintable() else path


def file_path(value: object) -> Path:
    text = as_text(value)
    if not text or not text.isprintable() or "://" in text:
        raise ConfigError("expected a path")
    return Path(expand_home(text)).absolute()


def socket_path(value: object) -> Path:
    path = file_path(value)
    if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        raise ConfigError(f"a socket's path is at most {MAX_SOCKET_PATH_BYTES} bytes long")
    return path


def command(value: object) -> str:
    path = file_path(value)
    return str(path) if "/" in as_text(value) else path.name


def pool_size(value: object) -> int:
    size_bytes = parse_size(value)
    if size_bytes < MIN_POOL_BYTES:
        raise ConfigError(f"{size_bytes} bytes is too small; give a unit, as in 64GiB")
    return size_bytes


def token_count(value: object) -> int:
    tokens, unit = split_quantity(value) or (0, "")
    if unit or not 0 < tokens < 1 << 31 or tokens % 1:
        raise ConfigError(f"{quote(value)} is not a positive whole number of tokens")
    return int(tokens)


def timeout_s(value: object) -> float:
    number, unit = split_quantity(value) or (0, "")
    seconds = float(number) * {"": 1, "s": 1, "ms": 0.001}.get(unit, 0)
    if not 0 < seconds <= MAX_TIMEOUT_S:
        raise ConfigError(f"{quote(value)} is not a time above 0 and up to {MAX_TIMEOUT_S} s")
    return seconds


def lifetime_s(value: object) -> int:
    number, unit = split_quantity(value) or (0, "")
    if not 1 <= (seconds := int(number * _UNIT_S.get(unit, 0))) < 1 << 31:
        raise ConfigError(f"{quote(value)} is not a time of 1 s or more, such as 30m, 12h or 7d")
    return seconds


def share(value: object) -> float:
    text = as_text(value)
    number, unit = split_quantity(text.removesuffix("%")) or (-1, "")
    fraction = float(number) / (100 if text.endswith("%") else 1)
    if unit or not 0 <= fraction <= 1:
        raise ConfigError(f"{quote(value)} is not a share of the pool, such as 25% or 0.25")
    return fraction


def quota(value: object) -> float:
    if not (fraction := share(value)):
        raise ConfigError("a quota of 0 would store nothing; for no quota, leave it out")
    return fraction


def boolean(value: object) -> bool:
    word = as_text(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigError(f"{quote(value)} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def numa_nodes(value: object) -> tuple[int, ...]:
    """A list, or text as numactl takes it: "0,2-3"."""
    text = ",".join(map(as_text, value if isinstance(value, list | tuple) else [value]))
    nodes: set[int] = set()
    for item in text.split(","):
        found = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", item.strip())
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise ConfigError(f"{quote(value)} is not a list of nodes, such as 0,1 or 0-3")
        nodes.update(span)
    return tuple(sorted(nodes))


GpuCopy = Literal["auto", "dma", "kernel"]


def gpu_copy(value: object) -> str:
    if (word := as_text(value).lower()) not in get_args(GpuCopy):
        raise ConfigError(f"{quote(value)} is not auto, dma or kernel")
    return word


def point_kinds(value: object) -> frozenset[PointKind]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    kinds: set[PointKind] = set()
    for item in items:
        for word in as_text(item).lower().replace(",", " ").split() or [""]:
            if word not in (*PointKind, "all", "none"):
                raise ConfigError(f"{quote(word)} is not {', '.join(PointKind)}, all or none")
            kinds.update(kind for kind in PointKind if word in (kind, "all"))
    return frozenset(kinds)


def storage(value: object) -> tuple[TierSpec, ...]:
    tiers: list[TierSpec] = []
    for number, tier in enumerate(value if isinstance(value, list | tuple) else [value], 1):
        if isinstance(tier, Mapping):
            tiers.append(dict(tier))
        elif isinstance(tier, str) and "://" in tier:
            tiers.append(tier.strip())
        else:
            raise ConfigError(
                f"tier {number} is not a table or a URL, such as lmcache+fs:///mnt/kv"
            )
        check_spec(tiers[-1])
    return tuple(tiers)


def address(value: object) -> str:
    Address.parse(as_text(value))
    return as_text(value)


def listen(value: object) -> str:
    listen_url(as_text(value))
    return as_text(value)
