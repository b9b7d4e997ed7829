"""What the scheduler and the workers tell each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from vllm_kvplug.connector.deployment import Deployment, WorkerInfo
from vllm_kvplug.connector.jobs import JobResult, LoadJob, StoreJob
from vllm_kvplug.connector.pools import PoolAnswer, PoolQuery


@dataclass(frozen=True)
class HandshakeMetadata(base.KVConnectorHandshakeMetadata):
    """From each worker, at start-up."""

    worker: WorkerInfo
    others: base.KVConnectorHandshakeMetadata | None = None
    """Inside a `MultiConnector`, the handshake of its other children."""


@dataclass
class StepMetadata(base.KVConnectorMetadata):
    """To every worker, with each engine step."""

    loads: dict[str, LoadJob] = field(default_factory=dict)
    """By request id."""
    stores: dict[int, StoreJob] = field(default_factory=dict)
    queries: list[PoolQuery] = field(default_factory=list)
    """For the first rank on each host to relay to its pool."""
    idle: bool = False
    """Whether the step runs no model."""
    deployment: Deployment | None = None
    """Only on the first step."""


@dataclass
class WorkerMetadata(base.KVConnectorWorkerMetadata):
    """From the workers, after a step."""

    stores: Counter[int]
    """How many workers have just finished each store."""
    answers: list[PoolAnswer]
    results: list[tuple[str, JobResult]]
    """For metrics: each "load" and "store" that a worker has finished."""

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            self.stores + other.stores, self.answers + other.answers, self.results + other.results
        )
