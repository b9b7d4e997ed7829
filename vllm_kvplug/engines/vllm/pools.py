"""Puts queries to an engine's pools without holding up its steps.

The scheduler asks its own host's pool. If the workers are elsewhere, one on each host asks for it.
"""

import itertools
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.engines.vllm.messages import Relayed, Returned
from vllm_kvplug.errors import PoolError
from vllm_kvplug.rpc.protocol import Pin, Request

PATIENCE_S = 0.003
"""The longest that all queries together block one step. Most answers take a tenth of this."""


class Question(ABC):
    waited_s = 0.0
    """How long it is known to have gone unanswered. Time between steps is not the pool's fault."""

    @abstractmethod
    def answers(self) -> list[Any] | None:
        """One from each pool, or None for not yet. Raises `PoolError` for never."""

    @abstractmethod
    def cancel(self) -> None:
        """Drop the answers. If the query was a `Pin`, this releases it."""


class Pools(ABC):
    @abstractmethod
    def ask(self, query: Request, timeout_s: float) -> Question:
        """Never blocks, and never raises: a fault is in the answers."""

    def end_step(self) -> list[Relayed]:
        """The queries that the workers must put to their pools."""
        return []

    def deliver(self, returned: list[Returned]) -> None:  # noqa: B027
        """Take the workers' answers."""

    def close(self) -> None:  # noqa: B027
        """Disconnect."""


class LocalPool(Pools):
    def __init__(self, client: PoolClient) -> None:
        self._client = client
        self._patience_s = PATIENCE_S

    def ask(self, query: Request, timeout_s: float) -> Question:
        return _LocalQuestion(self, self._client.send(query), timeout_s)

    def end_step(self) -> list[Relayed]:
        self._patience_s = PATIENCE_S
        return []

    def close(self) -> None:
        self._client.close()

    def wait(self, pending: Future[Any], patient: bool) -> Any:
        started = time.monotonic()
        answer = self._client.wait(pending, max(self._patience_s, 0) if patient else 0)
        self._patience_s -= time.monotonic() - started
        return answer


class _LocalQuestion(Question):
    def __init__(self, pool: LocalPool, pending: Future[Any], timeout_s: float) -> None:
        self._pool, self._pending, self._timeout_s = pool, pending, timeout_s
        self._asked = time.monotonic()

    def answers(self) -> list[Any] | None:
        if (answer := self._pool.wait(self._pending, patient=not self.waited_s)) is not None:
            return [answer]
        self.waited_s = time.monotonic() - self._asked
        if self.waited_s > self._timeout_s:
            self.cancel()
            raise PoolError("the pool missed the lookup's deadline")
        return None

    def cancel(self) -> None:
        self._pool._client.cancel(self._pending)


class RemotePools(Pools):
    """The scheduler's end of a relay. The workers keep the deadlines, and always answer."""

    def __init__(self, hosts: int) -> None:
        self._hosts = hosts
        self._ids = itertools.count()
        self._outbox: list[Relayed] = []
        self._open: dict[int, _RemoteQuestion] = {}

    def ask(self, query: Request, timeout_s: float) -> Question:
        self._outbox.append(relayed := Relayed(next(self._ids), query, timeout_s))
        # An answer ends any other query, but a pin lasts until it is cancelled.
        release = Relayed(relayed.id, None, 0.0) if isinstance(query, Pin) else None
        self._open[relayed.id] = question = _RemoteQuestion(self._hosts, self._outbox, release)
        return question

    def end_step(self) -> list[Relayed]:
        outbox = self._outbox.copy()
        self._outbox.clear()
        return outbox

    def deliver(self, returned: list[Returned]) -> None:
        for one in returned:
            question = self._open[one.id]
            question.received.append(one.answer)
            question.waited_s = max(question.waited_s, one.waited_s)
            if len(question.received) == self._hosts:
                del self._open[one.id]


class _RemoteQuestion(Question):
    def __init__(self, hosts: int, outbox: list[Relayed], release: Relayed | None) -> None:
        self._hosts, self._outbox, self._release = hosts, outbox, release
        self.received: list[Any] = []

    def answers(self) -> list[Any] | None:
        if any(answer is None for answer in self.received):
            raise PoolError("a worker's pool did not answer")
        return self.received if len(self.received) == self._hosts else None

    def cancel(self) -> None:
        """The answers still come, and are dropped."""
        if self._release:
            self._outbox.append(self._release)


class Relay:
    """A worker's end of a relay."""

    def __init__(self, pool: LocalPool) -> None:
        self._pool = pool
        self._open: dict[int, Question] = {}
        self._pins: dict[int, Question] = {}

    def ask(self, queries: list[Relayed]) -> None:
        self._pool.end_step()
        for relayed in queries:
            if relayed.query is None:
                self._pins.pop(relayed.id).cancel()
                continue
            self._open[relayed.id] = question = self._pool.ask(relayed.query, relayed.timeout_s)
            if isinstance(relayed.query, Pin):
                self._pins[relayed.id] = question

    def take_answers(self) -> list[Returned]:
        returned = []
        for query_id, question in list(self._open.items()):
            try:
                answers = question.answers()
            except PoolError:
                answers = [None]
            if answers:
                del self._open[query_id]
                returned.append(Returned(query_id, answers[0], question.waited_s))
        return returned

    def close(self) -> None:
        self._pool.close()
