"""Random clears, and the check that nothing cleared is served.

Every object starts with the time at which its store began. A load fails the soak if it finds a time
from before a clear that had ended when the load began.
"""

import ctypes
import multiprocessing
import struct
import time

from tests.support.prompts import DENSE, HYBRID
from vllm_kvplug.client.admin import clear_pool
from vllm_kvplug.prefix.owner import tenant_of
from vllm_kvplug.shm.clears import Target

STAMP = struct.Struct("d")
MODELS = (HYBRID.model, DENSE.model)
TENANTS = tuple(map(tenant_of, (None, "one", "other")))


def stamp(view, granted, at):
    for slot in granted.chunks + granted.points:
        STAMP.pack_into(view, slot.extents[0].offset_bytes, at)


def oldest_stamp(view, granted):
    slots = granted.chunks + granted.points
    return min(STAMP.unpack_from(view, slot.extents[0].offset_bytes)[0] for slot in slots)


class Clears:
    """The last pool reads from the first, and so tells it of a clear at once."""

    def __init__(self, sockets):
        self._sockets = sockets
        self._began_at = {
            (socket, model, tenant): multiprocessing.RawValue(ctypes.c_double)
            for socket in sockets
            for model in MODELS
            for tenant in TENANTS
        }

    def last_began_at(self, socket, model, tenant):
        return self._began_at[socket, model, tenant].value

    def clear(self, rng):
        """Returns how many entries were in memory."""
        target = Target(rng.choice([None, *MODELS]), rng.choice([None, *TENANTS[1:]]))
        asked, began_at = rng.choice(self._sockets), time.time()
        cleared = clear_pool(asked, target)
        told_peer = any(tier.is_peer and tier.is_recorded for tier in cleared.tiers)
        for (socket, model, tenant), last in self._began_at.items():
            is_covered = target.model in (None, model) and target.tenant in (None, tenant)
            if is_covered and (socket == asked or told_peer):
                last.value = began_at
        return cleared.entries
