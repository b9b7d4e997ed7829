"""The first rank on each host looks a request up, and then all ranks agree on one hit."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from vllm_kvplug.connector.lookups import PendingLookup, SchedulerContext
from vllm_kvplug.engines.sglang.deployment import all_gather
from vllm_kvplug.engines.sglang.interfaces import Req
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.keys import Chain
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.prefix.page_keys import PageChain
from vllm_kvplug.prefix.siblings import Sibling, SiblingEntries

_KINDS = (None, *PointKind)


@dataclass(eq=False)
class RankLookup(PendingLookup):
    """Its `hit` stays None on a rank that is not the first on its host."""

    chain: PageChain
    request: Req = field(kw_only=True)


class AgreedHit(NamedTuple):
    """What a lookup found on every host. It is the same on every rank."""

    position: int
    """Where the request can continue; 0 is a miss."""
    kind: PointKind | None
    """The kind of the resume point at `position`, if there is one."""
    matched_tokens: int
    """How far the prompt follows stored chunks."""
    sibling_grid_tokens: int
    sibling: SiblingEntries | None = None
    own_chunks: int = 0
    """With a `sibling`, how many of our own chunks every host has."""


def agree(
    hit: Hit | None, context: SchedulerContext, all_reduce: Callable[..., None], ranks: Any
) -> AgreedHit:
    """A collective of `ranks`. One that did not look up passes None, and has no vote."""
    if hit is None:
        votes = torch.full([6], torch.iinfo(torch.int64).max)
    else:
        kind = _KINDS.index(hit.point.kind if hit.point else None)
        of_siblings = -context.sibling_grid_tokens, hit.sibling is None
        votes = torch.tensor([hit.position, -hit.position, kind, hit.matched_tokens, *of_siblings])
    all_reduce(votes, torch.distributed.ReduceOp.MIN)
    least, minus_most, kind, matched_tokens, minus_grid, all_are_own = votes.tolist()
    miss, geometry = (
        AgreedHit(0, None, matched_tokens, max(-minus_grid, 1)),
        context.schema.geometry,
    )
    if not all_are_own:
        # Only the ranks that looked up know the sibling and its keys.
        hits = [each for each in all_gather(hit, ranks) if each]
        if least != -minus_most or len({_keys(each.sibling) for each in hits}) > 1:
            return miss
        own_chunks = min(each.resident_chunks for each in hits)
        return miss._replace(position=least, sibling=hits[0].sibling, own_chunks=own_chunks)
    if least == -minus_most:
        return miss._replace(position=least, kind=_KINDS[kind])
    # The hosts differ. They share only whole chunks, and no resume point that we know of.
    return miss._replace(
        position=0 if geometry.needs_point else least - least % geometry.chunk_tokens
    )


def _keys(entries: SiblingEntries | None) -> Hashable:
    """Pools can know the same entries under other model names, or as other kinds of point."""
    if entries is None:
        return None
    return entries.advert.namespace, *entries.chain, entries.point and entries.point.key


def sibling_chain(request: Req, sibling: Sibling) -> Chain | None:
    """None unless the request is tokens alone. SGLang's `extra_key` also names its adapter."""
    has_other_inputs = request.multimodal_inputs is not None or request.input_embeds is not None
    if has_other_inputs or request.extra_key is not None:
        return None
    return sibling.chain(request.full_untruncated_fill_ids[:], request._user_cache_salt)
