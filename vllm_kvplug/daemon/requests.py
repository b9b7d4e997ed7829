"""Turns one client's requests into calls on the pool, and keeps that client's leases."""

import itertools
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager

from vllm_kvplug.daemon import limits
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import (
    OWN,
    Across,
    Announce,
    Announced,
    Answers,
    Fetch,
    ScopedAnswer,
    ScopedQuery,
)
from vllm_kvplug.rpc.protocol import (
    NO_LEASE,
    Changes,
    Commit,
    Done,
    Granted,
    Missing,
    Pin,
    Refused,
    Release,
    Reply,
    Request,
    Reserve,
    Retain,
    Served,
    Watch,
    check_scope,
)
from vllm_kvplug.shm.changes import ChangeLog
from vllm_kvplug.shm.leases import Lease
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session

# From a random start, so that an id from an earlier pool names no lease of this one.
_lease_ids = itertools.count(1 + secrets.randbits(62))


class RequestHandler:
    def __init__(self, pool: Pool, scope: Scope) -> None:
        """Raises `PoolError` for a scope that is malformed or past a limit."""
        check_scope(scope)
        self.scope, self.session = scope, Session(pool, scope)
        self.leases: dict[int, Lease] = {}
        self.closed = self.is_private = False
        self._pool = pool
        self.changes: ChangeLog | None = None

    def handle(self, request: Request) -> Reply:
        """Answers from memory. A request that is refused changes nothing."""
        self._pool.retention.expire()
        try:
            self.check(request)
            return self._handle(request)
        except PoolError as error:
            self._pool.counters.refused_requests += 1
            return Refused(str(error))

    def check(self, request: Request) -> None:
        """Check what depends on the scope. Decoding has checked the rest."""
        if isinstance(request, Reserve | Fetch):
            _check_points(request, self.scope)
        if isinstance(request, Reserve | Pin):
            self._check_lease(request)
        elif isinstance(request, Announce):
            check_scope(request.advert.scope)
        elif isinstance(request, Across):
            for namespace, query in zip(request.namespaces, request.queries, strict=True):
                if isinstance(query, Fetch):
                    _check_points(query, self.scope_of(namespace))

    def scope_of(self, namespace: Key) -> Scope:
        """For a sibling that the pool has not heard of, our own scope, where its keys miss."""
        return self._pool.directory.scopes.get(namespace, self.scope)

    def answer(self, namespace: Key, query: ScopedQuery) -> ScopedAnswer:
        """From memory, about our own entries or a sibling's."""
        with self._session_of(namespace) as session:
            return session.answer(query, counts=namespace == OWN)

    def release_pins(self) -> None:
        """Safe under a reader, which trusts its bytes only once its `Release` is answered."""
        for lease_id in [each for each, lease in self.leases.items() if not lease.is_reservation]:
            self.leases.pop(lease_id).release()

    def close(self) -> None:
        """End every lease. Nothing may touch their slots afterwards."""
        if not self.closed:
            self.closed = True
            if self.changes:
                self.changes.close()
            while self.leases:
                self.leases.popitem()[1].release()
            self.session.close()

    def _handle(self, request: Request) -> Reply:
        if isinstance(request, ScopedQuery):
            return self.session.answer(request)
        match request:
            case Across(namespaces, queries):
                return Answers(list(map(self.answer, namespaces, queries)))
            case Announce(model, advert, may_displace):
                directory = self._pool.directory
                directory.announce(model, advert, may_displace)
                return Announced(directory.adverts(model), directory.version)
            case Reserve(chain, skip_chunks, points, parts, owner):
                reservation = self.session.reserve(chain, skip_chunks, points, parts, owner)
                if reservation.writes:
                    return self._grant(reservation)
                reservation.release()
                return Granted(NO_LEASE, [], [])
            case Pin(chain, skip_chunks, point, parts, counts, namespace):
                with self._session_of(namespace) as session:
                    pin = session.pin(chain, skip_chunks, point, parts, counts)
                return self._grant(pin) if pin else Missing()
            case Retain(chain, keys, seconds):
                self.session.retain(chain, keys, seconds)
                return Done()
            case Commit() | Release():
                if request.lease != NO_LEASE:
                    self._end(request)
                return Done()
            case Served(outcomes, is_private):
                self.is_private = is_private
                for outcome in outcomes:
                    self._pool.counters.add_outcome(outcome)
                return Done()
            case Watch(continues):
                self.changes = self.changes or ChangeLog(self._pool, self.session.tree, continues)
                return Changes(*self.changes.take())
        raise PoolError(f"{type(request).__name__} is not a request for a session")

    @contextmanager
    def _session_of(self, namespace: Key) -> Iterator[Session]:
        """A pin outlives a sibling's session, since the entries that it holds keep their tree."""
        if (scope := self.scope_of(namespace)) is self.scope:
            yield self.session
        else:
            with closing(Session(self._pool, scope)) as session:
                yield session

    def _check_lease(self, request: Reserve | Pin) -> None:
        if len(self.leases) >= limits.MAX_LEASES:
            raise PoolError(f"a connection may hold at most {limits.MAX_LEASES:,} leases")
        known = self.scope_of(request.namespace if isinstance(request, Pin) else OWN).parts
        parts = [known[part] for part in set(request.parts) if part < len(known)]
        if sum(part.local for part in parts) < len(request.parts):
            raise PoolError("a part is named twice, or is not one of the scope's local parts")
        chunks = max(len(request.chain) - 1 - request.skip_chunks, 0)
        points = len(request.points) if isinstance(request, Reserve) else request.point is not None
        slots = chunks * sum(part.chunk_bytes > 0 for part in parts) + points * len(parts)
        if slots > limits.MAX_SLOTS:
            raise PoolError(f"{slots:,} slots in a request: the limit is {limits.MAX_SLOTS:,}")

    def _grant(self, lease: Lease) -> Granted:
        self.leases[lease_id := next(_lease_ids)] = lease
        return Granted(lease_id, lease.chunks, lease.points)

    def _end(self, request: Commit | Release) -> None:
        if (lease := self.leases.get(request.lease)) is None:
            raise PoolError("this connection holds no such lease")
        if isinstance(request, Release):
            lease.release()
        elif lease.is_reservation:
            lease.commit()
        else:
            raise PoolError("a pin is released, not committed")
        del self.leases[request.lease]


def _check_points(request: Reserve | Fetch, scope: Scope) -> None:
    points = request.points if isinstance(request, Reserve) else [request.point]
    for point in filter(None, points):
        if point.position // scope.chunk_tokens >= len(request.chain):
            raise PoolError(f"position {point.position:,} is not on this chain")
        if len(point.part_bytes) != len(scope.parts):
            raise PoolError("a resume point needs one size per part")
