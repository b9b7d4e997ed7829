"""Finds the RDMA ports of this host."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_kvplug.config.urls import PORT_OPTIONS
from vllm_kvplug.errors import ConfigError

DEVICES = Path("/sys/class/infiniband")
_LINK_BY_LAYER = {"InfiniBand": "ib", "Ethernet": "roce"}


class VerbsPort(NamedTuple):
    device: str
    port: int
    link: str
    gigabits_per_s: float


def active_ports() -> list[VerbsPort]:
    """The fastest come first."""
    ports = []
    for path in sorted(DEVICES.glob("*/ports/*")):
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


def matching_ports(options: Mapping[str, str]) -> list[VerbsPort]:
    """The active ports that fit a URL's `PORT_OPTIONS`, each a list with commas. At least one."""
    ports = active = active_ports()
    if not active:
        raise ConfigError("RDMA needs an active verbs device, and this host has none; use TCP")
    for option in filter(options.__contains__, PORT_OPTIONS):
        for value in (values := options[option].lower().split(",")):
            if not any(str(getattr(port, option)).lower() == value for port in ports):
                have = ", ".join(f"device={p.device}&port={p.port}&link={p.link}" for p in active)
                raise ConfigError(f"no active RDMA port fits {option}={value!r}; there is {have}")
        ports = [port for port in ports if str(getattr(port, option)).lower() in values]
    return ports


def require_access(devices: list[str]) -> None:
    """A container sees its host's ports even when it is not given their devices."""
    verbs = ctypes.CDLL("libibverbs.so.1")
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_open_device.restype = ctypes.c_void_p
    count, usable = ctypes.c_int(), set()
    if listed := verbs.ibv_get_device_list(ctypes.byref(count)):
        for device in map(ctypes.c_void_p, listed[: count.value]):
            name = verbs.ibv_get_device_name(device).decode()
            if name in devices and (context := verbs.ibv_open_device(device)):
                usable.add(name)
                verbs.ibv_close_device(ctypes.c_void_p(context))
        verbs.ibv_free_device_list(listed)
    if missing := ", ".join(name for name in devices if name not in usable):
        raise ConfigError(
            f"cannot open the RDMA device {missing}. It needs ibverbs-providers, and access to "
            "/dev/infiniband"
        )
