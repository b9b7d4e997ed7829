"""A worker's side: runs the scheduler's loads and stores on this rank's tensors."""

from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.jobs import Store
from vllm_kvplug.connector.mover import Moved, Mover
from vllm_kvplug.connector.sharing import host_of
from vllm_kvplug.engines.vllm.compat import EngineGroup
from vllm_kvplug.engines.vllm.identity import model_key
from vllm_kvplug.engines.vllm.messages import Deployment, Introduction, Report, Step
from vllm_kvplug.engines.vllm.pools import LocalPool, Relay
from vllm_kvplug.engines.vllm.ranks import read_holdings
from vllm_kvplug.errors import PoolError
from vllm_kvplug.transfer.select import copier_for

IDLE_WAIT_S = 0.01
"""How long a step with no model to run waits for loads, to save the engine another step."""

Id = TypeVar("Id")


class WorkerSide:
    def __init__(
        self,
        vllm_config: Any,
        settings: Settings,
        groups: list[EngineGroup],
        views: Mapping[str, torch.Tensor],
    ) -> None:
        self._settings = settings
        self._held = read_holdings(vllm_config, groups, views)
        self._copier = copier_for(next((v.device for v in views.values()), torch.device("cpu")))
        # Starts this host's pool and maps its memory now, while errors can still stop start-up.
        self._first_client = PoolClient(settings, None, map_memory=True)
        self._first_client.connect()
        self.introduction = Introduction(
            vllm_config.parallel_config.rank,
            host_of(settings),
            _pool_bytes(self._first_client),
            model_key(vllm_config),
            tuple(shard for shard, _ in self._held),
        )
        self._mover: Mover
        self._relay: Relay | None = None
        self._deployed = False
        self._loads: dict[str, Future[Moved]] = {}
        self._stores: dict[int, Future[Moved]] = {}
        self._due: Mapping[int, Store] = {}
        self._moves: list[tuple[str, Moved]] = []

    def begin_step(self, step: Step) -> None:
        """Loads fill blocks that this step does not touch, so they can overlap it."""
        if step.deployment:
            self._deploy(step.deployment)
        self._start_due_stores()  # With PP and speculation, some runners never end a step.
        for request_id, load in step.loads.items():
            self._loads[request_id] = self._mover.load(load)
        if self._relay:
            self._relay.ask(step.queries)
        self._due = step.stores

    def end_step(self, step: Step) -> None:
        self._start_due_stores()
        if step.idle and self._loads:
            wait(self._loads.values(), IDLE_WAIT_S, return_when="FIRST_COMPLETED")

    def finish_stores(self, more: Mapping[int, Store]) -> Collection[int]:
        """Wait for these and all earlier ones, except those returned: their step is half run."""
        self._start_stores(more)
        wait(self._stores.values())
        return self._due

    def take_loads(self) -> dict[str, Moved]:
        return self._take("load", self._loads)

    def take_report(self) -> Report | None:
        stores = self._take("store", self._stores)
        answers = self._relay.take_answers() if self._relay else []
        moves, self._moves = self._moves, []
        return Report(Counter(stores.keys()), answers, moves) if moves or answers else None

    def close(self) -> None:
        if self._deployed:
            self._mover.close()
        if self._relay:
            self._relay.close()
        self._first_client.close()

    def _deploy(self, deployment: Deployment) -> None:
        scope = deployment.scopes[self.introduction.host]
        leads = self.introduction.rank in deployment.leaders
        self._mover = Mover(
            self._settings, deployment.schema, scope, self._held, self._copier, counts_hits=leads
        )
        self._deployed = True
        if leads and deployment.relayed:
            self._relay = Relay(LocalPool(PoolClient(self._settings, scope)))

    def _start_due_stores(self) -> None:
        self._start_stores(self._due)
        self._due = {}

    def _start_stores(self, stores: Mapping[int, Store]) -> None:
        for store_id, store in stores.items():
            self._stores[store_id] = self._mover.store(store)

    def _take(self, direction: str, jobs: dict[Id, Future[Moved]]) -> dict[Id, Moved]:
        done = {job_id: future.result() for job_id, future in jobs.items() if future.done()}
        for job_id, moved in done.items():
            del jobs[job_id]
            self._moves.append((direction, moved))
        return done


def _pool_bytes(client: PoolClient) -> int | None:
    try:
        return client.memory.size_bytes
    except PoolError:
        return None
