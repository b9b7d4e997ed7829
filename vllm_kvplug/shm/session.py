"""One connection's dealings with the pool: its lookups, reservations and pins."""

import itertools
import secrets
from typing import NamedTuple

from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Point, Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.queries import Fetch, Fetched, Find, Found, Match, Matched, Message
from vllm_kvplug.shm.checks import check_request, check_scope
from vllm_kvplug.shm.index import Entry
from vllm_kvplug.shm.limits import MAX_TICKETS
from vllm_kvplug.shm.protocol import (
    NO_TICKET,
    Commit,
    Done,
    Granted,
    Missing,
    Pin,
    Refused,
    Release,
    Reply,
    Reserve,
    Slot,
    Watch,
)
from vllm_kvplug.shm.stats import CHUNK_HIT
from vllm_kvplug.shm.store import Store
from vllm_kvplug.shm.watcher import Watcher

# From a random start, so that a ticket means nothing to a later pool either.
_ticket_ids = itertools.count(1 + secrets.randbits(62))


class Ticket(NamedTuple):
    held: list[Entry]
    """The deepest chunk, and the resume points."""
    writes: list[tuple[Entry, int]]
    """Entries and their reserved parts, as bits. Empty for a pin."""
    slots: int
    payload_bytes: int


class Session:
    def __init__(self, store: Store, scope: Scope) -> None:
        check_scope(scope)
        self.scope = scope
        self.tree = store.open_tree(scope)
        self.tickets: dict[int, Ticket] = {}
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

    def close(self) -> None:
        """End every ticket. Nothing may touch their slots afterwards."""
        if self.closed:
            return
        self.closed = True
        if self._watcher:
            self._watcher.close()
        for ticket_id in list(self.tickets):
            self._release(ticket_id)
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
            case Reserve() | Pin() if len(self.tickets) >= MAX_TICKETS:
                raise PoolError(f"a connection may hold at most {MAX_TICKETS:,} tickets")
            case Reserve():
                return self._reserve(request)
            case Pin():
                return self._pin(request)
            case Commit(ticket) | Release(ticket) if ticket == NO_TICKET:
                return Done()
            case Commit(ticket) | Release(ticket) if ticket not in self.tickets:
                raise PoolError("this connection holds no such ticket")
            case Commit():
                return self._commit(request.ticket)
            case Release():
                return self._release(request.ticket)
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
        chunks = [
            Slot(entry.depth, part, entry.slots[part])
            for entry in path[request.skip_chunks + 1 :]
            for part in request.parts
            if entry.slots[part]
        ]
        parts = request.parts if tip.point else []
        points = [Slot(0, part, tip.slots[part]) for part in parts if tip.slots[part]]
        self._store.hold(tip)
        if request.counts:
            counters.hits[tip.point.kind if tip.point else CHUNK_HIT] += 1
            skipped_tokens = request.skip_chunks * self.scope.chunk_tokens
            counters.hit_tokens += max(tip.position - skipped_tokens, 0)
            self._store.policy.hit(tip)
        granted = self._grant([tip], [], chunks, points)
        counters.loaded_bytes += self.tickets[granted.ticket].payload_bytes
        return granted

    def _reserve(self, request: Reserve) -> Granted:
        store, chain = self._store, request.chain
        path = self.tree.path(chain, resident=False)
        if not path:
            if chain[0] in self.tree.entries:
                raise PoolError("the chain does not start at a root")
            path = [Entry(chain[0], self.tree, None, 0)]
            self.tree.link(path[0])
        for depth, entry in enumerate(path[: request.skip_chunks + 1]):
            if entry.doomed:
                del path[depth:]
                break

        # Hold all that exists before making room for anything.
        found = [self._known_point(path, point) for point in request.points]
        held = [path[-1], *(entry for entry in found if entry is not None)]
        for entry in held:
            store.hold(entry)

        # Shallowest first: each chunk's resume points go before the next chunk.
        writes: list[tuple[Entry, int]] = []
        chunks: list[Slot] = []
        points: list[Slot] = []
        points_at: dict[int, list[int]] = {}
        for index, point in sorted(enumerate(request.points), key=lambda item: item[1].position):
            points_at.setdefault(point.position // self.scope.chunk_tokens, []).append(index)
        skip_chunks = request.skip_chunks if any(self.tree.chunk_bytes) else 0
        fits = True
        for depth in range(len(chain)):
            if depth == len(path):
                if depth <= skip_chunks or chain[depth] in self.tree.entries:
                    break
                if (chunk := store.add(self.tree, path[-1], chain[depth], None)) is None:
                    fits = False
                    break
                store.release(held[0])
                held[0] = chunk
                path.append(chunk)
            if depth > skip_chunks:
                chunks += self._claim(path[depth], depth, request.parts, writes)
            for index in points_at.get(depth, ()):
                point, known = request.points[index], found[index]
                if known is None and point.key not in self.tree.entries:
                    known = store.add(self.tree, path[depth], point.key, point)
                    fits &= known is not None
                    held += [known] if known is not None else []
                if known is not None:
                    points += self._claim(known, index, request.parts, writes)
        store.counters.stores_cut_short += not fits
        if writes:
            return self._grant(held, writes, chunks, points)
        for entry in held:
            store.release(entry)
        return Granted(NO_TICKET, [], [])

    def _known_point(self, path: list[Entry], point: Point) -> Entry | None:
        entry = self.tree.entries.get(point.key)
        depth = point.position // self.scope.chunk_tokens
        if entry is None or entry.point is None or depth >= len(path):
            return None
        same = entry.position == point.position and entry.point.part_bytes == point.part_bytes
        return entry if same and entry.parent is path[depth] else None

    def _claim(
        self, entry: Entry, index: int, parts: list[int], writes: list[tuple[Entry, int]]
    ) -> list[Slot]:
        """Reserve those of `parts` that nobody has committed or reserved."""
        if entry.doomed:
            self._store.revive(entry)
        open_parts = entry.missing & ~entry.writing
        slots = [Slot(index, part, entry.slots[part]) for part in parts if open_parts >> part & 1]
        if slots:
            claimed = sum(1 << slot.part for slot in slots)
            entry.writing |= claimed
            writes.append((entry, claimed))
        if entry.missing:
            self.tree.incomplete[entry] = id(self)
        return slots

    def _grant(
        self,
        held: list[Entry],
        writes: list[tuple[Entry, int]],
        chunks: list[Slot],
        points: list[Slot],
    ) -> Granted:
        slots = chunks + points
        payload_bytes = sum(extent.length_bytes for slot in slots for extent in slot.extents)
        ticket_id = next(_ticket_ids)
        self.tickets[ticket_id] = Ticket(held, writes, len(slots), payload_bytes)
        return Granted(ticket_id, chunks, points)

    def _commit(self, ticket_id: int) -> Done:
        if not self.tickets[ticket_id].writes:
            raise PoolError("a pin is released, not committed")
        ticket = self.tickets.pop(ticket_id)
        self._store.counters.stored_bytes += ticket.payload_bytes
        for entry, parts in ticket.writes:
            entry.writing &= ~parts
            entry.missing &= ~parts
            if not entry.missing:
                del self.tree.incomplete[entry]
                self._store.complete(entry)
        for entry in ticket.held:
            self._store.release(entry)
        return Done()

    def _release(self, ticket_id: int) -> Done:
        ticket = self.tickets.pop(ticket_id)
        for entry, parts in ticket.writes:
            entry.writing &= ~parts
            self._store.doom(entry)
        for entry in ticket.held:
            self._store.release(entry)
        return Done()
