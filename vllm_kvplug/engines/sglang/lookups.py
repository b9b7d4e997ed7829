"""The first rank on each host looks a request up, and then all ranks agree on one hit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from vllm_kvplug.connector.lookups import PendingLookup
from vllm_kvplug.engines.sglang.interfaces import Req
from vllm_kvplug.engines.sglang.paging import PageChain
from vllm_kvplug.prefix.entries import PointKind
from vllm_kvplug.prefix.lookup import Hit
from vllm_kvplug.projection.geometry import Geometry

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


def agree(hit: Hit | None, geometry: Geometry, all_reduce: Callable[..., None]) -> AgreedHit:
    """A collective. A rank that did not look up passes None, and has no vote."""
    if hit is None:
        votes = torch.full([4], torch.iinfo(torch.int64).max)
    else:
        kind = _KINDS.index(hit.point.kind if hit.point else None)
        votes = torch.tensor([hit.position, -hit.position, kind, hit.matched_tokens])
    all_reduce(votes, torch.distributed.ReduceOp.MIN)
    least, minus_most, kind, matched_tokens = votes.tolist()
    if least == -minus_most:
        return AgreedHit(least, _KINDS[kind], matched_tokens)
    # The hosts differ. They share only whole chunks, and no resume point that we know of.
    position = 0 if geometry.needs_point else least - least % geometry.chunk_tokens
    return AgreedHit(position, None, matched_tokens)
