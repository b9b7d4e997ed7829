"""A tier in a dict, whose calls a test can count, hold up and fail; and a pool in front of it."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import closing

from tests.support.conversations import Talker, drained, scope_of
from tests.support.pools import wait_until
from vllm_kvplug.daemon.requests import RequestHandler
from vllm_kvplug.errors import TierError
from vllm_kvplug.prefix.queries import TierQuery
from vllm_kvplug.shm.memory import create_memory
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.retention import Rules
from vllm_kvplug.storage.backends import open_tier
from vllm_kvplug.storage.manager import TierManager
from vllm_kvplug.storage.tier import Tier


class DictTier(Tier):
    def __init__(self, name="dict", stored=None):
        self.name = name
        self.stored = {} if stored is None else stored
        self.calls = []
        """Each call's method and ids."""
        self.open = {method: threading.Event() for method in ("exists", "get", "put")}
        self.failing = self.full = False
        self.close()

    def counts(self, method):
        return Counter(id for called, ids in self.calls if called == method for id in ids)

    def exists(self, ids, timeout_s):
        self._enter("exists", ids)
        return [id in self.stored for id in ids]

    def get(self, records, timeout_s):
        self._enter("get", [record.id for record in records])
        for record in records:
            data = self.stored.get(record.id, b"").ljust(record.size_bytes, b"\0")
            for start, size in record.extents:
                self.view[start : start + size], data = data[:size], data[size:]
        return [record.id in self.stored for record in records]

    def put(self, records, timeout_s):
        self._enter("put", [record.id for record in records])
        for record in [] if self.full else records:
            self.stored[record.id] = b"".join(self.view[s : s + n] for s, n in record.extents)
        return [not self.full] * len(records)

    def discard(self, ids, timeout_s):
        for id in ids:
            self.stored.pop(id, None)

    def close(self):
        for gate in self.open.values():
            gate.set()

    def _enter(self, method, ids):
        self.calls.append((method, list(ids)))
        self.open[method].wait()
        if self.failing:
            raise TierError("switched off")


class TieredPool:
    """The pool's own index and tiering, on a loop in a thread, with no socket.

    Each of `tiers` is a `DictTier`, or the setting for a real one.
    """

    def __init__(self, *tiers, size_bytes=64 << 20, **rules):
        self.memory, self.pool = create_memory(size_bytes), Pool(size_bytes, rules=Rules(**rules))
        self.tiers = [t if isinstance(t, Tier) else open_tier(t, self.memory) for t in tiers]
        for tier in self.tiers:
            tier.view = self.memory.view
        self.tiering = TierManager(self.pool, self.memory, self.tiers)
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def talker(self, scope=None, **options):
        session = self.on_loop(lambda: RequestHandler(self.pool, scope or scope_of()))

        async def call(request):
            if isinstance(request, TierQuery):
                return await self.tiering.answer(session.scope, request)
            return session.handle(request)

        talker = Talker(lambda r: self.run(call(r)), self.memory.view, session.scope, **options)
        talker.close = lambda: self.on_loop(session.close)
        return talker

    def clear(self, target):
        """In memory alone, as if the tiers could delete nothing."""
        pool = self.pool
        self.on_loop(lambda: pool.learn_clears(pool.namespaces.clears.plus(target, time.time_ns())))

    def stats(self):
        stats = self.on_loop(self.pool.stats)
        stats.tiers = self.on_loop(self.tiering.stats)
        return stats

    def figures(self, name=None):
        """Of the first tier, unless another is named."""
        return self.stats().tiers[name or self.tiers[0].name]

    def finish_reads(self):
        """A load ends at a gap with later reads in flight, and a store skips their entries."""
        wait_until(lambda: not self.stats().reserved_slots)

    def drain(self):
        wait_until(lambda: drained(self.stats()))

    def close(self):
        for tier in self.tiers:
            tier.close()
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _serve(self):
        with closing(asyncio.Runner(loop_factory=lambda: self._loop)) as runner:
            runner.run(self._closed.wait())

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def on_loop(self, function):
        async def call():
            return function()

        return self.run(call())
