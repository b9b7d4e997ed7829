"""Runs lookups beside the scheduler, and lets its ranks agree on the result."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import LifoQueue
from typing import Any

import msgspec
import torch

from vllm_kvplug.engines.sglang.paging import PageChain
from vllm_kvplug.errors import PoolError
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.lookup import look_up, run
from vllm_kvplug.prefix.queries import TIER_SHARE, Query
from vllm_kvplug.prefix.shards import Schema
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.settings import Settings
from vllm_kvplug.shm.client import PoolClient

THREADS = 8
"""So many lookups can wait for a tier before one that needs none has to queue."""


@dataclass(frozen=True, slots=True)
class Reach:
    """One rank's answer to a lookup."""

    chain: PageChain
    local_tokens: int
    """What SGLang's own cache has."""
    position: int | None
    """Where the request can continue. None from a rank that leaves the asking to another."""


def agree(reach: Reach | None, geometry: Geometry, reduce: Callable[..., None]) -> int:
    """A position that every host can restore, or 0. A collective; None is a failed lookup."""
    position = 0 if reach is None else reach.position
    abstention = torch.iinfo(torch.int64).max
    votes = torch.tensor([abstention] * 2 if position is None else [position, -position])
    reduce(votes, torch.distributed.ReduceOp.MIN)
    least, most = int(votes[0]), -int(votes[1])
    if least == most:
        return least
    return 0 if geometry.needs_point else least - least % geometry.chunk_tokens


class Lookups:
    """The threads that ask this host's pool."""

    def __init__(self, settings: Settings, schema: Schema, scope: Scope) -> None:
        self._schema, self._timeout_s = schema, settings.lookup_timeout
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="kvplug-lookup")
        self._clients = LifoQueue[PoolClient]()
        for _ in range(THREADS):
            self._clients.put(client := PoolClient(settings, scope))
        client.connect()

    def submit(self, chain: PageChain, local_tokens: int) -> Future[Reach]:
        """The future ends by the deadline. A fault is a miss."""
        deadline = time.monotonic() + self._timeout_s
        return self._threads.submit(self._look_up, chain, local_tokens, deadline)

    def close(self) -> None:
        self._threads.shutdown()
        while not self._clients.empty():
            self._clients.get().close()

    def _look_up(self, chain: PageChain, local_tokens: int, deadline: float) -> Reach:
        client = self._clients.get()

        def ask(query: Query) -> Any:
            left_s = max(deadline - time.monotonic(), 0.0)
            pending = client.send(msgspec.structs.replace(query, wait_s=left_s * TIER_SHARE))
            if (answer := pending.result(left_s)) is None:
                pending.cancel()
                raise PoolError("the lookup is past its deadline")
            return answer

        try:
            hit = run(look_up(chain, self._schema, local_tokens, chain.last_position), ask)
            return Reach(chain, local_tokens, hit.position)
        except PoolError:
            return Reach(chain, local_tokens, 0)
        finally:
            self._clients.put(client)
