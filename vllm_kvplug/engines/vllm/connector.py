"""vLLM's connector interface, mapped onto `ConnectorScheduler` and `ConnectorWorker`."""

# ruff: noqa: E402

import logging
import multiprocessing
from typing import Any

import msgspec
import torch
from vllm import envs
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from vllm_kvplug.engines.vllm import compat

compat.require_hooks()  # Before the imports that an incompatible vLLM would break.
compat.hook_multi_connector()  # Again, for a vLLM that was told to load no plugin.

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.jobs import Tables
from vllm_kvplug.engines.vllm import config, interfaces
from vllm_kvplug.engines.vllm.interfaces import VllmRequest
from vllm_kvplug.engines.vllm.messages import HandshakeMetadata, StepMetadata, WorkerMetadata
from vllm_kvplug.engines.vllm.metrics import ConnectorStats, PromMetrics
from vllm_kvplug.engines.vllm.multi import share_handshake
from vllm_kvplug.engines.vllm.scheduler import ConnectorScheduler
from vllm_kvplug.engines.vllm.worker import ConnectorWorker
from vllm_kvplug.errors import ConfigError


class KVPlugConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """vLLM makes one for its scheduler and one for each worker."""

    _scheduler: ConnectorScheduler
    _worker: ConnectorWorker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._groups = compat.read_groups(kv_cache_config)
        self._has_parent = False
        config.refuse_unsupported(vllm_config, self._groups)
        if role is base.KVConnectorRole.SCHEDULER:
            compat.warn_if_untested()
            config.prepare_scheduler(vllm_config, self._groups)

    def kvplug_join(self, multi: Any, vllm_config: Any) -> None:
        """Called by the `MultiConnector` that has just built this one, with the engine's config."""
        self._has_parent = True
        share_handshake(multi, self)
        if self.role is base.KVConnectorRole.SCHEDULER:
            config.recompute_failed_loads(vllm_config)

    def shutdown(self) -> None:
        for name in ("_scheduler", "_worker"):
            if side := getattr(self, name, None):
                side.close()

    # What kind of connector this is.

    requires_kv_delivery = False
    supports_transfer_polling = True

    def may_load_async(self, request: VllmRequest) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer) and compat.may_reuse(request)

    def get_loaded_kv_cache_group_ids(self, request: VllmRequest) -> tuple[int, ...]:
        return tuple(index for index, group in enumerate(self._groups) if group.kind.is_stored)

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], HandshakeMetadata]
    ) -> None:
        if self._has_parent:
            return  # The parent has given us ours. These are for its other children.
        if not all(isinstance(each, HandshakeMetadata) for each in metadata.values()):
            raise ConfigError(
                "kvplug was given another connector's handshake. Inside a MultiConnector it needs "
                "its plugin: add kvplug to VLLM_PLUGINS"
            )
        self.start_scheduler(metadata)

    def start_scheduler(self, metadata: dict[tuple[int, int], HandshakeMetadata]) -> None:
        if hasattr(self, "_scheduler"):
            return  # vLLM repeats this on waking. A fresh start would undo `reset_cache`.
        workers = {rank: each.worker for rank, each in metadata.items()}
        manager, hands_over = self._kv_cache_manager, not self._has_parent
        self._scheduler = ConnectorScheduler(
            self._vllm_config, self._settings, self._groups, manager, workers, hands_over
        )

    def get_num_new_matched_tokens(
        self, request: VllmRequest, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: VllmRequest, blocks: interfaces.KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: VllmRequest, num_external_tokens: int) -> Any:
        return {base.CacheHitSource.HOST: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: interfaces.SchedulerOutput) -> StepMetadata:
        return self._scheduler.end_step(scheduler_output)

    def update_connector_output(self, connector_output: interfaces.KVConnectorOutput) -> None:
        self._scheduler.take_output(connector_output)

    def request_finished_all_groups(
        self, request: VllmRequest, block_ids: Tables
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids) or {}
        if not self._scheduler.requests and (worker := self._in_process_worker()):
            self._scheduler.flush_stores(worker)
        if outcome := self._scheduler.explanations.pop(request.request_id, None):
            params["kvplug"] = msgspec.to_builtins(outcome)
        return False, params or None

    def request_finished(
        self, request: VllmRequest, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, [block_ids])

    def has_pending_push_work(self) -> bool:
        return self.has_pending_block_frees() or self._scheduler.watcher.has_pending_events

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler.pending_stores.by_id)

    def take_events(self) -> list[Any]:
        return self._scheduler.watcher.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        if self.role is not base.KVConnectorRole.SCHEDULER or self._scheduler.stats.is_empty():
            return None
        return self._scheduler.stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> PromMetrics:
        return PromMetrics(*args)

    def _in_process_worker(self) -> ConnectorWorker | None:
        """The worker of an `LLM` in the caller's process, which stops stepping when it is idle."""
        alone = self._vllm_config.parallel_config.world_size == 1
        served = multiprocessing.current_process().name.startswith("EngineCore")
        if envs.VLLM_ENABLE_V1_MULTIPROCESSING or served or not alone:
            return None
        peer = kv_transfer.get_kv_transfer_group() if kv_transfer.has_kv_transfer_group() else None
        peers = getattr(peer, "sub_connectors", [peer])
        return next((each._worker for each in peers if isinstance(each, KVPlugConnector)), None)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = ConnectorWorker(self._vllm_config, self._settings, self._groups, kv_caches)

    def handshake(self, others: object = None) -> HandshakeMetadata:
        return HandshakeMetadata(self._worker.info, others)

    def get_handshake_metadata(self) -> HandshakeMetadata | None:
        return None if self._has_parent else self.handshake()

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def wait_for_save(self) -> None:
        self._worker.end_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.take_loads()
        failed = {request_id for request_id, result in loads.items() if not result.ok}
        return base.KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.take_metadata()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has landed."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Stores start after the step: CUDA graphs skip per-layer hooks."""


def log_through_vllm() -> None:
    ours, theirs = logging.getLogger("vllm_kvplug"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
        ours.setLevel(theirs.level)
