"""Sends a scheduler's queries to the pool of every host, without blocking its steps.

A scheduler that shares a host with all its workers asks that pool itself. Otherwise its queries
are relayed: they travel with the step's metadata, and the first rank on each host asks for it.
"""

import contextlib
import itertools
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import DEFAULT_LOOKUP_S
from vllm_kvplug.errors import PoolError
from vllm_kvplug.rpc.protocol import Pin, Reply, Request

MAX_BLOCKING_S = 0.003
"""The longest that all queries together may block one step. Most replies take a tenth of this."""


class PoolQuery(NamedTuple):
    id: int
    request: Request | None
    """None cancels the query with this id, which releases it if it was a `Pin`."""
    timeout_s: float = 0.0


class PoolAnswer(NamedTuple):
    id: int
    reply: Reply | None
    """None if the pool failed, or missed the query's timeout."""
    waited_s: float


@dataclass(slots=True)
class _SentQuery:
    query: PoolQuery
    future: Future[Reply]
    sent_at: float = field(default_factory=time.monotonic)
    waited_s: float = 0.0
    """Until the last poll that found no reply, so a long step is not charged to the pool."""


class HostPool:
    """This host's pool, as the scheduler or a relaying worker sees it. It enforces timeouts."""

    def __init__(self, client: PoolClient) -> None:
        self.client = client
        self._sent: dict[int, _SentQuery] = {}
        self.begin_step()

    def begin_step(self) -> None:
        self._may_block_s = MAX_BLOCKING_S

    def send(self, query: PoolQuery) -> None:
        if query.request is not None:
            self._sent[query.id] = _SentQuery(query, self.client.send(query.request))
        elif sent := self._sent.pop(query.id, None):
            with contextlib.suppress(PoolError):
                self.client.wait(sent.future)  # A lease can be released only once it is read.
            self.client.cancel(sent.future)

    def poll(self, query_id: int) -> PoolAnswer | None:
        """None while the reply may still come. Only a query's first poll blocks."""
        sent, started, reply = self._sent[query_id], time.monotonic(), None
        with contextlib.suppress(PoolError):
            reply = self.client.wait(sent.future, 0 if sent.waited_s else max(self._may_block_s, 0))
            self._may_block_s -= time.monotonic() - started
            if reply is None:
                sent.waited_s = time.monotonic() - sent.sent_at
                if sent.waited_s <= sent.query.timeout_s:
                    return None
                self.client.cancel(sent.future)
        del self._sent[query_id]
        return PoolAnswer(query_id, reply, sent.waited_s)

    def poll_all(self) -> list[PoolAnswer]:
        """The answers that are ready. A `Pin` gets none: it stays open until it is cancelled."""
        ids = [id_ for id_, sent in self._sent.items() if not isinstance(sent.query.request, Pin)]
        return [answer for answer in map(self.poll, ids) if answer]


class EnginePools:
    """The pools of all an engine's hosts. With no `local` one, queries are relayed by `end_step`
    and answered through `deliver`. Use it from one thread."""

    def __init__(
        self, lookup_timeout: float | None, local: HostPool | None, hosts: int = 1
    ) -> None:
        self.timeout_s = lookup_timeout or DEFAULT_LOOKUP_S
        self.may_extend = lookup_timeout is None
        """Whether a lookup may outlast `timeout_s`, for a load that is making progress."""
        self._local, self.hosts = local, hosts
        self._ids = itertools.count()
        self._answers: dict[int, list[PoolAnswer]] = {}
        self._outbox: list[PoolQuery] = []
        self._send = local.send if local else self._outbox.append

    def ask(self, request: Request, timeout_s: float | None = None) -> int:
        """Returns the query's id, to `poll` or `cancel`. Never blocks, and never raises."""
        self._answers[query_id := next(self._ids)] = []
        self._send(PoolQuery(query_id, request, self.timeout_s if timeout_s is None else timeout_s))
        return query_id

    def tell(self, request: Request) -> None:
        """Send a request whose reply does not matter."""
        self.cancel(self.ask(request))

    def poll(self, query_id: int) -> tuple[list[Any], float] | None:
        """Each host's reply and the longest wait, or None for not yet. `PoolError` if one fails."""
        answers = self._answers[query_id]
        if self._local and (answer := self._local.poll(query_id)):
            answers.append(answer)
        if any(answer.reply is None for answer in answers):
            self.cancel(query_id)
            raise PoolError("a pool did not answer in time")
        if len(answers) < self.hosts:
            return None
        del self._answers[query_id]
        return [answer.reply for answer in answers], max(answer.waited_s for answer in answers)

    def cancel(self, query_id: int | None) -> None:
        """Drop the query's replies, or release its pin. Does nothing if the query has ended."""
        if query_id is not None and self._answers.pop(query_id, None) is not None:
            self._send(PoolQuery(query_id, None))

    def end_step(self) -> list[PoolQuery]:
        """The queries for the workers to relay."""
        if self._local:
            self._local.begin_step()
        queries = self._outbox.copy()
        self._outbox.clear()
        return queries

    def deliver(self, answers: list[PoolAnswer]) -> None:
        for answer in answers:
            self._answers.get(answer.id, []).append(answer)

    def close(self) -> None:
        if self._local:
            self._local.client.close()
