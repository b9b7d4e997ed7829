"""One connection's dealings with the pool: its lookups, reservations and pins."""

import itertools
import secrets

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Fetch, Fetched, Find, Found, Match, Matched, Message
from vllm_kvplug.rpc.protocol import (
    NO_LEASE,
    Commit,
    Done,
    Granted,
    Missing,
    Pin,
    Refused,
    Release,
    Reply,
    Reserve,
    Watch,
)
from vllm_kvplug.shm.checks import check_request, check_scope
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.leases import Lease, Reservation
from vllm_kvplug.shm.limits import MAX_LEASES
from vllm_kvplug.shm.slots import Slot
from vllm_kvplug.shm.stats import CHUNK_HIT
from vllm_kvplug.shm.store import Store
from vllm_kvplug.shm.watcher import Watcher

# From a random start, so that a lease means nothing to a later pool either.
_lease_ids = itertools.count(1 + secrets.randbits(62))


class Session:
    def __init__(self, store: Store, scope: Scope) -> None:
        check_scope(scope)
        self.scope = scope
        self.tree = store.open_tree(scope)
        self.leases: dict[int, Lease] = {}
        self.closed = False
        self._store = store
        self._watcher: Watcher | None = None

    def handle(self, request: Message) -> Reply:
        try:
            if self.closed:
                raise PoolError("the session is closed")
            check_request(self.scope, request)
            return self._handle(request)
        except PoolError as error:
            self._store.counters.refused_requests += 1
            return Refused(str(error))

    def release_pins(self) -> None:
        """End every lease but the reservations.

        That is safe under a reader, who trusts its bytes only once its `Release` is answered.
        """
        for lease_id, lease in list(self.leases.items()):
            if not isinstance(lease, Reservation):
                self.leases.pop(lease_id).release()

    def close(self) -> None:
        """End every lease. Nothing may touch their slots afterwards."""
        if self.closed:
            return
        self.closed = True
        if self._watcher:
            self._watcher.close()
        while self.leases:
            self.leases.popitem()[1].release()
        for entry, writer in self.tree.incomplete.items():
            if writer == id(self) and not entry.writing:
                self._store.doom(entry)
        self._store.close_tree(self.tree)

    def _handle(self, request: Message) -> Reply:
        match request:
            case Match():
                return self._match(request.chain)
            case Find():
                return self._find(request.keys)
            case Fetch():
                path = self.tree.path(request.chain, resident=True)
                point = request.point and self._resident_point(request.point.key)
                return Fetched(max(len(path) - 1, 0), point is not None, None)
            case Reserve() | Pin() if len(self.leases) >= MAX_LEASES:
                raise PoolError(f"a connection may hold at most {MAX_LEASES:,} leases")
            case Reserve():
                return self._reserve(request)
            case Pin():
                return self._pin(request)
            case Commit() | Release():
                return self._end(request)
            case Watch():
                self._watcher = self._watcher or Watcher(self._store, self.tree)
                return self._watcher.take()
        raise PoolError(f"{type(request).__name__} is not a request for a session")

    def _match(self, chain: list[Key]) -> Matched:
        path = self.tree.path(chain, resident=True)
        if path:
            self._store.policy.touch(path)
        chunks = max(len(path) - 1, 0)
        positions = [position for entry in path if entry.positions for position in entry.positions]
        self._store.counters.lookups += 1
        self._store.counters.lookups_matched += bool(chunks or positions)
        return Matched(chunks, chunks, positions)

    def _find(self, keys: list[Key]) -> Found:
        resident, kinds = [], []
        for index, key in enumerate(keys):
            if (entry := self._resident_point(key)) is not None and entry.point:
                resident.append(index)
                kinds.append(entry.point.kind)
        if resident:
            self._store.policy.touch([self.tree.entries[keys[resident[0]]]])
        return Found(resident, list(resident), kinds)

    def _resident_point(self, key: Key) -> Entry | None:
        entry = self.tree.entries.get(key)
        return entry if entry is not None and entry.point and not entry.missing else None

    def _pin(self, request: Pin) -> Granted | Missing:
        counters = self._store.counters
        path = self.tree.path(request.chain, resident=True)
        tip = path[-1] if len(path) == len(request.chain) else None
        if tip is not None and request.point is not None:
            point = self._resident_point(request.point)
            tip = point if point is not None and point.parent is tip else None
        if tip is None:
            counters.lost_loads += request.counts
            return Missing()
        lease = Lease(self._store)
        lease.chunks = [
            Slot(entry.depth, part, entry.slots[part])
            for entry in path[request.skip_chunks + 1 :]
            for part in request.parts
            if entry.slots[part]
        ]
        if tip.point:
            lease.points = [Slot(0, p, tip.slots[p]) for p in request.parts if tip.slots[p]]
        if request.counts:
            counters.hits[tip.point.kind if tip.point else CHUNK_HIT] += 1
            skipped_tokens = request.skip_chunks * self.scope.chunk_tokens
            counters.hit_tokens += max(tip.position - skipped_tokens, 0)
            self._store.policy.hit(tip)
        counters.loaded_bytes += lease.payload_bytes
        lease.hold(tip)
        return self._grant(lease)

    def _reserve(self, request: Reserve) -> Granted:
        reservation = Reservation(self._store, self.tree, id(self))
        try:
            fits = reservation.reserve(request)
        except Exception:
            reservation.release()
            raise
        self._store.counters.stores_cut_short += not fits
        if reservation.slots:
            return self._grant(reservation)
        reservation.release()
        return Granted(NO_LEASE, [], [])

    def _grant(self, lease: Lease) -> Granted:
        lease_id = next(_lease_ids)
        self.leases[lease_id] = lease
        return Granted(lease_id, lease.chunks, lease.points)

    def _end(self, request: Commit | Release) -> Done:
        if request.lease == NO_LEASE:
            return Done()
        lease = self.leases.get(request.lease)
        if lease is None:
            raise PoolError("this connection holds no such lease")
        if isinstance(request, Release):
            lease.release()
        elif isinstance(lease, Reservation):
            lease.commit()
        else:
            raise PoolError("a pin is released, not committed")
        del self.leases[request.lease]
        return Done()
