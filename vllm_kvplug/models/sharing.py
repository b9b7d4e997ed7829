"""Whether one deployment would read another's cache, by the checks that the connector runs."""

import math
from dataclasses import dataclass, replace

import msgspec

from vllm_kvplug.errors import GeometryError
from vllm_kvplug.models.deployed import Deployed
from vllm_kvplug.models.tilings import NO_CONFIG, counted_heads, foresee
from vllm_kvplug.prefix.entries import Advert
from vllm_kvplug.prefix.keys import derive_key
from vllm_kvplug.prefix.siblings import Sibling, grid_for

_SAMPLED_POINTS = 1024
_REPEATED_HEADS = (
    "its layers differ in their number of KV heads, so a TP size above the smallest number "
    "shares only with the same TP size"
)


@dataclass(frozen=True, slots=True)
class Sharing:
    shares: bool | None
    """None if the model's config.json is needed to tell."""
    reason: str = ""
    """Why not."""
    converts: bool = False
    step_tokens: int | None = None
    """A hit ends at a multiple of this."""
    limit: str = ""
    """Where a hit can end, in words, unless at any token."""


def sharing(reader: Deployed, writer: Deployed) -> Sharing:
    """Both serve the same checkpoint."""
    if reader.has_keys_of(writer):
        return _limited(reader.step_tokens if reader.groups else None, converts=False)
    try:
        (ours, _), (theirs, schema) = foresee(reader), foresee(writer)
        is_miscounted = counted_heads(reader) != counted_heads(writer)
        if is_miscounted and not ours.provenance.why_not_from(theirs.provenance):
            return Sharing(False, _REPEATED_HEADS)
        advert = Advert(derive_key("writer"), schema.scope(""), msgspec.msgpack.encode(theirs))
        sibling = Sibling.of(advert, ours)
    except GeometryError as reason:
        return Sharing(None if str(reason) == NO_CONFIG else False, str(reason))
    if not schema.geometry.needs_point:
        return _limited(reader.step_tokens)
    return _at_points(sibling, math.lcm(writer.step_tokens, grid_for(ours, theirs)))


def _at_points(sibling: Sibling, grid_tokens: int) -> Sharing:
    """For a writer that leaves its states and windows at the multiples of `grid_tokens`."""
    windows = [ours for ours, _ in sibling.windows]
    past_windows = max((getattr(each, "window_tokens", 0) for each in windows), default=0)
    step_tokens = math.lcm(grid_tokens, sibling.step_tokens)
    period_tokens = math.lcm(step_tokens, *(g.tokens_per_block for p in sibling.windows for g in p))
    start = (past_windows // period_tokens + 1) * period_tokens
    points = range(start, start + period_tokens, step_tokens)[:_SAMPLED_POINTS]
    usable = sum(map(sibling.can_resume_at, points))
    if not usable:
        return Sharing(
            False,
            f"the reader needs a window from the start of a block of "
            f"{windows[0].tokens_per_block:,} tokens, and the writer stores less; "
            "give both the same block or page size",
        )
    limited, one_in = _limited(step_tokens), len(points) * step_tokens // grid_tokens // usable
    if one_in == 1:
        return limited
    rarely = f"only about 1 in {one_in:,} of the writer's resume points suits the reader's blocks"
    return replace(limited, limit=", and ".join(filter(None, (limited.limit, rarely))))


def _limited(step_tokens: int | None, converts: bool = True) -> Sharing:
    limit = f"a hit ends at a multiple of {step_tokens:,} tokens" if (step_tokens or 1) > 1 else ""
    return Sharing(True, "", converts, step_tokens, limit)
