"""The linker: SGLang's calls, turned into lookups, loads and stores."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.runtime_context import get_disagg, get_parallel

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.deployment import host_of, kv_heads_of_every_layer
from vllm_kvplug.connector.identity import PRIVATE_AFTER_RESET
from vllm_kvplug.connector.jobs import JobResult, LoadJob
from vllm_kvplug.connector.lookups import (
    LookupThread,
    PendingLookup,
    SchedulerContext,
    no_chain,
    retain_hit,
)
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.connector.outcomes import explain
from vllm_kvplug.connector.points import Points
from vllm_kvplug.connector.pools import EnginePools, HostPool
from vllm_kvplug.connector.siblings import Siblings
from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.engines.sglang.caches import POOL_NAMES, read_caches
from vllm_kvplug.engines.sglang.config import reads_prompt_positions, refuse_unsupported
from vllm_kvplug.engines.sglang.deployment import deploy
from vllm_kvplug.engines.sglang.interfaces import PoolTransfer, RadixCache, Req
from vllm_kvplug.engines.sglang.lookups import AgreedHit, RankLookup, agree, sibling_chain
from vllm_kvplug.engines.sglang.namespace import Namespace
from vllm_kvplug.engines.sglang.nodes import NodeStore, path_hashes
from vllm_kvplug.engines.sglang.options import attach_explanation, options_of, owner_of
from vllm_kvplug.engines.sglang.paging import PageTables
from vllm_kvplug.engines.sglang.points import PointTracker, read_prompt
from vllm_kvplug.errors import GeometryError, PoolError
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.outcome import MissCause
from vllm_kvplug.prefix.owner import Owner
from vllm_kvplug.prefix.page_keys import PageChain
from vllm_kvplug.rpc.protocol import Served
from vllm_kvplug.transfer.select import copier_for

logger = logging.getLogger(__name__)


class KVPlugLinker(UnifiedCacheLinker):
    """One in each rank's scheduler. `extra_config` holds the settings.

    SGLang loads a prefix before it admits the request, and recomputes it if any rank fails.
    """

    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    prefetch_async_lookup = True
    layer_done_counter = None
    _cache: RadixCache

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Collection[Any],
        extra_config: dict[str, Any],
        forward_stream: Any = None,
    ) -> None:
        compat.install_hooks()
        settings, model_config = Settings.parse(extra_config), model_config_of(server_args)
        refuse_unsupported(model_config, params)
        kv_heads = kv_heads_of_every_layer([model_config.hf_text_config.to_dict()])
        held = read_caches(params, components, kv_heads)
        copier = copier_for(device := held[0][1].buffers[0].device, settings.gpu_copy)
        deployment, secret, marks, tiled = deploy(model_config, settings, held, device, params)
        schema, scope = deployment.schema, deployment.scopes[host_of(settings)]
        is_first_on_host = get_parallel().attn_tp_rank in deployment.first_ranks

        self.forward_stream = forward_stream
        self.pools = {POOL_NAMES[type(shard.group)]: pages for shard, pages in held}
        self._schema, self._geometry = schema, schema.geometry
        allocator = params.token_to_kv_pool_allocator
        self._namespace = Namespace(
            deployment.namespace, secret, allocator, model_config.is_multimodal
        )
        self._points = PointTracker(schema.geometry, settings, marks, params.is_eagle)
        # Start this host's pool and map its memory now, while an error can still stop start-up.
        client = PoolClient(settings, scope, map_memory=True)
        client.connect()
        with suppress(PoolError):  # A pool that comes later is pinned in the background.
            copier.prepare(client.memory)
        pools = EnginePools(settings.lookup_timeout, HostPool(client))
        siblings = Siblings(*deployment.advert) if deployment.advert else None
        self._context = SchedulerContext(schema, self._points.chooser, pools, siblings=siblings)
        self._lookups = LookupThread(pools) if is_first_on_host else None
        if self._lookups and siblings:
            self._lookups.tell(siblings.announcement)
        self._ranks = params.attn_tp_cache_group
        self._mover = Mover(settings, schema, scope, held, copier, is_first_on_host, tiled)
        self._is_private, self._may_store_unowned = deployment.is_private, True
        self._unknown_owner = Owner(arrived_at=time.time())
        self._timed = WeakSet[Req]()
        self._running: set[Future[Any]] = set()
        self._offloads: deque[tuple[Future[bool], NodeStore]] = deque()
        if schema.geometry.needs_point:
            self.kvplug_cut = self._points.cut
            compat.hook_prefill_cuts()

    @property
    def publishes_inserted_kv(self) -> bool:
        """A decode server locks what it publishes, but looks for the end of that only while an
        offload is pending. So there a reply's end point goes with its offload."""
        return self._geometry.needs_point and get_disagg().disaggregation_mode != "decode"

    def kvplug_attach(self, cache: RadixCache) -> None:
        """Called by a hook, when SGLang gives this linker to its cache."""
        self._cache = cache
        if cache.metrics_collector is not None and get_parallel().attn_tp_rank == 0:
            self._points.metrics.export(cache.metrics_collector)

    def submit_lookup(
        self, rid: str, transfers: Sequence[PoolTransfer], peer_hint: str | None = None
    ) -> Future[PendingLookup]:
        self._namespace.check_for_empty()
        request = compat.LOOKUP_REQUEST.get()
        local = path_hashes(self._cache.tree_core, request.last_node)
        chain = PageChain(self._namespace.root, local + transfers[0].keys, self._geometry)
        chain.tenant = owner_of(request).tenant
        prompt, _ = read_prompt(request)
        local_tokens = len(local) * self._geometry.position_step_tokens
        chain_of = no_chain if self._namespace.has_moved else partial(sibling_chain, request)
        searched = chain, prompt, local_tokens, chain.last_position
        lookup = RankLookup(self._context, *searched, chain_of=chain_of, request=request)
        if not _may_load(request):
            lookup.hit = Hit()
        elif self._lookups:
            return self._track(self._lookups.submit(lookup))
        return _done(lookup)

    def lookup(self, rid: str, transfers: Sequence[PoolTransfer]) -> PendingLookup:
        """As with `submit_lookup`, SGLang only passes the result to `select_prefetch_path`."""
        return self.submit_lookup(rid, transfers).result()

    def select_prefetch_path(
        self, result: object, num_pages: int, prefetch_size: object, reduce: Callable[..., None]
    ) -> tuple[int, Callable[[Sequence[PoolTransfer]], Future[bool]] | None]:
        """How many pages to load, and the function that starts the load. A collective."""
        # The lookup may have been cancelled, or the weights may have changed while it ran.
        if not isinstance(result, RankLookup) or result.chain.root != self._namespace.root:
            self._agree(Hit(), reduce)
            return 0, None
        found = self._agree(result.hit, reduce)
        self._points.record_lookup(result, found)
        tokens = range(result.local_tokens, found.position)
        pages = len(tokens) // self._geometry.position_step_tokens
        if not tokens:
            self._report(result, loaded_tokens=0)
            return 0, None

        def load(transfers: Sequence[PoolTransfer]) -> Future[bool]:
            def report(is_ok: bool) -> None:
                self._report(result, len(tokens) * is_ok, None if is_ok else MissCause.LOAD_FAILED)

            return self._when_done(
                self._mover.load(self._load_job(result.chain, found, tokens, transfers)), report
            )

        return pages, load

    def offload(self, transfers: Sequence[PoolTransfer], session_id: str | None = None) -> bool:
        """All ranks must queue the same offloads, so one that fails on this rank is queued too."""
        if not self._may_store(compat.INSERTING_REQUEST.get()):
            return False
        node = NodeStore(self._schema, self._cache, compat.NODE.get())
        points: Points = {}
        if (request := compat.INSERTING_REQUEST.get()) is not None:
            self._time_prefill(request)
            points = self._points.take_within(request, node.end)
            if node.is_leaf and not self.publishes_inserted_kv:
                points |= self._points.take_at(request, node.end)
        self._offloads.append((self._store(node, points), node))
        return True

    def publish_inserted_kv(self, transfers: Sequence[PoolTransfer]) -> Future[bool] | None:
        """SGLang calls this after every insert, even one that only adds a state or a window."""
        if (request := compat.INSERTING_REQUEST.get()) is None or not self._may_store(request):
            return None
        node = NodeStore(self._schema, self._cache, compat.NODE.get())
        points = self._points.take_at(request, node.end)
        return self._store(node, points) if points else None

    def num_completed_offloads(self) -> int:
        self._mover.shed_stores()
        unfinished = (index for index, (job, _) in enumerate(self._offloads) if not job.done())
        return next(unfinished, len(self._offloads))

    def pop_completed_offload(self) -> bool:
        job, node = self._offloads.popleft()
        node.release()
        return job.result()

    def reset(self) -> None:
        """SGLang has dropped all its KV, as it does after a weight update."""
        self._finish_all()
        self._namespace.reset()
        logger.warning(PRIVATE_AFTER_RESET)
        if self._lookups:
            self._lookups.tell(Served([], is_private=True))

    def close(self) -> None:
        self._finish_all()
        self._mover.close()
        if self._lookups:
            self._lookups.close()
        self._context.pools.close()

    def load(self, rid: str, transfers: Sequence[PoolTransfer]) -> bool:
        """This and the next three are for layer-wise loading. We leave that out, since there a
        failed read fails the request."""
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False

    def _agree(self, hit: Hit | None, reduce: Callable[..., None]) -> AgreedHit:
        """Even a rank that has lost its lookup takes the grid, or it would cut other steps."""
        found = agree(hit, self._context, reduce, self._ranks)
        self._points.sibling_grid_tokens = found.sibling_grid_tokens
        return found

    def _time_prefill(self, request: Req) -> None:
        if (times := request.time_stats).forward_entry_time and request not in self._timed:
            seconds = times.prefill_finished_time - times.forward_entry_time
            tokens = len(request.origin_input_ids) - request.cached_tokens
            if seconds > 0:
                self._timed.add(request)
                self._context.prefill_rate.record(tokens, seconds)

    def _may_store(self, request: Req | None) -> bool:
        """SGLang may offload a node with no request at hand. It could then be anyone's, so it is
        stored only until a request opts out or has a salt, or until a clear."""
        if request is None:
            return self._may_store_unowned and self._namespace.is_fresh()
        is_wanted = options_of(request).store_tokens > 0
        self._may_store_unowned &= is_wanted and not request._user_cache_salt
        return is_wanted and self._namespace.is_fresh()

    def _report(
        self, lookup: RankLookup, loaded_tokens: int, fault: MissCause | None = None
    ) -> None:
        if self._lookups is None or lookup.hit is None:
            return
        request = lookup.request
        if lookup.failed or not _may_load(request):
            fault = MissCause.POOL_UNAVAILABLE if lookup.failed else MissCause.NOT_ALLOWED
        outcome = explain(
            lookup.prompt.length, lookup.hit, lookup.local_tokens, loaded_tokens, fault
        )
        if options_of(request).explain:
            attach_explanation(request, outcome)
        if (pin_s := options_of(request).pin_s) and outcome.resumed_tokens:
            self._lookups.tell(retain_hit(lookup.chain, outcome.resumed_tokens, lookup.hit, pin_s))
        self._lookups.tell(Served([outcome], self._is_private or self._namespace.has_moved))

    def _load_job(
        self, chain: PageChain, found: AgreedHit, tokens: range, transfers: Sequence[PoolTransfer]
    ) -> LoadJob:
        geometry, position = self._geometry, tokens.stop
        by_name = {transfer.name: transfer.device_indices for transfer in transfers}
        slots = [by_name[POOL_NAMES[type(group)]] for group in geometry.groups]
        for group, its in zip(geometry.groups, slots, strict=True):
            first = 0 if group.in_chunks else geometry.point_span(group, position).start
            if len(its) != position - max(first, tokens.start):
                raise GeometryError(f"SGLang gave {len(its)} {group.kind} slots for {tokens}")
        tables = PageTables(geometry, position, slots, self.record_transfer_ready)
        if found.sibling:
            own = chain.keys(min(found.own_chunks * geometry.chunk_tokens, position))
            return LoadJob(own, None, tokens, tables, found.sibling)
        point = None
        if geometry.has_point_at(position):
            # The pool pins a point by its key, and knows its kind.
            point = self._schema.point(chain, position, PointKind.BOUNDARY)
        return LoadJob(chain.keys(position), point, tokens, tables)

    def _store(self, node: NodeStore, points: Points) -> Future[bool]:
        try:
            job = node.job(self._namespace.root, points, self.record_transfer_ready)
        except Exception:
            logger.exception("kvplug could not read a radix node, and did not store it")
            return _done(False)
        if (request := compat.INSERTING_REQUEST.get()) is None:
            job = replace(job, owner=self._unknown_owner)
        else:
            job = replace(job, owner=owner_of(request), pin_s=options_of(request).pin_s)
        return self._when_done(self._mover.store(job))

    def _when_done(
        self, job: Future[JobResult], before: Callable[[bool], None] = lambda _: None
    ) -> Future[bool]:
        """A future that cannot be cancelled, since SGLang frees the job's pages once it is done."""
        outcome: Future[bool] = Future()
        outcome.set_running_or_notify_cancel()
        job.add_done_callback(lambda _: before(job.result().ok))
        job.add_done_callback(lambda _: outcome.set_result(job.result().ok))
        return self._track(outcome)

    def _track(self, future: Future[Any]) -> Future[Any]:
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def _finish_all(self) -> None:
        wait(self._running.copy())
        while self._offloads:
            self.pop_completed_offload()


def _may_load(request: Req) -> bool:
    return options_of(request).load_tokens > 0 and not reads_prompt_positions(request)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
