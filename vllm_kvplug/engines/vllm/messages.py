"""What the scheduler and the workers tell each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_kvplug.connector.jobs import Load, Store
from vllm_kvplug.connector.mover import Moved
from vllm_kvplug.prefix.entries import Scope
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.rpc.protocol import Request


@dataclass(frozen=True)
class Introduction(KVConnectorHandshakeMetadata):
    """From each worker, at start-up."""

    rank: int
    host: str
    """Equal for workers that share a pool."""
    pool_bytes: int | None
    """None if its pool has yet to answer."""
    model_key: Key | None
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class Deployment:
    """What the scheduler made of the introductions. It rides on the first step."""

    schema: Schema
    scopes: dict[str, Scope]
    """By host."""
    leaders: frozenset[int]
    """The first rank on each host."""
    relayed: bool
    """Whether the leaders put the scheduler's queries to the pools, since it cannot itself."""
    capacity_tokens: int
    """The deepest position that every pool has room for, with its resume point."""


class Relayed(NamedTuple):
    id: int
    query: Request | None
    """None cancels the one with this id, and so releases a pin."""
    timeout_s: float


class Returned(NamedTuple):
    id: int
    answer: Any
    """None if the pool failed to give one."""
    waited_s: float


@dataclass
class Step(KVConnectorMetadata):
    """To every worker, with each engine step."""

    loads: dict[str, Load] = field(default_factory=dict)
    """By request id."""
    stores: dict[int, Store] = field(default_factory=dict)
    queries: list[Relayed] = field(default_factory=list)
    idle: bool = False
    """Whether the step runs no model."""
    deployment: Deployment | None = None


@dataclass
class Report(KVConnectorWorkerMetadata):
    """From the workers, after a step."""

    stores: Counter[int] = field(default_factory=Counter)
    """How many workers have just finished each store."""
    answers: list[Returned] = field(default_factory=list)
    moves: list[tuple[str, Moved]] = field(default_factory=list)
    """For metrics: each "load" and "store" that a worker has finished."""

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.stores + other.stores, self.answers + other.answers, self.moves + other.moves
        )
