"""Finds the RDMA ports of this host."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_kvplug.errors import ConfigError

PORT_OPTIONS = ("device", "port", "link")
_DEVICES = Path("/sys/class/infiniband")
_LINK_BY_LAYER = {"InfiniBand": "ib", "Ethernet": "roce"}


class VerbsPort(NamedTuple):
    device: str
    port: int
    link: str
    gigabits_per_s: float


def active_ports(devices: Path = _DEVICES) -> list[VerbsPort]:
    """The fastest come first."""
    ports = []
    for path in sorted(devices.glob("*/ports/*")):
        try:
            state, layer, rate = (
                (path / name).read_text().strip() for name in ("state", "link_layer", "rate")
            )
        except OSError:  # Some drivers cannot tell the rate of a port that is down.
            continue
        if state.endswith(": ACTIVE") and layer in _LINK_BY_LAYER:
            device, speed = path.parent.parent.name, float(rate.split()[0])
            ports.append(VerbsPort(device, int(path.name), _LINK_BY_LAYER[layer], speed))
    return sorted(ports, key=lambda port: -port.gigabits_per_s)


def matching_ports(options: Mapping[str, str], devices: Path = _DEVICES) -> list[VerbsPort]:
    """The active ports that fit a URL's `PORT_OPTIONS`, each a list with commas. At least one."""
    ports = active = active_ports(devices)
    if not active:
        raise ConfigError("RDMA needs an active verbs device, and this host has none; use TCP")
    for option in filter(options.__contains__, PORT_OPTIONS):
        for value in (values := options[option].lower().split(",")):
            if not any(str(getattr(port, option)).lower() == value for port in ports):
                have = ", ".join(f"device={p.device}&port={p.port}&link={p.link}" for p in active)
                raise ConfigError(f"no active RDMA port fits {option}={value!r}; there is {have}")
        ports = [port for port in ports if str(getattr(port, option)).lower() in values]
    return ports
