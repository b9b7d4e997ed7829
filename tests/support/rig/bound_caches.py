"""The cache of a layer that vLLM's model code built, reached as its kernels reach it: through the
tensor that is bound to the layer, and a table of kernel blocks. Shares no code with kvplug."""

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker import utils

from tests.support.rig.caches import WrongBytes

_POISON = np.uint32(2**32 - 1)
_STEPS_PER_CHECK = 8
"""Real rows are wide, so most decode steps check only the latest of them."""


class Binder:
    """Chooses kernel blocks and binds views to layers, with the model runner's functions."""

    def __init__(self, config, cache_config, modules):
        self._modules, self.groups = modules, {}
        by_group = [[] for _ in cache_config.kv_cache_groups]
        for index, group in enumerate(cache_config.kv_cache_groups):
            whole = getattr(group, "kv_cache_spec", group)
            for name in modules.keys() & group.layer_names:
                spec = getattr(whole, "kv_cache_specs", {}).get(name, whole)
                backend = modules[name].get_attn_backend()
                self.groups[name] = utils.AttentionGroup(backend, [name], spec, index)
                by_group[index].append(self.groups[name])
        with set_current_vllm_config(config):
            self.kernel_blocks = utils.prepare_kernel_block_sizes(cache_config, by_group)
            for group in self.groups.values():
                spec, size = group.kv_cache_spec, self.kernel_blocks[group.kv_cache_group_id]
                size = utils.select_common_block_size(size, [group.backend], [spec])
                group.kernel_block_size = None if size == spec.block_size else size

    def bind(self, blueprint, indices, tp_rank, views):
        """Yields each layer's cache. `indices` has its place in the blueprint, by name."""
        bound = utils.map_kv_caches_to_kernel_blocks(views, self.groups.values())
        for name, module in self._modules.items():
            module.bind_kv_cache(bound[name])
            tensors = views[name], bound[name]
            yield BoundCache(blueprint, indices[name], self.groups[name], tp_rank, *tensors)


class BoundCache:
    """A row holds a digest of the tokens up to its last, times a number for each of its words."""

    def __init__(self, blueprint, index, attention_group, tp_rank, view, bound):
        self.layer = layer = blueprint.all_layers[index]
        self.group, spec = attention_group.kv_cache_group_id, attention_group.kv_cache_spec
        self._name = f"layer {index} ({layer.kind}) of rank {tp_rank}"
        blocks = len(view) * view.shape[2] // spec.num_states
        self._blocks = _words(view.unflatten(0, (blocks, -1)))
        self._planes = [_words(plane) for plane in _planes(bound, layer.scale_bytes)]
        self._block_rows, self._page_rows = spec.num_states, bound.shape[2]
        self._block_stride = attention_group.kernel_block_stride or len(bound) // blocks
        self._dcp = blueprint.dcp if layer.kind in ("attention", "mla") else 1
        self._dcp_rank, self._interleave = tp_rank % self._dcp, blueprint.interleave
        random = np.random.default_rng([index, tp_rank * layer.heads // blueprint.tp])
        self._factors = [
            random.integers(2**31, size=plane[0, :, 0].shape, dtype=np.uint32) * 2 + 1
            for plane in self._planes
        ]

    def fill_blocks(self, blocks, word):
        self._blocks[blocks] = _POISON if word else 0

    def copy_block(self, source, target):
        self._blocks[target] = self._blocks[source]

    def is_poison(self, block):
        return bool((self._blocks[block] == _POISON).all())

    def step(self, run, table, digests, written, settled, samples):
        """Read what the tokens from `run.computed` attend to, and write their `written` digests."""
        kind, window, start = self.layer.kind, self.layer.window, run.computed
        first = max(start - window + 1, 0) if window else 0
        if kind == "local":
            first = start - start % window
        elif kind == "ring":
            first = max(start - start % self.layer.ratio, run.replayed.start)
        elif kind == "replayed":
            first = max(first, run.replayed.start)
        elif kind == "drafter":  # It reads only while it drafts, after the step.
            first = max(settled - window + 1, 0) if samples else start
        if run.sampled and start % _STEPS_PER_CHECK:
            first = max(first, start - 16)
        self._check(table, np.arange(first, start), digests)

        tokens = np.arange(start, start + len(written))
        if kind == "ring":
            tokens = tokens[-self._block_rows :]
        elif kind == "drafter":
            tokens = tokens[table[tokens // self._block_rows] != 0]
        elif kind != "replayed":  # A replay leaves what is cached alone.
            tokens = tokens[tokens >= run.replayed.stop]
        tokens, pages, rows = self._place(table, tokens)
        for plane, factors in zip(self._planes, self._factors, strict=True):
            plane[pages, :, rows] = _fold(written[tokens - start]) * factors

    def check_rest_of_block(self, table, position):
        """Kernels read whole pages, and a NaN spreads even from a masked row."""
        if self.layer.kind in ("ring", "replayed", "drafter"):
            return
        stop = position + -position % (self._block_rows * self.layer.ratio * self._dcp)
        _, pages, rows = self._place(table, np.arange(position, stop))
        if any((plane[pages, :, rows] == _POISON).any() for plane in self._planes):
            raise WrongBytes(f"{self._name} has NaN after token {position}")

    def _check(self, table, tokens, digests):
        tokens, pages, rows = self._place(table, tokens)
        for plane, factors in zip(self._planes, self._factors, strict=True):
            wrong = tokens[(plane[pages, :, rows] != _fold(digests[tokens]) * factors).any((1, 2))]
            if len(wrong):
                raise WrongBytes(f"{self._name} has {len(wrong)} wrong rows, from token {wrong[0]}")

    def _place(self, table, tokens):
        """Those of the tokens that end a row on this rank, and each row's page and place in it."""
        if self.layer.kind == "ring":
            return tokens, table[np.zeros_like(tokens)], tokens % self._block_rows
        tokens = tokens[(tokens + 1) % self.layer.ratio == 0]
        turns, in_turn = np.divmod(tokens // self.layer.ratio, self._interleave)
        ours = turns % self._dcp == self._dcp_rank
        held = (turns // self._dcp * self._interleave + in_turn)[ours]
        columns, rows = np.divmod(held, self._block_rows)
        pages, rows = np.divmod(rows, self._page_rows)
        return tokens[ours], table[columns] * self._block_stride + pages, rows


def _planes(bound, scale_bytes):
    """The values and the scales of each row, as bytes."""
    rows = bound.view(torch.uint8)
    if not scale_bytes:
        return [rows]
    count = rows.shape[2]
    parts = rows.flatten(2).tensor_split([-count * scale_bytes], dim=2)
    return [part.unflatten(2, (count, -1)) for part in parts]


def _words(tensor):
    return tensor.view(torch.uint8).numpy().view(np.uint32)


def _fold(digests):
    return (digests >> np.uint64(32)).astype(np.uint32)[:, None, None]
