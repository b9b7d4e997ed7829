"""The scheduler's side: looks requests up, and tells the workers what to load and store."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.jobs import Load, Store, Tables
from vllm_kvplug.connector.sharing import namespace_of, random_key
from vllm_kvplug.engines.vllm import compat
from vllm_kvplug.engines.vllm.admission import Admission
from vllm_kvplug.engines.vllm.deployment import deploy
from vllm_kvplug.engines.vllm.events import Announcer, Watcher
from vllm_kvplug.engines.vllm.holds import Holds
from vllm_kvplug.engines.vllm.identity import Chains
from vllm_kvplug.engines.vllm.messages import Introduction, Report, Step
from vllm_kvplug.engines.vllm.metrics import Stats
from vllm_kvplug.engines.vllm.planning import planner_for
from vllm_kvplug.engines.vllm.pools import LocalPool, Pools, RemotePools
from vllm_kvplug.engines.vllm.prefill import Prefills
from vllm_kvplug.engines.vllm.provenance import Provenance
from vllm_kvplug.engines.vllm.replies import Replies
from vllm_kvplug.engines.vllm.search import Search
from vllm_kvplug.engines.vllm.worker import WorkerSide
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.lookup import Hit, look_up
from vllm_kvplug.prefix.sampling import KindSampler

MIN_GAIN_TOKENS = 32
"""A load costs an engine step, so it must add this much to a hit in the engine's own cache."""


