"""Runs the scheduler's steps on simulated ranks, all in this process."""

import copy
from concurrent.futures import Future

from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from tests.support.rig.blueprint import DRAFT_TOKENS
from tests.support.rig.caches import POISON
from tests.support.rig.model import Model, Run
from tests.support.rig.worker import Worker, over_the_wire


class SimulatedExecutor(Executor):
    """Subclass it with a `blueprint`, and with `sockets`: one for each host."""

    supports_pp = True

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def _init_executor(self):
        ranks = self.parallel_config.world_size
        hosts = [self.sockets[rank * len(self.sockets) // ranks] for rank in range(ranks)]
        self.workers = [Worker(self.blueprint, self.vllm_config, *at) for at in enumerate(hosts)]
        self.jobs, self.runs, self.deployment = {}, {}, None
        self._allocated, self._decoding = [], []
        self.spares_that_were_sources = self.sibling_loads = 0

    def attach(self, scheduler):
        caches = [cache for worker in self.workers for cache in worker.caches]
        self.model = Model(caches, self.vllm_config, scheduler.needs_kv_cache_zeroing)
        self._scheduler = scheduler
        # A freed block keeps its bytes, which would hide a load that never happened.
        pool = scheduler.kv_cache_manager.block_pool
        allocate = pool.get_new_blocks

        def get_new_blocks(*args, **kwargs):
            blocks = allocate(*args, **kwargs)
            self._allocated += [block.block_id for block in blocks]
            return blocks

        pool.get_new_blocks = get_new_blocks

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return [getattr(worker, method)(*args, **kwargs or {}) for worker in self.workers]

    def check_health(self): ...

    def execute_model(self, step, non_block=False):
        step = copy.copy(step)
        step.kv_connector_metadata = over_the_wire(step.kv_connector_metadata)
        children = getattr(step.kv_connector_metadata, "metadata", [step.kv_connector_metadata])
        for orders in (each for each in children if hasattr(each, "loads")):
            self.deployment = orders.deployment or self.deployment
            for request_id, load in orders.loads.items():
                self.jobs[request_id].loads.append(load.tokens)
                self.sibling_loads += load.sibling is not None
        self._prepare_blocks(step)
        self._update_runs(step)
        if not step.total_num_scheduled_tokens:
            outputs = [copy.copy(worker.driver.no_forward(step)) for worker in self.workers]
            return _done(self._aggregate(outputs))

        for worker in self.workers:
            worker.driver.pre_forward(step)
        sampled = {each: self._run(step, each) for each in step.num_scheduled_tokens}
        self._decoding = [request_id for request_id, tokens in sampled.items() if tokens]
        self._output = self._aggregate([_finish(w.driver, step, sampled) for w in self.workers])
        return _done(None)

    def sample_tokens(self, grammar_output, non_block=False):
        return _done(self._output) if non_block else self._output

    def take_draft_token_ids(self):
        """The model decides how many it accepts, whatever they are."""
        return DraftTokenIds(self._decoding, [[0] * DRAFT_TOKENS for _ in self._decoding])

    def _prepare_blocks(self, step):
        allocated, self._allocated = set(self._allocated), []
        copies = step.kv_cache_block_copies or ()
        # vLLM frees a copy's source as it builds the step, so the connector may take it as a spare.
        spares = (allocated & {source for source, _ in copies}) - {target for _, target in copies}
        self.spares_that_were_sources += len(spares)
        self._poison(allocated - spares)
        for cache in self.model.caches if step.new_block_ids_to_zero else ():
            if cache.layer.kind != "state":
                cache.fill_blocks(step.new_block_ids_to_zero, 0)
        for source, target in copies:
            for cache in self.model.caches:
                cache.copy_block(source, target)
        self._poison(spares)

    def _poison(self, blocks):
        for cache in self.model.caches if blocks else ():
            cache.fill_blocks(list(blocks), POISON)

    def _update_runs(self, step):
        for request_id in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.runs.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            self._admit(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = step.scheduled_cached_reqs
        rows = zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True)
        for request_id, blocks, computed in rows:
            if request_id not in self.runs:
                self._admit(request_id, blocks, computed)
            elif blocks:
                for table, more in zip(self.runs[request_id].tables, blocks, strict=True):
                    table += more

    def _admit(self, request_id, tables, computed):
        job, known = self.jobs[request_id], self._scheduler.requests[request_id].num_tokens
        job.starts.append(computed)
        self.runs[request_id] = Run(job.script, list(map(list, tables)), computed, known, computed)
        if (
            self._scheduler.prefix_replay_tokens
            and self._scheduler.requests[request_id].replay_start
        ):
            replayed = range(computed, computed + self._scheduler.prefix_replay_tokens)
            self.runs[request_id].replayed = replayed

    def _run(self, step, request_id):
        drafts = len(step.scheduled_spec_decode_tokens.get(request_id, ()))
        checkpoint = None
        for manager in self._scheduler.kv_cache_manager.coordinator.single_type_managers:
            checkpoint = getattr(manager, "_checkpoints", {}).get(request_id, [checkpoint])[0]
        count = step.num_scheduled_tokens[request_id]
        return self.model.step(self.runs[request_id], count, drafts, checkpoint)

    def _aggregate(self, outputs):
        if self.kv_output_aggregator is None:
            return outputs[0]
        for output in outputs:
            output.kv_connector_output = over_the_wire(output.kv_connector_output)
        return self.kv_output_aggregator.aggregate(outputs)


def _model_output(sampled):
    """From each request's new tokens."""
    fields = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values())}
    if "req_id_to_index" in ModelRunnerOutput.__annotations__:
        fields["req_id_to_index"] = {request_id: at for at, request_id in enumerate(sampled)}
    return ModelRunnerOutput(**fields)


def _finish(driver, step, sampled):
    output = _model_output(sampled)
    take_polled_results = getattr(driver, "transfer_results_taker", lambda: None)()
    output.kv_connector_output = driver.post_forward(step.finished_req_ids)
    if take_polled_results:
        take_polled_results(output)
    return output


def _done(result):
    future = Future()
    future.set_result(result)
    return future
