"""One-sided reads between two pools' memories."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count

from vllm_kvplug.errors import ConfigError, TierError
from vllm_kvplug.rpc.blocking import deadline_in
from vllm_kvplug.storage.driver.process import Driver, DriverProcess
from vllm_kvplug.storage.peer.slime import Endpoints
from vllm_kvplug.storage.tier import Memory
from vllm_kvplug.storage.verbs import matching_ports

Extents = Iterable[tuple[int, int]]

_SETUP_S = 30.0
"""For steps that do not wait on the peer. A driver that takes longer is stuck."""
_numbers = count()


def start_driver(memory: Memory, options: Mapping[str, str]) -> Driver:
    device, port, link, _ = matching_ports(options)[0]
    driver = Driver("the RDMA driver", Endpoints, memory, (device, port, link))
    if driver.first_error:  # Starting involves no peer, so the fault is this host's.
        driver.close()
        raise ConfigError(f"cannot use the RDMA device {device}: {driver.first_error}")
    return driver


class Endpoint:
    """One end of a queue pair. It dies with the driver's process."""

    def __init__(self, process: DriverProcess) -> None:
        self._process, self._number = process, next(_numbers)
        self.description: bytes = process.run(deadline_in(_SETUP_S), "open", self._number)

    @property
    def alive(self) -> bool:
        return self._process.alive

    def connect(self, description: bytes) -> None:
        self._process.run(deadline_in(_SETUP_S), "connect", self._number, description)

    def read(self, remote: Extents, local: Extents, deadline: float) -> None:
        """Whether it returns or raises, the device writes to `local` no more."""
        self._process.run(deadline, "read", self._number, list(runs(remote, local)))

    def close(self) -> None:
        with suppress(TierError):
            self._process.run(deadline_in(_SETUP_S), "close", self._number)


def runs(source: Extents, target: Extents) -> Iterator[tuple[int, int, int]]:
    """Source offsets, target offsets and lengths, for the same bytes cut in two ways."""
    sources = iter(source)
    source_offset = source_left = 0
    for offset, length in target:
        stop = offset + length
        while offset < stop:
            if not source_left:
                source_offset, source_left = next(sources)
            step = min(source_left, stop - offset)
            yield source_offset, offset, step
            source_offset += step
            source_left -= step
            offset += step
