"""Translates the calls of vLLM's scheduler into the events of `connector.request.RequestState`,
and collects the loads and stores that the workers run with each step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.deployment import WorkerInfo, host_of
from vllm_kvplug.connector.identity import PRIVATE_AFTER_RESET, random_key
from vllm_kvplug.connector.jobs import StoreJob, Tables
from vllm_kvplug.connector.lookups import SchedulerContext
from vllm_kvplug.connector.points import PointChooser
from vllm_kvplug.connector.pools import EnginePools, HostPool
from vllm_kvplug.connector.request import RequestState, RequestStatus
from vllm_kvplug.connector.siblings import Siblings
from vllm_kvplug.engines.vllm import compat, interfaces, planning
from vllm_kvplug.engines.vllm.events import PoolWatcher
from vllm_kvplug.engines.vllm.hand_overs import HandOvers
from vllm_kvplug.engines.vllm.identity import ChainFactory
from vllm_kvplug.engines.vllm.interfaces import SchedulerOutput, VllmRequest
from vllm_kvplug.engines.vllm.messages import StepMetadata, WorkerMetadata
from vllm_kvplug.engines.vllm.metrics import ConnectorStats
from vllm_kvplug.engines.vllm.pending_stores import PendingStores
from vllm_kvplug.engines.vllm.prefill import PrefillStores
from vllm_kvplug.engines.vllm.replies import ReplyStores
from vllm_kvplug.engines.vllm.staleness import Names, StaleBlockGuard
from vllm_kvplug.engines.vllm.worker import ConnectorWorker
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.outcome import Outcome
from vllm_kvplug.prefix.requested import read_options
from vllm_kvplug.rpc.protocol import Served

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _VllmRequestState(RequestState):
    request: VllmRequest
    preemptions: int
    names: tuple[Names, Names]
    """The request's names in vLLM's prefix cache and in its encoder cache."""
    was_allocated: bool = False


class ConnectorScheduler:
    def __init__(
        self,
        vllm_config: Any,
        settings: Settings,
        groups: Sequence[compat.EngineGroup],
        manager: interfaces.KVCacheManager,
        workers: Mapping[tuple[int, int], WorkerInfo],
        hands_over: bool = True,
    ) -> None:
        deployment = planning.deploy(vllm_config, settings, manager, workers)
        geometry = deployment.schema.geometry
        self._roles = vllm_config.kv_transfer_config
        self._chains = ChainFactory(vllm_config, deployment.namespace, geometry.chunk_tokens)
        self._block_pool = manager.block_pool
        self._stale_blocks = StaleBlockGuard(self._block_pool)
        self.pending_stores = PendingStores(self._block_pool, geometry, len(workers))
        self.stats = stats = ConnectorStats()

        local = None
        if list(deployment.scopes) == [host_of(settings)]:
            local = HostPool(PoolClient(settings, *deployment.scopes.values()))
            local.client.connect()
        self._pools = EnginePools(settings.lookup_timeout, local, len(deployment.scopes))
        self.watcher = PoolWatcher(vllm_config, manager, geometry, self._pools)

        needs_cuts = geometry.has_states or any(group.only_at_step_ends for group in groups)
        cuts_steps = needs_cuts and compat.hook_step_ends(vllm_config, manager, self._step_end)
        planner = planning.planner_for(vllm_config, settings, deployment, manager, cuts_steps)
        points = PointChooser(planner, lambda kind: stats.skipped(kind, "never_hits"))
        siblings = Siblings(*deployment.advert) if deployment.advert else None
        context = SchedulerContext(deployment.schema, points, self._pools, siblings=siblings)
        self._context = context
        if siblings:
            self._pools.tell(siblings.announcement)
        self._prefills = PrefillStores(
            vllm_config, context, groups, self.pending_stores, stats, cuts_steps
        )
        self._hand_overs = HandOvers(context, stats, hands_over)
        self._replies = replies = ReplyStores(vllm_config, context)
        if geometry.needs_point and self._roles.is_kv_producer and PointKind.END in planner.kinds:
            compat.hook_block_release(manager, replies.block_tokens, replies.unsettled_tokens)

        self.requests: dict[str, _VllmRequestState] = {}
        self._prefilling: dict[str, _VllmRequestState] = {}
        """The requests that have blocks and are not yet decoding."""
        self._sampling: list[_VllmRequestState] = []
        """The requests whose last prefill step is still running."""
        self._outcomes: list[Outcome] = []
        self.explanations: dict[str, Outcome] = {}
        """For the requests that asked for one, until they finish."""
        self._is_private = deployment.is_private
        if self._is_private:
            self._report()
        self._with_hits: list[RequestState] = []
        """The requests for which this step has offered vLLM a load."""
        self._step = StepMetadata(deployment=deployment)

    def look_up(self, request: VllmRequest, local_tokens: int) -> int | None:
        """How many tokens past vLLM's own hit we can load; None to be asked again."""
        self._stale_blocks.check_for_reset()
        state = self.requests.get(request.request_id)
        if state is None or state.preemptions != request.num_preemptions:
            state = self._add(request, preempted=state)
        # vLLM runs a request that must compute its prompt at once, whatever we answer.
        may_wait = compat.may_reuse(request)
        tokens = state.look_up(local_tokens, self._block_pool.get_num_free_blocks(), may_wait)
        if tokens is not None and state.may_store:
            self._prefills.choose_points(request, state)
        if tokens:
            self._with_hits.append(state)
        return tokens

    def allocated(self, request: VllmRequest, blocks: interfaces.KVCacheBlocks, load: int) -> None:
        """vLLM has given the request blocks, and wants `load` of the tokens that we offered."""
        state = self.requests.get(request.request_id)
        if state is None or (hit := state.hit) is None:
            return
        self._stale_blocks.note(*state.names)
        if request.resumable:
            return
        if not state.was_allocated:
            self.stats.looked_up(state, hit, load)
            self.watcher.found(request, state.chain, hit)
        state.was_allocated = True
        self._prefilling[request.request_id] = state
        if load:
            job = state.start_load(hit, load, blocks.get_block_ids())
            self._step.loads[request.request_id] = job
        elif state.status is not RequestStatus.LOADING:
            state.start_prefill()
            self._hand_overs.stop_waiting(request.request_id, state)

    def end_step(self, output: SchedulerOutput) -> StepMetadata:
        # Only prefills are visited: decoding costs nothing here, and is stored when it ends.
        scheduled = output.num_scheduled_tokens
        self._time_prefills()
        for request_id in [each for each in self._prefilling if each in scheduled]:
            self._prefill_step(self._prefilling[request_id], output)
        while self._with_hits:
            self._with_hits.pop().pin_while_waiting()
        if self._outcomes:
            self._report()
        self.watcher.advance(self.stats)
        step, self._step = self._step, StepMetadata()
        step.queries, step.idle = self._pools.end_step(), not scheduled
        return step

    def take_output(self, output: interfaces.KVConnectorOutput) -> None:
        if isinstance(metadata := output.kv_connector_worker_meta, WorkerMetadata):
            self._end_stores(metadata.stores)
            self._pools.deliver(metadata.answers)
            self.stats.ran_jobs(metadata.results)
        for request_id in output.finished_recving or ():
            state = self.requests.get(request_id)
            if state and state.status is RequestStatus.LOADING:
                failed = request_id in output.failed_recving
                self.stats.loaded(state, failed)
                state.end_load(failed)
                self._hand_overs.stop_waiting(request_id, state)

    def finish(self, request: VllmRequest, tables: Tables) -> dict[str, object] | None:
        """Returns the `kv_transfer_params` of the request's response."""
        self._prefilling.pop(request.request_id, None)
        self._time_prefills()
        params = self._hand_overs.finish(request)
        if state := self.requests.pop(request.request_id, None):
            # After a hand-over, the end would be a second state, one token further on.
            if state.may_store and state.preemptions == request.num_preemptions and not params:
                self._submit(request, self._replies.at_end(request, state, tables))
            state.end(RequestStatus.FINISHED)
        return params

    def flush_stores(self, worker: ConnectorWorker) -> None:
        """Finish every store on the engine's only worker, with no further step."""
        stores, self._step.stores = self._step.stores, {}
        unfinished = worker.finish_stores(stores)
        self._end_stores({each: 1 for each in self.pending_stores.by_id if each not in unfinished})

    def reset(self) -> None:
        """The weights may have changed. Other engines share the pool, so we move to a private
        namespace and clear nothing."""
        self._chains.namespace, self._is_private = random_key(), True
        logger.warning(PRIVATE_AFTER_RESET)
        self._report()
        for request_id, state in list(self.requests.items()):
            state.may_store = False  # What it has computed so far belongs to neither namespace.
            if not state.was_allocated:
                self.requests.pop(request_id).abandon_lookup()
        self.watcher.forget(store.job for store in self.pending_stores.by_id.values())

    def close(self) -> None:
        self._pools.close()

    def _add(self, request: VllmRequest, preempted: RequestState | None) -> _VllmRequestState:
        options = read_options(request.kv_transfer_params)
        may_load = (
            self._roles.is_kv_consumer and compat.may_reuse(request) and options.load_tokens > 0
        )
        may_store = (
            self._roles.is_kv_producer and not request.resumable and options.store_tokens > 0
        )
        if preempted:
            preempted.end(RequestStatus.PREEMPTED)
            may_load &= preempted.may_load
            self._prefilling.pop(request.request_id, None)
        chain = self._chains.of(request)
        prompt, ignored = planning.read_prompt(request, self._context.points.planner, chain)
        if may_store and not request.num_preemptions:
            self.stats.skipped(PointKind.REQUESTED, "invalid", ignored)
        names, preemptions = self._chains.names(request), request.num_preemptions
        state = self.requests[request.request_id] = _VllmRequestState(
            self._context, chain, prompt, may_load, may_store, options, request, preemptions, names
        )
        state.arrived_at = request.arrival_time
        if not self._is_private:
            state.chain_of = partial(self._chains.of_sibling, request)
        state.shared_chunk = self.watcher.shared_chunk(request, chain)
        if request.resumable:  # Streaming input rewrites tokens that we would already have hashed.
            state.abandon_lookup()
        self._hand_overs.add(request, state)
        return state

    def _step_end(self, request: VllmRequest, budgeted: range, kept: range) -> int:
        state = self.requests.get(request.request_id)
        return self._prefills.step_end(state, budgeted, kept, self._block_pool.hash_block_size)

    def _prefill_step(self, state: _VllmRequestState, output: SchedulerOutput) -> None:
        request, start = state.request, state.request.num_computed_tokens
        step = range(start, start + output.num_scheduled_tokens[request.request_id])
        if not state.step_ends:
            if state.hit and self._context.schema.geometry.needs_point:
                self.stats.began_prefill(state, state.hit, start)
            state.may_store = state.may_store and self._is_fresh(state, start, output)
        is_first_step = not (state.step_ends or state.preemptions)
        state.schedule_prefill_step(step)
        if is_first_step and state.outcome:
            self._outcomes.append(state.outcome)
            if state.options.explain:
                self.explanations[request.request_id] = state.outcome
        if state.status is RequestStatus.DECODING:
            self._sampling.append(self._prefilling.pop(request.request_id))
        if state.may_store:
            blocks = output.kv_connector_block_state
            checkpoints = blocks.boundary_state_offloads.get(request.request_id, ())
            tables = blocks.get_block_ids(request.request_id)
            job = self._prefills.after_step(state, step, tables, checkpoints)
            self._submit(request, job)
            self._hand_overs.after_step(request, state, step, job)

    def _report(self) -> None:
        outcomes, self._outcomes = self._outcomes, []
        self._pools.tell(Served(outcomes, self._is_private))

    def _time_prefills(self) -> None:
        running, self._sampling = self._sampling, []
        for state in running:
            if state.status is not RequestStatus.DECODING:
                continue
            if state.request.num_tokens > state.prefill_tokens:
                state.first_token_sampled()
            else:
                self._sampling.append(state)

    def _is_fresh(self, state: _VllmRequestState, start: int, output: SchedulerOutput) -> bool:
        """Whether the KV before `start` is known to match the request's keys."""
        block_names, encoder_names = state.names
        if state.loaded == range(start):  # We loaded all of that KV, or there is none.
            return self._stale_blocks.is_fresh({}, encoder_names)
        # Another connector's load within this step is known to have failed only after our store.
        if output.has_sync_kv_loads:
            return False
        return self._stale_blocks.is_fresh(block_names, encoder_names)

    def _submit(self, request: VllmRequest, job: StoreJob | None) -> None:
        if job:
            self._step.stores[self.pending_stores.add(request, job)] = job

    def _end_stores(self, workers_by_store: Mapping[int, int]) -> None:
        for store in self.pending_stores.report(workers_by_store):
            self.watcher.stored(store.request, store.job)
