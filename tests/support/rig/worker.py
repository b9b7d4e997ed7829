"""One rank: vLLM's own cache tensors and connector driver, with no model runner."""

import copy
import pickle
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector, KVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support.rig import configs, extensible
from tests.support.rig.blueprint import CPU_BACKEND
from tests.support.rig.bound_caches import Binder
from tests.support.rig.caches import POISON, LayerCache, TransposedKeysCache, keys_and_values
from tests.support.rig.copier import GatedCopier
from tests.support.rig.states import StateCache
from tests.support.vllm_layers import cache_specs

_CPU = torch.device("cpu")


def over_the_wire(message):
    return pickle.loads(pickle.dumps(message))


class Worker:
    """Its public methods are those that vLLM's executors call by name."""

    def __init__(self, blueprint, config, rank, socket):
        self._blueprint = blueprint
        self._stage, self._tp_rank = divmod(rank, blueprint.tp)
        per_stage = len(blueprint.layers) // blueprint.pp
        self._layers = {
            f"model.layers.{index}.mixer": index
            for index in range(len(blueprint.all_layers))
            if min(index // per_stage, blueprint.pp - 1) == self._stage
        }
        self._config = _own_copy(config, "parallel_config", "compilation_config")
        self._config.parallel_config.rank = rank
        self._config.compilation_config.static_forward_context = modules = {}
        self._built = {}
        for name, index in self._layers.items():
            if (layer := blueprint.all_layers[index]).module:
                self._built[name] = layer.module.build(name, self._config)
            else:
                modules[name] = _module(layer)
        if transfer := copy.copy(config.kv_transfer_config):
            settings = transfer.kv_connector_extra_config | {"socket": str(socket)}
            transfer.kv_connector_extra_config = settings
            self._config.kv_transfer_config = transfer
        self.copier = GatedCopier(_CPU)
        self.connector, self.driver, self.caches = None, KVConnector(), []

    def get_kv_cache_spec(self):
        blueprint = self._blueprint
        layers = {name: blueprint.all_layers[index] for name, index in self._layers.items()}
        built = cache_specs(self._config) if self._built else {}
        return {
            name: built[name] if x.module else configs.layer_spec(blueprint, self._config, x)
            for name, x in layers.items()
        }

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return [self._blueprint.layout]

    def determine_available_memory(self):
        return 1 << 40  # The blueprint fixes the number of blocks.

    def initialize_from_config(self, cache_configs):
        self._cache_config = copy.deepcopy(cache_configs[self._config.parallel_config.rank])
        if not self._blueprint.extensible:
            self._allocate(self._cache_config)

    def extend_kv_cache(self, blocks):
        self._allocate(self._cache_config, blocks)

    def _allocate(self, cache_config, mapped_blocks=None):
        blueprint, layout = self._blueprint, KVCacheLayout[self._blueprint.layout]
        groups = cache_config.kv_cache_groups
        group_of = {name: at for at, group in enumerate(groups) for name in group.layer_names}
        kernel_blocks = [None] * len(groups)
        for name, index in self._layers.items():
            if blueprint.all_layers[index].kind != "state":
                kernel_blocks[group_of[name]] = blueprint.kernel_block
        if self._built:
            binder = Binder(self._config, cache_config, self._built)
            kernel_blocks = binder.kernel_blocks
        if mapped_blocks:
            cache_config, views = extensible.allocate(
                cache_config, layout, kernel_blocks, mapped_blocks
            )
        else:
            views = allocate_kv_cache(cache_config, _CPU, layout, kernel_blocks)
        self.caches = [
            _cache_class(blueprint.all_layers[i])(
                blueprint, i, group_of[n], self._tp_rank, views[n], cache_config.num_blocks
            )
            for n, i in self._layers.items()
            if n not in self._built
        ]
        if self._built:
            self.caches += binder.bind(blueprint, self._layers, self._tp_rank, views)
        self.sleep()
        if self._config.kv_transfer_config:
            self._connect(cache_config, views)

    def get_kv_connector_handshake_metadata(self):
        handshake = self.connector.get_handshake_metadata()
        return {(self._stage, self._tp_rank): over_the_wire(handshake)}

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0, encoder=0, num_kv_blocks=self._blueprint.blocks)

    def sleep(self, level=1):
        for cache in self.caches:
            cache.fill_blocks(slice(None), POISON)

    def shutdown(self):
        self.copier.open()
        if self.connector:
            self.connector.shutdown()
        self.connector, self.driver, self.caches = None, None, []

    def _nothing_to_do(self, *args, **kwargs): ...

    set_kv_cache_layout = notify_kv_cache_ready = synchronize_device = _nothing_to_do
    extensible_kv_cache_unsupported_reason = _nothing_to_do
    reset_mm_cache = reset_encoder_cache = wake_up = _nothing_to_do

    def _connect(self, cache_config, views):
        role = KVConnectorRole.WORKER
        self.connector = KVConnectorFactory.create_connector(self._config, role, cache_config)
        with (
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector),
            mock.patch("vllm_kvplug.engines.vllm.worker.copier_for", return_value=self.copier),
        ):
            self.driver = ActiveKVConnector(self._config, views)


def _own_copy(config, *parts):
    config = copy.copy(config)
    for part in parts:
        setattr(config, part, copy.copy(getattr(config, part)))
    return config


def _cache_class(layer):
    if layer.recurrence:
        return StateCache
    return TransposedKeysCache if layer.backend == CPU_BACKEND else LayerCache


def _module(layer):
    module = SimpleNamespace(get_attn_backend=lambda: type(layer.backend, (), {}))
    if layer.backend == CPU_BACKEND:  # The connector probes its writer.
        module.dtype = torch.bfloat16
        module.impl = SimpleNamespace(do_kv_cache_update=_write_transposed_keys)
    return module


def _write_transposed_keys(module, keys, values, cache, slots):
    pages, rows = slots // cache.shape[2], slots % cache.shape[2]
    for half, written in zip(keys_and_values(cache), (keys, values), strict=True):
        half[pages, :, rows] = written