class SchedulerSide:
    def __init__(
        self,
        vllm_config: Any,
        settings: Settings,
        groups: Sequence[compat.EngineGroup],
        kv_cache_manager: Any,
        workers: Mapping[tuple[int, int], Introduction],
    ) -> None:
        block_tokens = [m.block_size for m in kv_cache_manager.coordinator.single_type_managers]
        deployment = deploy(vllm_config, settings, block_tokens, workers)
        self._schema = schema = deployment.schema
        self._roles = vllm_config.kv_transfer_config
        self._timeout_s = settings.lookup_timeout
        namespace = namespace_of(schema, (worker.model_key for worker in workers.values()))
        self._chains = Chains(vllm_config, namespace, schema.geometry.chunk_tokens)
        self._block_pool = kv_cache_manager.block_pool
        self._provenance = Provenance(self._block_pool)
        self._holds = Holds(self._block_pool, schema.geometry, len(workers))
        self.stats = Stats()

        self._hash_tokens: int = self._block_pool.hash_block_size
        self._decode_shaped_tokens = compat.step_tokens_taken_for_decoding(vllm_config)
        self._lookahead_tokens = compat.lookahead_tokens(vllm_config)
        has_states = any(group.kind.is_recurrent for group in groups)
        cuts_steps = has_states and compat.hook_step_ends(
            vllm_config, kv_cache_manager, self._step_end
        )
        planner = planner_for(vllm_config, settings, deployment, kv_cache_manager, cuts_steps)
        sampler, retention = KindSampler(), vllm_config.cache_config.prefix_cache_retention_interval
        self._prefills = Prefills(
            schema, groups, planner, sampler, self._holds, self.stats, cuts_steps, retention
        )
        self._replies = Replies(
            schema,
            planner,
            sampler,
            self.stats,
            vllm_config.num_speculative_tokens,
            pipelined=vllm_config.parallel_config.pipeline_parallel_size > 1,
        )
        stores_replies = self._roles.is_kv_producer and PointKind.END in planner.kinds
        if schema.geometry.needs_point and stores_replies:
            compat.hook_block_release(kv_cache_manager, self._replies.position_to_keep)

        self._pools: Pools
        if deployment.relayed:
            self._pools = RemotePools(len(deployment.leaders))
        else:
            client = PoolClient(settings, *deployment.scopes.values())
            client.connect()
            self._pools = LocalPool(client)
        events = vllm_config.kv_events_config
        announcer = None
        if events and events.enable_kv_cache_events:
            announcer = Announcer(schema.geometry, self._hash_tokens)
        self.watcher = Watcher(self._pools, self._timeout_s, announcer)

        self._admissions: dict[str, Admission] = {}
        self._prefilling: dict[str, Admission] = {}
        self._offered: list[Admission] = []
        """The requests that were offered a hit in this step."""
        self._step = Step(deployment=deployment)

    @property
    def is_storing(self) -> bool:
        return bool(self._holds)

    @property
    def has_requests(self) -> bool:
        return bool(self._admissions)

    def look_up(self, request: Any, local_tokens: int) -> int | None:
        """How many tokens past the engine's own hit we can load; None for ask again."""
        self._provenance.check_for_reset()
        admission = self._admissions.get(request.request_id)
        if admission is None or admission.preemptions != request.num_preemptions:
            admission = self._admit(request, admission)
        # vLLM runs a request that must compute its prompt at once, whatever we answer.
        free_blocks, may_wait = self._block_pool.get_num_free_blocks(), compat.may_reuse(request)
        if (hit := admission.search.advance(local_tokens, free_blocks, may_wait)) is None:
            return None
        admission.local_tokens = local_tokens
        if admission.may_store:
            self._prefills.plan(admission, hit)
        gain_tokens = hit.position - local_tokens
        if gain_tokens < (MIN_GAIN_TOKENS if local_tokens else 1):
            return 0
        self._offered.append(admission)
        return gain_tokens

    def allocated(self, request: Any, blocks: Any, load_tokens: int) -> None:
        """The engine has given the request blocks, and takes `load_tokens` of our offer."""
        admission = self._admissions.get(request.request_id)
        if admission is None or (hit := admission.search.hit) is None:
            return
        self._provenance.note(*admission.names)
        if request.resumable:
            return
        if not admission.allocated:
            self.stats.looked_up(admission, hit, load_tokens)
            resident_tokens = hit.resident_chunks * admission.chain.chunk_tokens
            self.watcher.found(request, admission.chain.keys(resident_tokens))
        admission.allocated = True
        self._prefilling[request.request_id] = admission
        if load_tokens:
            admission.loading_tokens = load_tokens
            self._step.loads[request.request_id] = self._load(admission, hit, blocks)
        elif not admission.loading_tokens:
            admission.search.unpin()

    def end_step(self, scheduler_output: Any) -> Step:
        # Only prefills are visited: decoding costs nothing here, and is stored when it ends.
        scheduled = scheduler_output.num_scheduled_tokens
        for request_id in [each for each in self._prefilling if each in scheduled]:
            self._follow_prefill(self._prefilling[request_id], scheduler_output)
        for admission in self._offered:
            if not admission.allocated and admission.search.hit:  # It waits for memory.
                admission.search.pin(self._chunks_of(admission, admission.search.hit))
        self._offered.clear()
        self.watcher.advance(self.stats)
        step, self._step = self._step, Step()
        step.queries = self._pools.end_step()
        step.idle = not scheduled
        return step

    def take_output(self, output: Any) -> None:
        report = output.kv_connector_worker_meta
        if isinstance(report, Report):
            self._end_stores(report.stores)
            self._pools.deliver(report.answers)
            self.stats.moved(report.moves)
        for request_id in output.finished_recving or ():
            admission = self._admissions.get(request_id)
            if admission and admission.loading_tokens:
                failed = request_id in output.failed_recving
                self.stats.loaded(admission, failed)
                start = admission.local_tokens
                if failed:  # It must not be offered the same hit for ever.
                    admission.may_load = False
                    admission.search.give_up()
                else:
                    admission.loaded = range(start, start + admission.loading_tokens)
                    admission.search.unpin()
                admission.loading_tokens = 0

    def finish(self, request: Any, tables: Tables) -> None:
        self._prefilling.pop(request.request_id, None)
        if admission := self._admissions.pop(request.request_id, None):
            admission.search.give_up()
            if admission.may_store and admission.preemptions == request.num_preemptions:
                self._submit(request, self._replies.at_end(admission, tables))

    def settle(self, worker: WorkerSide) -> None:
        """Finish every store on the engine's only worker, with no further step."""
        stores, self._step.stores = self._step.stores, {}
        unfinished = worker.finish_stores(stores)
        self._end_stores({each: 1 for each in self._holds.awaited() if each not in unfinished})

    def reset(self) -> None:
        """The weights may have changed. The pool is shared, so move away rather than wipe it."""
        self._chains.namespace = random_key()
        for request_id, admission in list(self._admissions.items()):
            # What it has computed so far belongs to neither namespace.
            admission.may_store = False
            if not admission.allocated:
                self._admissions.pop(request_id).search.give_up()
        self.watcher.forget()

    def close(self) -> None:
        self._pools.close()

    def _admit(self, request: Any, before: Admission | None) -> Admission:
        chain = self._chains.of(request)
        may_load = self._roles.is_kv_consumer and compat.may_reuse(request)
        may_load &= before is None or before.may_load
        limit = request.num_tokens - 1 if may_load else 0
        lookup = partial(look_up, chain, self._schema, limit=limit)
        admission = self._admissions[request.request_id] = Admission(
            request,
            chain,
            self._chains.names(request),
            Search(lookup, self._pools, self._timeout_s),
            request.num_preemptions,
            may_load,
            may_store=self._roles.is_kv_producer and not request.resumable,
            prefill_tokens=request.num_tokens,
        )
        if request.resumable:  # Streaming input rewrites tokens that we would already have hashed.
            admission.search.give_up()
        self._prefilling.pop(request.request_id, None)
        return admission

    def _step_end(self, request: Any, offered: range, kept: range) -> int:
        """Where a prefill step ends. vLLM `kept` what leaves a drafter its lookahead."""
        admission = self._admissions.get(request.request_id)
        if offered and not kept and offered.stop % self._hash_tokens == 0:
            # Multi-module MTP: vLLM must stop at this checkpoint, and will not because the
            # prompt ends just after it. It would wait for ever, so stop there. The drafter then
            # guesses at its lookahead, which may cost accepted drafts: store none of those rows.
            if admission:
                admission.may_store = False
            return offered.stop
        stop = kept.stop
        if admission and admission.may_store:
            stop = self._prefills.step_end(admission, kept)
        # A chat's last step is its generation prompt, so this would hit every request or none.
        if stop - kept.start == self._decode_shaped_tokens:
            stop -= max(self._lookahead_tokens, 1)
        return stop

    def _follow_prefill(self, admission: Admission, scheduler_output: Any) -> None:
        request, hit = admission.request, admission.search.hit
        start = request.num_computed_tokens
        step = range(start, start + scheduler_output.num_scheduled_tokens[request.request_id])
        if not admission.step_ends:
            if hit and self._schema.geometry.needs_point:
                self.stats.began_prefill(admission, hit, start)
            if admission.may_store:
                admission.may_store = self._is_trusted(admission, start, scheduler_output)
        admission.step_ends.add(step.stop)
        if admission.is_prefilled:
            del self._prefilling[request.request_id]
        if admission.may_store:
            blocks = scheduler_output.kv_connector_block_state
            checkpoints = blocks.boundary_state_offloads.get(request.request_id, ())
            tables = blocks.get_block_ids(request.request_id)
            self._submit(request, self._prefills.after_step(admission, step, tables, checkpoints))

    def _is_trusted(self, admission: Admission, start: int, scheduler_output: Any) -> bool:
        """Whether all that a prefill from `start` builds on was made under the request's root."""
        block_names, encoder_names = admission.names
        if admission.loaded == range(start):  # We loaded all of its rows, or it has none.
            return self._provenance.vouches_for({}, encoder_names)
        # Another connector's load within this step is known to have failed only after our store.
        if scheduler_output.has_sync_kv_loads:
            return False
        return self._provenance.vouches_for(block_names, encoder_names)

    def _load(self, admission: Admission, hit: Hit, blocks: Any) -> Load:
        """If the engine took fewer tokens than a state is valid for, the workers refuse it."""
        tokens = range(admission.local_tokens, admission.local_tokens + admission.loading_tokens)
        point = self._schema.point(*hit.point) if hit.point else None
        return Load(self._chunks_of(admission, hit), point, tokens, blocks.get_block_ids())

    def _chunks_of(self, admission: Admission, hit: Hit) -> list[Key]:
        """With no resume point, a hit may end inside its last chunk."""
        size = admission.chain.chunk_tokens
        return admission.chain.keys(hit.position if hit.point else hit.position + size - 1)

    def _submit(self, request: Any, store: Store | None) -> None:
        if store:
            self._step.stores[self._holds.hold(request, store)] = store

    def _end_stores(self, workers_by_store: Mapping[int, int]) -> None:
        for request, store in self._holds.report(workers_by_store):
            self.watcher.stored(request, store.chain)
