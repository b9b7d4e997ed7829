"""A client of the soak: stores and loads without end, and dawdles while it holds slots."""

import ctypes
import logging
import os
import random
import time
from functools import partial

from msgspec.structs import replace

from tests.soak.clears import STAMP, TENANTS, oldest_stamp, stamp
from tests.support.prompts import DENSE, HYBRID, Prompt
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.owner import Owner
from vllm_kvplug.prefix.queries import Fetch, Match, SearchChunks, SearchPoints
from vllm_kvplug.rpc.protocol import Commit, Granted, Release, Watch

PAUSE_S = 0.03
TIER_WAIT_S = 0.5
CONVERSATIONS_A_SECOND = 3


class Tally(ctypes.Structure):
    """In shared memory, so it outlives each client that is killed."""

    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in ("stores", "hits", "tier_hits", "misses", "faults", "checked_bytes")
        ),
        ("wrong_loads", ctypes.c_int64),
        ("cleared_loads", ctypes.c_int64),
        ("hits_on_last_pool", ctypes.c_int64),
        ("holds_slots", ctypes.c_bool),
        ("longest_call_s", ctypes.c_double),
        ("alive_at", ctypes.c_double),
    )


def run_client(all_settings, tally, seed, started_at, clears):
    logging.disable(logging.WARNING)
    rng, parent = random.Random(seed), os.getppid()
    lanes = [
        Lane(
            PoolClient(settings, scope, map_memory=True),
            scope,
            tally,
            rng,
            partial(clears.last_began_at, settings.socket, scope.model),
        )
        for settings in all_settings
        for scope in (HYBRID, DENSE)
    ]
    while os.getppid() == parent:
        tally.alive_at = time.monotonic()
        lane, hits = rng.choice(lanes), tally.hits
        # Old conversations die out, so new keys keep coming, and all clients share the live ones.
        newest = 1000 + CONVERSATIONS_A_SECOND * (tally.alive_at - started_at)
        number = int(newest - rng.expovariate(0.1))
        prompt = Prompt.numbered(number, rng.choice([2, 9]), lane.scope)
        try:
            rng.choices([lane.store, lane.load, lane.cancel], [8, 10, 1])[0](
                prompt, TENANTS[number % len(TENANTS)]
            )
        except PoolError:
            tally.faults += 1
        tally.holds_slots = False
        tally.hits_on_last_pool += tally.hits > hits and lane in lanes[-2:]
        time.sleep(PAUSE_S / 4)


class Lane:
    """One connection, used as an engine's scheduler and workers use theirs."""

    def __init__(self, client, scope, tally, rng, cleared_at):
        self.cleared_at = cleared_at
        self.client, self.scope, self.tally, self.rng = client, scope, tally, rng

    def store(self, prompt, tenant):
        owner = Owner(tenant, time.time())
        time.sleep(self.rng.uniform(0, PAUSE_S))  # A prefill, which a clear may overtake.
        one_rank = [0, self.rng.randint(1, 2)] if self.scope is HYBRID else [self.rng.randint(0, 1)]
        request = prompt.reserve(self.rng.choice([None, None, one_rank]))
        granted = self._call(replace(request, owner=owner))
        view = self.client.memory.view
        for slot in granted.chunks + granted.points:
            start = slot.extents[-1].offset_bytes + STAMP.size
            view[start] ^= 0xFF  # Not right by chance, if the slot last held the same object.
        self._hold(granted)
        if self.rng.random() < 0.05:
            self._call(Release(granted.lease))
            return
        prompt.write(view, granted)
        stamp(view, granted, owner.arrived_at)
        self._call(Commit(granted.lease))
        self.tally.stores += bool(granted.chunks or granted.points)

    def load(self, prompt, tenant):
        cleared_at = self.cleared_at(tenant)
        self._call(Match(prompt.chain))
        self._call(SearchChunks(prompt.chain, wait_s=TIER_WAIT_S))
        if prompt.point:
            self._call(SearchPoints([prompt.point.key], wait_s=TIER_WAIT_S))
        tier = self._call(Fetch(prompt.chain, prompt.point, TIER_WAIT_S, tenant=tenant)).tier
        granted = self._call(prompt.pin())
        if not isinstance(granted, Granted):
            self.tally.misses += 1
            return
        view = self.client.memory.view
        self._hold(granted)
        depths = {slot.index for slot in granted.chunks}
        whole = len(depths) == len(prompt.chain) - 1 and bool(granted.points) == bool(prompt.point)
        # Stricter than an engine, which trusts bytes only once their release is answered.
        self.tally.wrong_loads += not (whole and prompt.is_right(view, granted, STAMP.size))
        self.tally.cleared_loads += oldest_stamp(view, granted) < cleared_at
        self._call(Release(granted.lease))
        self.tally.hits += 1
        self.tally.tier_hits += tier is not None
        slots = granted.chunks + granted.points
        self.tally.checked_bytes += sum(e.length_bytes for slot in slots for e in slot.extents)

    def cancel(self, prompt, tenant):
        reserve = replace(prompt.reserve(), owner=Owner(tenant))
        self.client.send(self.rng.choice([reserve, prompt.pin()])).cancel()
        self._call(Watch())

    def _hold(self, granted):
        self.tally.holds_slots = bool(granted.chunks or granted.points)
        time.sleep(self.rng.expovariate(1 / (3 * PAUSE_S)) if self.tally.holds_slots else 0)

    def _call(self, request):
        started_at = time.monotonic()
        try:
            return self.client.call(request)
        finally:
            seconds = time.monotonic() - started_at
            self.tally.longest_call_s = max(self.tally.longest_call_s, seconds)
