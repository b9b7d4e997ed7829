"""DLSlime's verbs endpoints. This runs in a driver process."""

import json
import sys
import threading
from typing import Any

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.storage.verbs import require_access

_REGION = "pool"
_READS_PER_POST = 1024
"""Well below a queue pair's depth, so one `process` call posts them all."""
_SWEEP_S = 1.0


class Endpoints:
    """The pool's memory, registered once, and the endpoints that share it."""

    def __init__(self, address: int, size_bytes: int, device: str, port: int, link: str) -> None:
        # Its agent is optional, and importing it would be nine tenths of a restart.
        sys.modules["dlslime.peer_agent"] = None  # type: ignore[assignment]
        try:
            import dlslime
        except ImportError as error:
            raise ConfigError(
                "RDMA needs vllm-kvplug's extra [rdma], and the system's libibverbs1 and "
                f"libnuma1: {error}"
            ) from error
        require_access([device])
        try:
            context = dlslime.RDMAContext()
            context.init(device, port, link)
            self._pool = dlslime.RDMAMemoryPool(context)
            self._region = self._pool.register_memory_region(address, size_bytes, _REGION)
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"cannot use the RDMA device {device}: {error}. The pool must be smaller than "
                "both `ulimit -l` and the device's `max_mr_size` (see `ibv_devinfo -v`)"
            ) from error
        # A running worker spins a core. Ours runs only after a `close`; else `read` does its work.
        self._worker = dlslime.RDMAWorker(device, 0)
        self._worker_lock = threading.Lock()
        self._sweeps = 0
        self._new_endpoint = dlslime.RDMAEndpoint
        self._endpoints: dict[int, Any] = {}
        self._remote_regions: dict[int, int] = {}

    def open(self, number: int) -> bytes:
        endpoint = self._endpoints[number] = self._new_endpoint(self._pool, 1, self._worker)
        return json.dumps(endpoint.endpoint_info()).encode()

    def connect(self, number: int, remote: bytes) -> None:
        endpoint, info = self._endpoints[number], json.loads(remote)
        endpoint.connect(info)
        region = info["mr_info"][_REGION]
        self._remote_regions[number] = endpoint.register_remote_memory_region(_REGION, region)

    def read(self, number: int, runs: list[tuple[int, int, int]]) -> None:
        """Each run is a remote offset, a local offset and a length."""
        endpoint, regions = self._endpoints[number], (self._region, self._remote_regions[number])
        for start in range(0, len(runs), _READS_PER_POST):
            done = endpoint.read(
                [(*regions, *run) for run in runs[start : start + _READS_PER_POST]]
            )
            with self._worker_lock:
                if not self._sweeps:
                    endpoint.process()
            done.wait()

    def close(self, number: int) -> None:
        self._remote_regions.pop(number, None)
        with self._worker_lock:
            self._endpoints.pop(number).shutdown()
            # The worker holds the last reference, drops it only while it runs, and does not say
            # when it has. What one sweep misses, the next collects.
            self._sweeps += 1
            self._worker.start()
        threading.Timer(_SWEEP_S, self._end_sweep).start()

    def _end_sweep(self) -> None:
        with self._worker_lock:
            self._sweeps -= 1
            if not self._sweeps:
                self._worker.stop()
                for endpoint in list(self._endpoints.values()):
                    endpoint.process()  # Any read that was left to the worker.
