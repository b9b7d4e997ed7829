"""The members that we use of SGLang's run-time objects. A test checks them against SGLang."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch


class Req(Protocol):
    origin_input_ids: Sequence[int]
    full_untruncated_fill_ids: Sequence[int]
    last_node: int
    prefix_len: int
    cached_tokens: int
    time_stats: Any
    _user_cache_salt: str | None
    customized_info: dict[str, list[Any]] | None
    extend_end: int | None
    bidir_prefix_len: int
    mamba_branching_seqlen: int | None
    swa_branching_seqlen: int | None
    skip_radix_cache_insert: bool
    linker_offload_skip_prefix_len: int
    return_hidden_states: object
    token_indices_to_pool: object
    sampling_params: Any
    multimodal_inputs: Any
    input_embeds: object
    extra_key: str | None
    finished: Callable[[], bool]


class TreeCore(Protocol):
    is_root: Callable[[int], bool]
    get_hash_values: Callable[[int], list[str]]
    get_prefix_hash_values: Callable[[int], list[str]]
    get_component_device_value: Callable[[int, Any], Any]
    collect_path_info: Callable[[list[int]], list[list[Any]]]


class RadixCache(Protocol):
    tree_core: TreeCore
    metrics_collector: Any
    path_device_indices: Callable[[int], torch.Tensor]
    inc_lock_ref: Callable[[int], Any]
    dec_lock_ref: Callable[[int, Any], object]


class PoolTransfer(Protocol):
    name: str
    keys: list[str]
    device_indices: torch.Tensor
