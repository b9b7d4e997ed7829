"""SGLang's real radix cache, batches, allocators and pools around our linker. No model runs.

Each token's KV, and each state, is a function of the tokens before it, the layer and the head's
place in the whole model. Whatever a request reuses is compared with that, byte for byte.
"""

import argparse
import json
import logging
import zlib
from array import array
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.layers.dcp.layout import localize_dcp_indices
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.kv_cache_builder import swa_gates_tree_prefix_match
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, create_tree_cache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import (
    SpawnRanks,
    get_exec,
    get_memory,
    get_parallel,
    get_schedule,
    publish,
)
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.support.chat_models import add_chat_template
from tests.support.pools import wait_until
from tests.support.sglang_bytes import (
    conv_state,
    heads_of_rank,
    layers_of,
    noise,
    prefix_seeds,
    temporal_state,
)
from tests.support.sglang_models import MODELS, configured_pools, draft_params
from tests.support.sglang_pools import build_pools
from tests.support.sglang_server import linker_flags
from tests.support.tiny_models import tiny_config

STATE_GRID_TOKENS = 64
_PARSER = argparse.ArgumentParser()  # Built once: it takes as long as the rest of a start.
ServerArgs.add_cli_args(_PARSER)


def _server_args(words):
    logging.basicConfig(level=logging.INFO, force=True)
    return ServerArgs.from_cli_args(_PARSER.parse_args(words))


def write_checkpoint(root, family, weights=b"weights", template=None, **fields):
    """A config and stand-in weights, in a folder named as the hub's snapshots are."""
    folder = root / "snapshots" / f"{zlib.crc32(repr((family, weights, fields)).encode()):040x}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (saved := MODELS.get(family)):
        config = tiny_config(family)
        config.architectures = [
            type(config).__name__.replace("Text", "").replace("Config", "ForCausalLM")
        ]
        config.save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"dtype": "bfloat16"} | fields))
    (folder / "model.bin").write_bytes(weights)
    return add_chat_template(folder, template) if template else folder


