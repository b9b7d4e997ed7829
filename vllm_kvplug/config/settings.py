"""The settings, spelled the same in an engine's extra config, a TOML file and `kvplug serve`."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vllm_kvplug.config.address import Address, listen_url
from vllm_kvplug.config.toml_file import read_toml
from vllm_kvplug.config.urls import TierSpec, check_spec
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.planner import DEFAULT_MIN_RESUME_TOKENS
from vllm_kvplug.sizes import parse_size, quote, split_quantity

__all__ = ["Settings", "vllm_transfer_config"]

MAX_SOCKET_PATH_BYTES = 107
MIN_POOL_BYTES = 1 << 16
MAX_TIMEOUT_S = 3600


def default_socket() -> Path:
    """The same for a login shell and a service, which $XDG_RUNTIME_DIR would not be."""
    path = os.environ.get("KVPLUG_SOCKET", "").strip() or f"/tmp/kvplug-{os.geteuid()}/pool.sock"
    parsed: Path = _read_setting("socket", path)
    return parsed


@dataclass(frozen=True, slots=True)
class Settings:
    socket: Path = field(default_factory=default_socket)
    pool_size: int | None = None
    """In bytes. None follows the free memory."""
    chunk_tokens: int | None = None
    resume_points: frozenset[PointKind] = frozenset(PointKind)
    min_resume_tokens: int = DEFAULT_MIN_RESUME_TOKENS
    """No state or window is stored before this position."""
    geometry: Path | None = None
    storage: tuple[TierSpec, ...] = field(default=(), repr=False)
    """May hold credentials."""
    lookup_timeout: float = 2.0
    """The longest that a lookup delays a request, in seconds."""
    pool_timeout: float = 2.0
    """The longest that a worker waits for a reply from the pool, in seconds."""
    pool_command: str | None = None
    """The `kvplug` executable that starts the pool. None is this environment's."""
    autostart: bool = True
    listen: str | None = None
    """HOST:PORT, where the pool serves peers, perhaps after tcp:// or rdma://."""
    metrics: str | None = None
    """HOST:PORT, where the pool serves Prometheus."""

    @classmethod
    def parse(cls, mapping: Mapping[str, object] | None = None) -> Self:
        """Settings from what a user typed, laid over the TOML file that `config` names.

        A value of None is the same as leaving its key out.
        """
        given = _read_table({} if mapping is None else mapping)
        if (path := given.pop("config", None)) is not None:
            given = _read_file(path) | given
        return cls(**given)


def vllm_transfer_config(settings: Mapping[str, object]) -> dict[str, object]:
    """The `--kv-transfer-config` that starts the connector with `settings`."""
    extra = {"kv_connector_extra_config": settings} if settings else {}
    return {"kv_connector": "KVPlugConnector", "kv_role": "kv_both", **extra}


def _read_file(path: Path) -> dict[str, Any]:
    table = read_toml(path)
    try:
        if "config" in table:
            raise ConfigError("a config file cannot name another")
        return _read_table(table, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{str(path)!r}: {error}") from None


def _read_table(table: object, folder: Path | None = None) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ConfigError('settings are a table, such as {"pool_size": "64GiB"}')
    settings = {}
    for key, value in table.items():
        name = _text(key).lower().replace("-", "_")
        if name not in _READERS:
            nearest = difflib.get_close_matches(name[:64], _READERS, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"known: {', '.join(_READERS)}"
            raise ConfigError(f"unknown setting {quote(key)}; {hint}")
        if name in settings:
            raise ConfigError(f"{name} is given twice")
        if value is None:
            continue
        if folder and name in ("socket", "geometry") and (path := _text(value)):
            value = os.path.join(folder, _expand_home(path))
        settings[name] = _read_setting(name, value)
    return settings


def _read_setting(name: str, value: object) -> Any:
    try:
        return _READERS[name](value)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _text(value: object) -> str:
    """A scalar as text. Empty for anything else, which every reader refuses."""
    if isinstance(value, int) and value.bit_length() > 64:
        return ""
    return str(value).strip() if isinstance(value, str | int | float | Path) else ""


def _expand_home(path: str) -> str:
    return os.path.expanduser(path) if path.isprintable() else path


def _path(value: object) -> Path:
    text = _text(value)
    if not text or not text.isprintable() or "://" in text:
        raise ConfigError("expected a path")
    return Path(_expand_home(text)).absolute()


def _socket(value: object) -> Path:
    path = _path(value)
    if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        raise ConfigError(f"a socket's path is at most {MAX_SOCKET_PATH_BYTES} bytes long")
    return path


def _command(value: object) -> str:
    path = _path(value)
    return str(path) if "/" in _text(value) else path.name


def _pool_size(value: object) -> int:
    size_bytes = parse_size(value)
    if size_bytes < MIN_POOL_BYTES:
        raise ConfigError(f"{size_bytes} bytes is too small; give a unit, as in 64GiB")
    return size_bytes


def _tokens(value: object) -> int:
    tokens, unit = split_quantity(value) or (0, "")
    if unit or not 0 < tokens < 1 << 31 or tokens % 1:
        raise ConfigError(f"{quote(value)} is not a positive whole number of tokens")
    return int(tokens)


def _seconds(value: object) -> float:
    number, unit = split_quantity(value) or (0, "")
    seconds = float(number) * {"": 1, "s": 1, "ms": 0.001}.get(unit, 0)
    if not 0 < seconds <= MAX_TIMEOUT_S:
        raise ConfigError(f"{quote(value)} is not a time above 0 and up to {MAX_TIMEOUT_S} s")
    return seconds


def _flag(value: object) -> bool:
    word = _text(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigError(f"{quote(value)} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def _kinds(value: object) -> frozenset[PointKind]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    kinds: set[PointKind] = set()
    for item in items:
        for word in _text(item).lower().replace(",", " ").split() or [""]:
            if word not in (*PointKind, "all", "none"):
                raise ConfigError(f"{quote(word)} is not {', '.join(PointKind)}, all or none")
            kinds.update(kind for kind in PointKind if word in (kind, "all"))
    return frozenset(kinds)


def _storage(value: object) -> tuple[TierSpec, ...]:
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


def _address(value: object) -> str:
    Address.parse(_text(value))
    return _text(value)


def _listen(value: object) -> str:
    listen_url(_text(value))
    return _text(value)


_READERS: dict[str, Callable[[object], object]] = {
    "config": _path,
    "socket": _socket,
    "pool_size": _pool_size,
    "chunk_tokens": _tokens,
    "resume_points": _kinds,
    "min_resume_tokens": _tokens,
    "geometry": _path,
    "storage": _storage,
    "lookup_timeout": _seconds,
    "pool_timeout": _seconds,
    "pool_command": _command,
    "autostart": _flag,
    "listen": _listen,
    "metrics": _address,
}
