"""vLLM's connector interface, mapped onto our scheduler side and worker side."""

import logging
import multiprocessing
from typing import Any

import torch
from vllm import envs
from vllm.distributed import kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from vllm_kvplug.engines.vllm import compat

compat.require_hooks()  # Before the imports that an incompatible vLLM would break.
compat.hook_multi_connector()  # Again, for a vLLM that was told to load no plugin.

from vllm_kvplug.config.settings import Settings  # noqa: E402
from vllm_kvplug.connector.jobs import Tables  # noqa: E402
from vllm_kvplug.engines.vllm.config import (  # noqa: E402
    prepare_scheduler,
    recompute_failed_loads,
    refuse_unsupported,
)
from vllm_kvplug.engines.vllm.messages import Introduction, Report, Step  # noqa: E402
from vllm_kvplug.engines.vllm.metrics import PromMetrics, Stats  # noqa: E402
from vllm_kvplug.engines.vllm.multi import share_handshake  # noqa: E402
from vllm_kvplug.engines.vllm.scheduler import SchedulerSide  # noqa: E402
from vllm_kvplug.engines.vllm.worker import WorkerSide  # noqa: E402
from vllm_kvplug.errors import ConfigError  # noqa: E402


class KVPlugConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """vLLM makes one for its scheduler and one for each worker."""

    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._groups = compat.read_groups(kv_cache_config)
        self._has_parent = False
        refuse_unsupported(vllm_config, self._groups)
        if role is base.KVConnectorRole.SCHEDULER:
            compat.warn_if_untested()
            prepare_scheduler(vllm_config, self._groups)

    def kvplug_join(self, multi: Any, vllm_config: Any) -> None:
        """Called by the `MultiConnector` that has just built this one, with the engine's config."""
        self._has_parent = True
        share_handshake(multi, self)
        if self.role is base.KVConnectorRole.SCHEDULER:
            recompute_failed_loads(vllm_config)

    def shutdown(self) -> None:
        for name in ("_scheduler", "_worker"):
            if side := getattr(self, name, None):
                side.close()

    # What kind of connector this is.

    requires_kv_delivery = False
    supports_transfer_polling = True

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer) and compat.may_reuse(request)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self._groups)))

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Introduction]
    ) -> None:
        if self._has_parent:
            return  # These are its other children's.
        if not all(isinstance(each, Introduction) for each in metadata.values()):
            raise ConfigError(
                "kvplug was given another connector's handshake. Inside a MultiConnector it needs "
                "its plugin: add kvplug to VLLM_PLUGINS"
            )
        self.meet_workers(metadata)

    def meet_workers(self, metadata: dict[tuple[int, int], Introduction]) -> None:
        if hasattr(self, "_scheduler"):
            return  # vLLM repeats this on waking. A fresh start would undo `reset_cache`.
        self._scheduler = SchedulerSide(
            self._vllm_config, self._settings, self._groups, self._kv_cache_manager, metadata
        )

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        return {base.CacheHitSource.HOST: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.end_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.take_output(connector_output)

    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, None]:
        self._scheduler.finish(request, block_ids)
        if not self._scheduler.has_requests and (worker := self._in_process_worker()):
            self._scheduler.settle(worker)
        return False, None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, [block_ids])

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_storing or self._scheduler.watcher.has_news

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.is_storing

    def take_events(self) -> list[Any]:
        return self._scheduler.watcher.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is not base.KVConnectorRole.SCHEDULER or self._scheduler.stats.is_empty():
            return None
        return self._scheduler.stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> PromMetrics:
        return PromMetrics(*args)

    def _in_process_worker(self) -> WorkerSide | None:
        """An `LLM` in the caller's process stops stepping when its last request ends."""
        alone = self._vllm_config.parallel_config.world_size == 1
        served = multiprocessing.current_process().name.startswith("EngineCore")
        if envs.VLLM_ENABLE_V1_MULTIPROCESSING or served or not alone:
            return None
        peer = kv_transfer.get_kv_transfer_group() if kv_transfer.has_kv_transfer_group() else None
        peers = getattr(peer, "sub_connectors", [peer])
        return next((each._worker for each in peers if isinstance(each, KVPlugConnector)), None)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = WorkerSide(self._vllm_config, self._settings, self._groups, kv_caches)

    @property
    def introduction(self) -> Introduction:
        return self._worker.introduction

    def get_handshake_metadata(self) -> Introduction | None:
        return None if self._has_parent else self.introduction

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def wait_for_save(self) -> None:
        self._worker.end_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.take_loads()
        failed = {request_id for request_id, moved in loads.items() if not moved.ok}
        return base.KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have already started, when the step's metadata was bound."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has landed."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Stores start after the step: CUDA graphs skip per-layer hooks."""


def log_through_vllm() -> None:
    ours, theirs = logging.getLogger("vllm_kvplug"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
        ours.setLevel(theirs.level)
