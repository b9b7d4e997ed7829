"""Runs the scheduler's loads and stores on this rank's tensors."""

from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import torch

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.deployment import Deployment, WorkerInfo, host_of
from vllm_kvplug.connector.jobs import JobResult, LoadJob, StoreJob
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.connector.pools import HostPool
from vllm_kvplug.connector.portable import RankTiles, reason_for
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.engines.vllm.identity import model_key, model_weights
from vllm_kvplug.engines.vllm.messages import StepMetadata, WorkerMetadata
from vllm_kvplug.engines.vllm.provenance import provenance_of
from vllm_kvplug.engines.vllm.ranks import read_shards, tile_shard
from vllm_kvplug.errors import PoolError
from vllm_kvplug.models.derive import derive
from vllm_kvplug.models.portability import state_shape
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.transfer.copier import TiledPages
from vllm_kvplug.transfer.select import copier_for

IDLE_WAIT_S = 0.01
"""How long a step with no model to run waits for loads, to save the engine another step."""

Id = TypeVar("Id")


class ConnectorWorker:
    def __init__(
        self,
        vllm_config: Any,
        settings: Settings,
        groups: list[EngineGroup],
        views: Mapping[str, torch.Tensor],
    ) -> None:
        self._settings = settings
        self._shards = read_shards(vllm_config, groups, views)
        device = next((view.device for view in views.values()), torch.device("cpu"))
        self._copier = copier_for(device, settings.gpu_copy)
        # Start this host's pool and map its memory now, while an error can still stop start-up.
        self._first_client = PoolClient(settings, None, map_memory=True)
        self._first_client.connect()
        with suppress(PoolError):  # A pool that comes later is pinned in the background.
            self._copier.prepare(self._first_client.memory)
        weights = model_weights(vllm_config)
        self._tiled: list[TiledPages] = []
        self.info = WorkerInfo(
            vllm_config.parallel_config.rank,
            host_of(settings),
            model_key(vllm_config, weights) if weights else None,
            tuple(shard for shard, _ in self._shards),
            _pool_bytes(self._first_client),
            self._tile(vllm_config, groups, views, weights)
            if weights
            else "its weights are unknown",
        )
        self._mover: Mover
        self._relay: HostPool | None = None
        self._loads: dict[str, Future[JobResult]] = {}
        self._stores: dict[int, Future[JobResult]] = {}
        self._due: Mapping[int, StoreJob] = {}
        self._due_loads: Mapping[str, LoadJob] = {}
        self._before_step: object = None
        self._results: list[tuple[str, JobResult]] = []

    def begin_step(self, step: StepMetadata) -> None:
        """Loads fill blocks that this step does not touch, so they can overlap it."""
        if step.deployment:
            self._deploy(step.deployment)
        self._start_due_stores()  # With PP and speculation, some runners never end a step.
        self.start_loads()
        if step.loads:
            # After vLLM has zeroed their blocks, and before the forward pass.
            self._due_loads, self._before_step = step.loads, self._copier.mark()
            if self._before_step is None:  # On a CPU, the forward pass returns only when done.
                self.start_loads()
        if self._relay:
            self._relay.begin_step()
            for query in step.queries:
                self._relay.send(query)
        self._due = step.stores

    def start_loads(self) -> None:
        """Once the forward pass is launched, so that loads do not compete with it for the GIL."""
        for request_id, load in self._due_loads.items():
            self._loads[request_id] = self._mover.load(load, self._before_step)
        self._due_loads = {}

    def end_step(self, step: StepMetadata) -> None:
        self._start_due_stores()
        if step.idle and self._loads:
            wait(self._loads.values(), IDLE_WAIT_S, return_when="FIRST_COMPLETED")

    def finish_stores(self, more: Mapping[int, StoreJob]) -> Collection[int]:
        """Run `more`, and wait for all stores. Returns those whose step has yet to end."""
        self._start_stores(more)
        wait(self._stores.values())
        return self._due

    def take_loads(self) -> dict[str, JobResult]:
        return self._take("load", self._loads)

    def take_metadata(self) -> WorkerMetadata | None:
        if self._stores:
            self._mover.shed_stores()
        stores = self._take("store", self._stores)
        answers = self._relay.poll_all() if self._relay else []
        results, self._results = self._results, []
        return (
            WorkerMetadata(Counter(stores.keys()), answers, results) if results or answers else None
        )

    def close(self) -> None:
        if hasattr(self, "_mover"):
            self._mover.close()
        if self._relay:
            self._relay.client.close()
        self._first_client.close()

    def _tile(
        self,
        vllm_config: Any,
        groups: list[EngineGroup],
        views: Mapping[str, torch.Tensor],
        weights: list[Key],
    ) -> RankTiles | str:
        served = derive(vllm_config.model_config.hf_config.to_dict())
        try:
            provenance, state = provenance_of(vllm_config, served, weights), state_shape(served)
            self._tiled = [
                tile_shard(vllm_config, groups[held[0].group_index], views, held, state)
                for held in self._shards
            ]
            return RankTiles.of(weights[0], provenance, self._shards, self._tiled)
        except Exception as error:
            return reason_for(error)

    def _deploy(self, deployment: Deployment) -> None:
        schema, scope = deployment.schema, deployment.scopes[self.info.host]
        is_first = self.info.rank in deployment.first_ranks
        self._mover = Mover(
            self._settings, schema, scope, self._shards, self._copier, is_first, self._tiled
        )
        if is_first:  # It connects only if the scheduler relays a query.
            self._relay = HostPool(PoolClient(self._settings, scope))

    def _start_due_stores(self) -> None:
        self._start_stores(self._due)
        self._due = {}

    def _start_stores(self, stores: Mapping[int, StoreJob]) -> None:
        for store_id, store in stores.items():
            self._stores[store_id] = self._mover.store(store)

    def _take(self, direction: str, jobs: dict[Id, Future[JobResult]]) -> dict[Id, JobResult]:
        done = {job_id: future.result() for job_id, future in jobs.items() if future.done()}
        for job_id, result in done.items():
            del jobs[job_id]
            self._results.append((direction, result))
        return done


def _pool_bytes(client: PoolClient) -> int | None:
    try:
        return client.memory.size_bytes
    except PoolError:
        return None
