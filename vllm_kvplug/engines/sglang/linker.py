"""The linker: SGLang's calls, turned into lookups, loads and stores."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.runtime_context import get_parallel

from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.jobs import Load
from vllm_kvplug.connector.mover import Moved, Mover
from vllm_kvplug.connector.sharing import kv_heads_of_every_layer
from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.engines.sglang.caches import POOL_NAMES, read_caches
from vllm_kvplug.engines.sglang.config import reads_prompt_positions, refuse_unsupported
from vllm_kvplug.engines.sglang.deployment import deploy
from vllm_kvplug.engines.sglang.lookups import Lookups, Reach, agree
from vllm_kvplug.engines.sglang.metrics import Metrics
from vllm_kvplug.engines.sglang.offers import Offer, path_hashes
from vllm_kvplug.engines.sglang.paging import PageChain, PageTables
from vllm_kvplug.engines.sglang.plans import Plans, Points
from vllm_kvplug.engines.sglang.provenance import Provenance
from vllm_kvplug.errors import GeometryError
from vllm_kvplug.prefix.entries import PointKind, Scope
from vllm_kvplug.prefix.lookup import Hit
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

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Collection[Any],
        extra_config: dict[str, Any],
        forward_stream: Any = None,
    ) -> None:
        compat.warn_if_untested()
        self._cache = compat.radix_cache()
        settings, model_config = Settings.parse(extra_config), model_config_of(server_args)
        refuse_unsupported(model_config, params)
        kv_heads = kv_heads_of_every_layer([model_config.hf_text_config.to_dict()])
        held = read_caches(params, components, kv_heads)
        copier = copier_for(held[0][1].buffers[0].device)
        # Starts this host's pool and maps its memory now, while errors can still stop start-up.
        self._first_client = PoolClient(settings, Scope("", 1, (), False), map_memory=True)
        self._first_client.connect()
        deployment = deploy(model_config, settings, held, params.attn_tp_cache_group)
        schema, scope, leads = deployment.schema, deployment.scope, deployment.leads_host

        self.forward_stream = forward_stream
        self.pools = {POOL_NAMES[type(shard.group)]: pages for shard, pages in held}
        self.publishes_inserted_kv = schema.geometry.needs_point
        self._schema, self._geometry = schema, schema.geometry
        self._namespace = deployment.namespace
        self._provenance = Provenance(
            self._namespace, params.token_to_kv_pool_allocator, model_config.is_multimodal
        )
        is_first_rank = get_parallel().attn_tp_rank == 0
        metrics = Metrics(self._cache.metrics_collector if is_first_rank else None)
        self._plans = Plans(schema.geometry, settings, deployment.marks, metrics)
        self._lookups = Lookups(settings, schema, scope) if leads else None
        self._mover = Mover(settings, schema, scope, held, copier, counts_hits=leads)
        self._running: set[Future[Any]] = set()
        self._offloads: deque[tuple[Future[bool], Offer]] = deque()
        if schema.geometry.needs_point:
            compat.offer_prefill_cuts(self, self._plans.cut)

    def submit_lookup(
        self, rid: str, transfers: Sequence[Any], peer_hint: str | None = None
    ) -> Future[Reach]:
        self._provenance.check_for_empty()
        request = compat.LOOKUP_REQUEST.get()
        local = path_hashes(self._cache.tree_core, request.last_node)
        chain = PageChain(self._namespace.root, local + transfers[0].keys, self._geometry)
        reach = Reach(request, chain, len(local) * self._geometry.position_step_tokens)
        if reads_prompt_positions(request):
            return _done(replace(reach, hit=Hit()))
        return self._track(self._lookups.submit(reach)) if self._lookups else _done(reach)

    def lookup(self, rid: str, transfers: Sequence[Any]) -> Reach:
        """Like `submit_lookup`'s, the result is read only by `select_prefetch_path`."""
        return self.submit_lookup(rid, transfers).result()

    def select_prefetch_path(
        self, result: object, num_pages: int, prefetch_size: object, reduce: Callable[..., None]
    ) -> tuple[int, Callable[[Sequence[Any]], Future[bool]] | None]:
        # The weights may have changed while the lookup ran.
        root = self._namespace.root
        reach = result if isinstance(result, Reach) and result.chain.root == root else None
        found = agree(reach, self._geometry, reduce)
        if reach is None:
            return 0, None
        self._plans.record_lookup(reach, found)
        if found.position <= reach.local_tokens:
            return 0, None
        tokens = range(reach.local_tokens, found.position)
        pages = len(tokens) // self._geometry.position_step_tokens
        return pages, partial(self._load, reach.chain, tokens)

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Every rank must queue the same offloads, so one rank's failure is no refusal."""
        if not self._provenance.vouches():
            return False
        node, request = compat.OFFLOADED_NODE.get(), compat.INSERTING_REQUEST.get()
        offer = Offer(self._schema, self._cache, node)
        points: Points = {}
        if request is not None:
            points = self._plans.take_within(request, offer.end)
            if offer.is_leaf and not self.publishes_inserted_kv:
                points |= self._plans.take_at(request, offer.end)
        self._offloads.append((self._store(offer, points), offer))
        return True

    def publish_inserted_kv(self, transfers: Sequence[Any]) -> Future[bool] | None:
        """Follows every insert, even one that only adds a state or window to an offloaded node."""
        if (request := compat.INSERTING_REQUEST.get()) is None or not self._provenance.vouches():
            return None
        offer = Offer(self._schema, self._cache, compat.PUBLISHED_NODE.get())
        points = self._plans.take_at(request, offer.end)
        return self._store(offer, points) if points else None

    def num_completed_offloads(self) -> int:
        unfinished = (index for index, (job, _) in enumerate(self._offloads) if not job.done())
        return next(unfinished, len(self._offloads))

    def pop_completed_offload(self) -> bool:
        job, offer = self._offloads.popleft()
        offer.release()
        return job.result()

    def reset(self) -> None:
        """SGLang's word that its KV is void, as after new weights."""
        self._finish_all()
        self._namespace.reset()
        self._provenance.note_empty()
        logger.info("kvplug: after a flush, this server shares no cache until it restarts")

    def close(self) -> None:
        self._finish_all()
        self._mover.close()
        if self._lookups:
            self._lookups.close()
        self._first_client.close()

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        """This and the next three are the layer-wise mode, where a failed read fails a request."""
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False

    def _load(self, chain: PageChain, tokens: range, transfers: Sequence[Any]) -> Future[bool]:
        geometry, position = self._geometry, tokens.stop
        by_name = {transfer.name: transfer.device_indices for transfer in transfers}
        slots = [by_name[POOL_NAMES[type(group)]] for group in geometry.groups]
        for group, its in zip(geometry.groups, slots, strict=True):
            first = 0 if group.in_chunks else geometry.point_span(group, position).start
            if len(its) != position - max(first, tokens.start):
                raise GeometryError(f"SGLang gave {len(its)} {group.kind} slots for {tokens}")
        point = None
        if geometry.has_point_at(position):
            # The pool pins a point by its key, and knows its kind.
            point = self._schema.point(chain.point_key(position), position, PointKind.BOUNDARY)
        tables = PageTables(geometry, position, slots, self.record_transfer_ready)
        return self._outcome(self._mover.load(Load(chain.keys(position), point, tokens, tables)))

    def _store(self, offer: Offer, points: Points) -> Future[bool]:
        try:
            job = offer.store(self._namespace.root, points, self.record_transfer_ready)
        except Exception:
            logger.exception("kvplug could not read a radix node, and did not store it")
            return _done(False)
        return self._outcome(self._mover.store(job))

    def _outcome(self, moving: Future[Moved]) -> Future[bool]:
        """Cannot be cancelled: SGLang frees a job's pages as soon as this is done."""
        outcome: Future[bool] = Future()
        outcome.set_running_or_notify_cancel()
        moving.add_done_callback(lambda moved: outcome.set_result(moved.result().ok))
        return self._track(outcome)

    def _track(self, future: Future[Any]) -> Future[Any]:
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def _finish_all(self) -> None:
        wait(self._running.copy())
        while self._offloads:
            self.pop_completed_offload()


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
