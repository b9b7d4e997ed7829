"""The backends on other hosts: a real pool that listens, and a real Mooncake cluster."""

import contextlib

from tests.storage.backends import TIMEOUT_S, Backend, Server, eventually
from tests.support.clusters import SECRET, loopback_namespace, master_command
from tests.support.pools import PoolProcess, free_port
from tests.support.records import record_id
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.entries import Part, Point, PointKind, Scope
from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.rpc.protocol import Commit, Reserve
from vllm_kvplug.shm.slots import HEADER_BYTES


def store_in_pool(pool, shelf, records):
    """Commit each record's payload as a resume point, as an engine would."""
    client = pool.client(Scope("shelf", 16, (Part(record_id("").label, 0),), needs_point=True))
    points = [Point(r.id.key, 1, PointKind.END, (r.size_bytes - HEADER_BYTES,)) for r in records]
    granted = client.call(Reserve([derive_key("root")], 0, points, [0]))
    assert len(granted.points) == len(records)
    for slot in granted.points:
        data = shelf.read(records[slot.index])[HEADER_BYTES:]
        for extent in slot.extents:
            start, size = extent.offset_bytes, extent.length_bytes
            client.memory.view[start : start + size], data = data[:size], data[size:]
    client.call(Commit(granted.lease))
    client.close()


class Peer(Backend):
    writable = False

    def __init__(self, folder, size="32MiB"):
        super().__init__(folder)
        self.port = free_port()
        self.spec = f"tcp://127.0.0.1:{self.port}"
        self.pool = PoolProcess("--listen", self.spec, size=size, env=SECRET, start=False)
        self.start, self.thaw, self.close = self.pool.start, self.pool.thaw, self.pool.close

    def env(self):
        return SECRET

    def kill(self):
        self.pool.kill()

    def freeze(self):
        self.pool.freeze()

    def seed(self, tier, shelf, records):
        store_in_pool(self.pool, shelf, records)


class Mooncake(Server):
    """The test's thread lives in a namespace from here to `close`."""

    def __init__(self, folder):
        self._namespace = contextlib.ExitStack()
        self._namespace.enter_context(loopback_namespace())
        try:
            super().__init__(folder)
            self._command = master_command(self.port)
        except BaseException:
            self._namespace.close()
            raise
        self.spec = f"mooncake://127.0.0.1:{self.port}?segment_size=64MiB"

    def command(self):
        return self._command

    def seed(self, tier, shelf, records):
        def taken():  # After a master's restart, members take a while to lend their memory again.
            with contextlib.suppress(TierError):
                return all(tier.put(records, TIMEOUT_S))

        eventually(taken)

    def close(self):
        self.kill()
        self._namespace.close()
