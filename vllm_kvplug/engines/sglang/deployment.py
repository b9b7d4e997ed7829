"""The collectives by which SGLang's ranks arrive at one deployment."""

import logging
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from sglang.srt.arg_groups.overrides import supports_mamba_cache_extra_buffer
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving

from vllm_kvplug.config.settings import Settings
from vllm_kvplug.connector.deployment import Deployment, WorkerInfo, host_of
from vllm_kvplug.connector.identity import random_key
from vllm_kvplug.connector.points import load_chat_marks
from vllm_kvplug.engines.sglang import compat
from vllm_kvplug.engines.sglang.chat import learn_marks
from vllm_kvplug.engines.sglang.identity import model_key
from vllm_kvplug.models.choose import choose_geometry
from vllm_kvplug.prefix.keys import Key
from vllm_kvplug.prefix.marks import ChatMarks
from vllm_kvplug.prefix.shards import Shard
from vllm_kvplug.projection.geometry import Geometry

logger = logging.getLogger(__name__)
Value = TypeVar("Value")

MIN_FAST_PAGE_TOKENS = 16


def deploy(
    model_config: Any,
    settings: Settings,
    shards: Sequence[Shard],
    device: torch.device,
    params: Any,
) -> tuple[Deployment, tuple[Key, Key], ChatMarks | None]:
    """A collective of the ranks that share one radix tree. All of them get the first one's
    namespace, secret and chat marks, so that they make the same keys and the same points."""
    group = params.attn_tp_cache_group
    groups, host = list(dict.fromkeys(shard.group for shard in shards)), host_of(settings)
    geometry = choose_geometry(groups, model_config.hf_config.to_dict(), settings, flags=None)
    # One rank per host hashes the weights. After a reattachment none does, since the weights may
    # have been replaced while no linker was there to see it.
    rank, first_on_host = get_parallel().attn_tp_rank, _all_gather(host, group).index(host)
    hashes = rank == first_on_host and compat.REATTACHMENT.get() is None
    own_key = model_key(model_config, device, has_draft=params.is_eagle) if hashes else None
    key = _all_gather(own_key, group)[first_on_host]
    workers = _all_gather(WorkerInfo(rank, host, key, tuple(shards)), group)
    deployment = Deployment.of(geometry, workers, str(get_serving().served_model_name))
    marks = None
    if rank == 0:
        deployment.log()
        marks = load_chat_marks(lambda: learn_marks(model_config))
        _advise_page_size(geometry, model_config.hf_config)
    public, secret, marks = _all_gather((deployment.namespace, random_key(), marks), group)[0]
    return deployment, (public, secret), marks


def _advise_page_size(geometry: Geometry, hf_config: Any) -> None:
    """A hybrid with no `extra_buffer` strategy starts only with pages of one token."""
    full = geometry.groups[0]
    if full.tokens_per_block // full.dcp >= MIN_FAST_PAGE_TOKENS:
        return
    if not geometry.has_states or supports_mamba_cache_extra_buffer(get_exec().mamba, hf_config):
        logger.warning("kvplug copies small pages slowly; --page-size 64 is recommended")


def _all_gather(value: Value, group: Any) -> list[Value]:
    values = [value] * get_parallel().attn_tp_size
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group=group)
    return values
