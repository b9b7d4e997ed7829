"""The members that we use of vLLM's run-time objects. A test checks them against each vLLM."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, Protocol

from vllm_kvplug.connector.jobs import Tables


class VllmRequest(Protocol):
    request_id: str
    status: object
    arrival_time: float
    all_token_ids: Sequence[int]
    block_hashes: Sequence[bytes]
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    num_preemptions: int
    max_tokens: int
    shared_prefix_boundary: int
    resumable: bool
    cache_salt: str | None
    kv_transfer_params: object
    lora_request: Any
    mm_features: Sequence[Any]
    prompt_embeds: Any
    prompt_is_token_ids: list[bool] | None


class BlockPool(Protocol):
    blocks: Sequence[Any]
    num_gpu_blocks: int
    hash_block_size: int
    cached_block_hash_to_block: Sized
    kv_event_queue: list[Any]
    get_num_free_blocks: Callable[[], int]
    get_new_blocks: Callable[[int], list[Any]]
    touch: Callable[[Sequence[Any]], None]
    free_blocks: Callable[[Iterable[Any]], None]


class KVCacheManager(Protocol):
    block_pool: BlockPool
    coordinator: Any
    kv_cache_event_metadata: Sequence[tuple[str, int | None]]
    mamba_shared_prefix_checkpoint: bool


class KVCacheBlocks(Protocol):
    get_block_ids: Callable[[], Tables]


class SchedulerOutput(Protocol):
    num_scheduled_tokens: dict[str, int]
    has_sync_kv_loads: bool
    kv_connector_block_state: Any


class KVConnectorOutput(Protocol):
    finished_recving: set[str] | None
    failed_recving: set[str]
    kv_connector_worker_meta: object
