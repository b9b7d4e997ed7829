"""The settings, spelled the same in an engine's extra config, a TOML file and `kvplug serve`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args, get_type_hints

from msgspec import Struct, field

from vllm_kvplug.config import parsers
from vllm_kvplug.config.toml_file import read_toml
from vllm_kvplug.config.urls import TierSpec
from vllm_kvplug.errors import ConfigError, did_you_mean
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.planner import DEFAULT_MIN_RESUME_TOKENS
from vllm_kvplug.sizes import quote

DEFAULT_LOOKUP_S = 2.0


def default_socket() -> Path:
    """The same path in a login shell and in a service, which $XDG_RUNTIME_DIR would not give."""
    path = os.environ.get("KVPLUG_SOCKET", "").strip() or f"/tmp/kvplug-{os.geteuid()}/pool.sock"
    return Path(_parse_value("socket", path))


class Settings(Struct, frozen=True):
    """Each field is annotated with the parser that `parse` applies to the user's value."""

    socket: Annotated[Path, parsers.socket_path] = field(default_factory=default_socket)
    pool_size: Annotated[int | None, parsers.pool_size] = None
    """In bytes. None sizes the pool from the free memory."""
    huge_pages: Annotated[bool, parsers.boolean] = True
    numa_nodes: Annotated[tuple[int, ...] | None, parsers.numa_nodes] = None
    """The nodes that the pool's memory is spread over. None is all that have CPUs."""
    chunk_tokens: Annotated[int | None, parsers.token_count] = None
    resume_points: Annotated[frozenset[PointKind], parsers.point_kinds] = frozenset(PointKind)
    min_resume_tokens: Annotated[int, parsers.token_count] = DEFAULT_MIN_RESUME_TOKENS
    """No state or window is stored before this position."""
    geometry: Annotated[Path | None, parsers.file_path] = None
    storage: Annotated[tuple[TierSpec, ...], parsers.storage] = ()
    """May hold credentials, so `repr` leaves it out."""
    lookup_timeout: Annotated[float | None, parsers.timeout_s] = None
    """The longest that a lookup delays a request, in seconds. None is `DEFAULT_LOOKUP_S`, extended
    while a load from a tier is on course to beat recomputing."""
    pool_timeout: Annotated[float, parsers.timeout_s] = 2.0
    """The longest that a worker waits for a reply from the pool, in seconds."""
    pool_command: Annotated[str | None, parsers.command] = None
    """The `kvplug` executable that starts the pool. None means the one in this environment."""
    autostart: Annotated[bool, parsers.boolean] = True
    listen: Annotated[str | None, parsers.listen] = None
    """The HOST:PORT on which the pool serves peers, optionally after tcp:// or rdma://."""
    metrics: Annotated[str | None, parsers.address] = None
    """The HOST:PORT on which the pool serves Prometheus metrics."""
    model_quota: Annotated[float | None, parsers.quota] = None
    tenant_quota: Annotated[float | None, parsers.quota] = None
    pin_budget: Annotated[float | None, parsers.share] = None
    """These three are shares of the pool."""
    ttl: Annotated[int | None, parsers.lifetime_s] = None
    """How long after it was computed an entry may be served, in seconds."""
    gpu_copy: Annotated[parsers.GpuCopy, parsers.gpu_copy] = "auto"
    """Forces one way to copy between a GPU and the pool."""
    portable: Annotated[bool, parsers.boolean] = True
    """Whether to share with deployments of other parallel sizes, backends, versions and engines."""

    @classmethod
    def parse(cls, mapping: Mapping[str, object] | None = None) -> Self:
        """Settings as a user typed them. They override those in the TOML file that `config` names.

        A value of None is the same as leaving its key out.
        """
        given = _parse_table({} if mapping is None else mapping)
        if (path := given.pop("config", None)) is not None:
            given = _parse_file(path) | given
        return cls(**given)

    def __repr__(self) -> str:
        shown = (name for name in self.__struct_fields__ if name != "storage")
        return f"Settings({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def overriding(given: Mapping[str, object]) -> dict[str, object]:
    """What to lay over earlier settings, so that `given` and then its `config` file win."""
    values = {name: value for name, value in given.items() if value is not None}
    if "config" not in values:
        return values
    path = _parse_value("config", values["config"])
    return dict.fromkeys(_parse_file(path)) | values | {"config": str(path.absolute())}


def vllm_transfer_config(settings: Mapping[str, object]) -> dict[str, object]:
    """The `--kv-transfer-config` that starts the connector with `settings`."""
    extra = {"kv_connector_extra_config": settings} if settings else {}
    return {"kv_connector": "KVPlugConnector", "kv_role": "kv_both", **extra}


def _parse_file(path: Path) -> dict[str, Any]:
    table = read_toml(path)
    try:
        if "config" in table:
            raise ConfigError("a config file cannot name another")
        return _parse_table(table, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{str(path)!r}: {error}") from None


def _parse_table(table: object, folder: Path | None = None) -> dict[str, Any]:
    """Relative paths start at `folder`, if it is given."""
    if not isinstance(table, Mapping):
        raise ConfigError('settings are a table, such as {"pool_size": "64GiB"}')
    known, settings = ("config", *Settings.__struct_fields__), {}
    for key, value in table.items():
        name = parsers.as_text(key).lower().replace("-", "_")
        if name not in known:
            hint = did_you_mean(name, known) or f"known: {', '.join(known)}"
            raise ConfigError(f"unknown setting {quote(key)}; {hint}")
        if name in settings:
            raise ConfigError(f"{name} is given twice")
        if value is None:
            continue
        if folder and name in ("socket", "geometry") and (path := parsers.as_text(value)):
            value = os.path.join(folder, parsers.expand_home(path))
        settings[name] = _parse_value(name, value)
    return settings


def _parse_value(name: str, value: object) -> Any:
    fields = get_type_hints(Settings, include_extras=True)
    parse = parsers.file_path if name == "config" else get_args(fields[name])[1]
    try:
        return parse(value)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