class Rank:
    """`with Rank(pool, family, *flags) as rank:` is one rank of a freshly started server.

    `checkpoint` holds `write_checkpoint`'s arguments and `pools` those of the pools' builder.
    `with_drafts(rank)` gives the cache's parameters for drafts that the flags do not make.
    """

    def __init__(
        self,
        pool,
        family,
        *flags,
        settings=None,
        checkpoint=None,
        pools=None,
        with_drafts=None,
        **params,
    ):
        model = write_checkpoint(pool.folder, family, **(checkpoint or {}))
        flags = ["--page-size", 16, "--attention-backend", "torch_native", *flags]
        flags += ["--model-path", model, "--device", "cpu", "--disable-overlap-schedule"]
        if not (checkpoint or {}).get("template"):
            flags.append("--skip-tokenizer-init")
        args = _server_args([*map(str, flags), *linker_flags(pool, **(settings or {}))])
        # A sparse model's default flags are those of a Hopper GPU.
        with (
            patch("torch.cuda.get_device_capability", return_value=(9, 0))
            if family in MODELS
            else nullcontext()
        ):
            args.resolve_once()
        args.check_server_args()
        rank = dist.get_rank() if dist.is_initialized() else 0
        publish(args, role="scheduler", ranks=SpawnRanks(rank))
        self.config = model_config_of(args)
        build = (
            partial(configured_pools, args) if family in MODELS else partial(build_pools, family)
        )
        self.requests, self.allocator = build(self.config, **(pools or {}))
        drafts = draft_params(args, self.requests, self.allocator, **(pools or {}))
        params = drafts | (with_drafts(self) if with_drafts else {}) | params
        has_window, has_state = self.config.is_hybrid_swa, self.allocator.state is not None
        self.window_tokens = self.config.hf_config.sliding_window if has_window else None
        kv_storage_of(self.requests, self.allocator).bind_window_retention(self.window_tokens, None)
        disabled = get_memory().disable_radix_cache
        gates = swa_gates_tree_prefix_match(self.allocator, self.allocator.get_kvcache())
        params = CacheInitParams(
            disabled,
            self.requests,
            self.allocator,
            self.allocator.page_size,
            attn_tp_cache_group=dist.group.WORLD,
            sliding_window_size=self.window_tokens,
            enable_mamba_extra_buffer=get_exec().mamba.enable_mamba_extra_buffer,
            **{"swa_gates_prefix_match": gates} | params,
        )
        worker = SimpleNamespace(
            model_runner=SimpleNamespace(forward_stream=None),
            register_hicache_layer_transfer_counter=lambda counter: None,
        )
        self.drafts = [*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools]
        self.cache = create_tree_cache(
            TreeCacheBuildContext(
                *(args, params, has_window, has_state, False, disabled, worker, self.config),
                *(get_parallel().tp_size, rank, dist.group.WORLD),
            )
        )
        self.state_precision = torch.float32
        """What a temporal state is rounded to, on its way into the pool's dtype."""
        self.prefill_steps = 0
        self._served = 0

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if not error_type:
            self.settle()
            assert self.cache.protected_size() == 0, "a lock was never released"
            self.cache.sanity_check()
            pages = getattr(self.allocator, "full_attn_allocator", self.allocator)
            assert pages.available_size() + self.cache.evictable_size() == pages.size, (
                "pages leaked"
            )
        self.cache.linker_attachment.detach()

    def serve(self, prompt, reply=(), **fields):
        """How many tokens were reused."""
        return self.finish(self.enqueue(prompt, **fields), reply)

    def request(self, prompt, custom_params=None, **fields):
        self._served += 1
        sampling = SamplingParams(custom_params=custom_params)
        return Req(str(self._served), "", array("q", prompt), sampling, **fields)

    def enqueue(self, prompt, **fields):
        request = self.request(prompt, **fields)
        self.cache.linker.prefetch(request)
        return request

    def finish(self, request, reply=()):
        reused = self.admit(request)
        self.reply(request, reply)
        return reused

    def admit(self, request):
        """Prefills it. How many tokens were reused."""
        self._poll(lambda: self.cache.check_prefetch_progress(request.cache_request_handle))
        request.init_next_round_input(self.cache)
        reused = request.prefix_len
        self._check_reused(request)
        self._prefill(request)
        return reused

    def reply(self, request, reply):
        self.end(request, reply)
        self.settle()

    def end(self, request, reply):
        self._decode(request, reply)
        request.output_ids.append(0)
        request.finished_reason = FINISH_LENGTH(len(request.output_ids))
        release_kv_cache(request, self.cache, checkpoint=True)

    def evict_everything(self):
        self.cache.evict(EvictParams(num_tokens=self.allocator.size))

    def settle(self):
        linker = self.cache.linker
        self._poll(
            lambda: (
                not (linker.prefetches or linker.pending_offloads or linker.pending_publications)
            )
        )

    def _poll(self, condition):
        wait_until(lambda: self.cache.check_hicache_events() or condition())

    def _prefill(self, request):
        """SGLang's own admission sizes each step."""
        adder = self._adder()
        adder.add_one_req(request, has_chunked_req=False, truncation_align_size=None)
        while True:
            assert adder.can_run_list == [request]
            self._compute(request)
            checkpoint_kv_cache(request, self.cache)
            self.prefill_steps += 1
            if request.extend_end == len(request.origin_input_ids):
                return
            request.init_next_round_input()
            adder = self._adder()
            adder.add_chunked_req(request)

    def _decode(self, request, reply):
        """As two extends, so that SGLang tracks a state on its grid, as it does in decoding."""
        to_grid = -len(request.origin_input_ids) % STATE_GRID_TOKENS
        for part in filter(None, (reply[:to_grid], reply[to_grid:])):
            request.output_ids.extend(part)
            request.init_next_round_input()
            request.extend_end = len(request.full_untruncated_fill_ids)
            self._compute(request)
            request.prefix_len = request.extend_end

    def _adder(self):
        schedule = get_schedule()
        step_tokens = schedule.chunked_prefill_size
        return PrefillAdder(
            self.allocator.page_size,
            self.cache,
            self.allocator,
            running_batch=ScheduleBatch(reqs=[]),
            new_token_ratio=1.0,
            rem_input_tokens=schedule.max_prefill_tokens,
            rem_chunk_tokens=step_tokens if step_tokens > 0 else None,
        )

    def _compute(self, request):
        tokens, start = request.get_fill_ids(), request.prefix_len
        batch = ScheduleBatch.init_new(
            [request],
            self.requests,
            self.allocator,
            self.cache,
            self.config,
            SpeculativeAlgorithm.NONE,
        )
        batch.prepare_for_extend()
        slots = batch.out_cache_loc
        if self.drafts and start >= len(request.origin_input_ids):
            start -= 1  # The last step's last draft row, now that its next token is sampled.
            slots = self.requests.req_to_token[request.kv.req_pool_idx, start : len(tokens)].long()
        known = request.full_untruncated_fill_ids
        for rows, indices, values in self._attention(known, start, slots):
            rows[indices] = values
        if not self.allocator.state:
            return
        for layer, value in self._state(tokens):
            layer[request.kv.mamba_pool_idx] = value
        if batch.mamba_track_mask is not None and batch.mamba_track_mask[0]:
            for layer, value in self._state(tokens[: request.kv.mamba_last_track_seqlen]):
                layer[batch.mamba_track_indices[0]] = value

    def _check_reused(self, request):
        tokens = request.origin_input_ids[: request.prefix_len]
        if not tokens:
            return
        known, slots = request.origin_input_ids, self.cache.prefix_device_indices(request)
        for rows, indices, values in self._attention(known, 0, slots, only_window=True):
            assert torch.equal(rows[indices], values), "wrong KV"
        if self.allocator.state:
            tree = self.cache.tree_core
            (slot,) = tree.get_component_device_value(request.last_node, ComponentType.MAMBA)
            for layer, value in self._state(tokens):
                assert torch.equal(layer[slot], value), "wrong state"

    def _attention(self, tokens, start, slots, only_window=False):
        """Each layer's bytes, where this rank's share of `tokens[start:]` lies, and its KV."""
        seeds, positions = prefix_seeds(tokens), np.arange(start, start + len(slots))
        last = slice(-self.window_tokens if only_window and self.window_tokens else 0, None)
        for number, pool in enumerate([self.allocator.get_kvcache(), *self.drafts]):
            # A draft's row depends on the next token too. It is written once that is known.
            ahead = int(number > 0 and self.cache.tree_core.is_eagle)
            for index, layer in enumerate(layers_of(pool)):
                its_slots, its_positions = slots, positions
                if layer.is_window:
                    its_slots = self.allocator.full_to_swa_index_mapping[slots[last]]
                    its_positions = positions[last]
                its_slots = self._local(its_slots, layer)
                held = (its_slots >= 0).numpy() & (its_positions + ahead < len(seeds))
                held &= layer.keeps(its_positions)
                values = self._rows(seeds[its_positions[held] + ahead], number, index, layer)
                yield layer.rows, layer.index(its_slots[held]), values

    def _rows(self, seeds, pool_number, index, layer):
        """This rank's heads of the whole model's rows. A draft's heads differ on every rank."""
        parallel = get_parallel()
        if not layer.by_head or pool_number:
            place = layer.by_head and parallel.tp_rank, pool_number, index
            return noise(seeds, place, layer.row_shape)
        total, dcp = self.config.get_total_num_kv_heads(), parallel.attn_dcp_size
        heads = heads_of_rank(total, parallel.tp_rank // dcp, parallel.tp_size // dcp)
        head_bytes = layer.row_shape.numel() // (heads.stop - heads.start)
        rows = noise(seeds, index, (total, head_bytes))[:, heads]
        return rows.reshape(len(seeds), *layer.row_shape)

    def _local(self, slots, layer):
        """The slots as this rank's pool numbers them; -1 for those of other DCP ranks."""
        if layer.page_tokens == self.allocator.page_size:
            return slots
        parallel = get_parallel()
        return localize_dcp_indices(slots, parallel.attn_dcp_size, parallel.attn_dcp_rank)

    def _state(self, tokens):
        states, seed = self.allocator.state.pool.mamba_cache, prefix_seeds(tokens)[-1:]
        config, parallel, (convs,) = self.config.hf_text_config, get_parallel(), states.conv
        for number, (conv, temporal) in enumerate(zip(convs, states.temporal, strict=True)):
            place = seed, number, config, parallel.tp_rank, parallel.tp_size
            yield conv.view(torch.uint8), conv_state(*place)
            values = temporal_state(*place).to(self.state_precision).to(temporal.dtype)
            yield temporal.view(torch.uint8), values.view(torch.uint8)
