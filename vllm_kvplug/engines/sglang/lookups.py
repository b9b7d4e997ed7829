"""Runs lookups beside the scheduler, and lets its ranks agree on the result."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import LifoQueue
from typing import Any

import msgspec
import torch

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.engines.sglang.paging import PageChain
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import PointKind, Scope
from vllm_kvplug.prefix.lookup import Hit, look_up, run
from vllm_kvplug.prefix.queries import TIER_SHARE, Query
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.projection.geometry import Geometry

THREADS = 8
"""Threads for lookups. When all are waiting on a tier, a lookup that memory could answer queues."""

_KINDS = (None, *PointKind)


@dataclass(frozen=True, slots=True)
class Reach:
    """One rank's answer to a lookup."""

    request: Any
    chain: PageChain
    local_tokens: int
    """What SGLang's own cache has."""
    hit: Hit | None = None
    """None from a rank that leaves the asking to another."""


@dataclass(frozen=True, slots=True)
class Agreement:
    """What a lookup found on every host. It is the same on every rank."""

    position: int
    """Where the request can continue; 0 is a miss."""
    kind: PointKind | None
    """That of the resume point at `position`, if there is one."""
    matched_tokens: int
    """How far the prompt follows stored chunks."""


def agree(reach: Reach | None, geometry: Geometry, reduce: Callable[..., None]) -> Agreement:
    """A collective. `reach` is None if this rank's lookup failed."""
    hit = Hit() if reach is None else reach.hit
    if hit is None:
        votes = torch.full([4], torch.iinfo(torch.int64).max)
    else:
        kind = _KINDS.index(hit.point.kind if hit.point else None)
        votes = torch.tensor([hit.position, -hit.position, kind, hit.matched_tokens])
    reduce(votes, torch.distributed.ReduceOp.MIN)
    least, minus_most, kind, matched_tokens = votes.tolist()
    if least == -minus_most:
        return Agreement(least, _KINDS[kind], matched_tokens)
    position = 0 if geometry.needs_point else least - least % geometry.chunk_tokens
    return Agreement(position, None, matched_tokens)


class Lookups:
    """The threads that ask this host's pool."""

    def __init__(self, settings: Settings, schema: Schema, scope: Scope) -> None:
        self._schema, self._timeout_s = schema, settings.lookup_timeout
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="kvplug-lookup")
        self._clients = LifoQueue[PoolClient]()
        for _ in range(THREADS):
            self._clients.put(client := PoolClient(settings, scope))
        client.connect()

    def submit(self, reach: Reach) -> Future[Reach]:
        """Fills in `reach.hit`. The future ends by the deadline. A fault is a miss."""
        deadline = time.monotonic() + self._timeout_s
        return self._threads.submit(self._look_up, reach, deadline)

    def close(self) -> None:
        self._threads.shutdown()
        while not self._clients.empty():
            self._clients.get().close()

    def _look_up(self, reach: Reach, deadline: float) -> Reach:
        chain, client = reach.chain, self._clients.get()

        def ask(query: Query) -> Any:
            left_s = max(deadline - time.monotonic(), 0.0)
            pending = client.send(msgspec.structs.replace(query, wait_s=left_s * TIER_SHARE))
            if (answer := client.wait(pending, left_s)) is None:
                client.cancel(pending)
                raise PoolError("the lookup is past its deadline")
            return answer

        try:
            hit = run(look_up(chain, self._schema, reach.local_tokens, chain.last_position), ask)
            return replace(reach, hit=hit)
        except PoolError:
            return replace(reach, hit=Hit())
        finally:
            self._clients.put(client)
