"""Runs requests through the real lookup, resume-point and pool code, without moving any bytes."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.policies import CachePolicy, Eviction, States
from vllm_kvplug.models.sizing import split_into_groups
from vllm_kvplug.models.trace import TokenRun, TraceRequest
from vllm_kvplug.prefix import lookup
from vllm_kvplug.prefix.entries import MAX_KEYS, PointKind
from vllm_kvplug.prefix.keys import Chain, derive_key
from vllm_kvplug.prefix.planner import EngineLimits, Planner, Prompt
from vllm_kvplug.prefix.sampling import KindSampler
from vllm_kvplug.prefix.shards import Schema, Shard
from vllm_kvplug.projection.geometry import Geometry
from vllm_kvplug.projection.kinds import FullAttention
from vllm_kvplug.shm.eviction import LeastRecentlyUsed
from vllm_kvplug.shm.pool import Pool
from vllm_kvplug.shm.session import Session
from vllm_kvplug.shm.stats import CHUNK_HIT

MAX_POOL_BYTES = 1 << 46


@dataclass(frozen=True, slots=True)
class ReplayResult:
    pool_bytes: int
    token_hit_rate: float
    """The share of all input tokens that hit."""
    bytes_written: int
    requests: int
    input_tokens: int
    hit_tokens: dict[str, int]
    """By the kind of resume point at which the hit ended, or `chunk` if at none."""
    shortfall_tokens: int
    """Tokens in stored chunks that were recomputed because no resume point followed them."""


def replay(
    requests: Iterable[TraceRequest],
    plan: DeploymentPlan,
    pool_bytes: int,
    policy: CachePolicy,
) -> ReplayResult:
    """Serve `requests` one after another, from an empty pool that has all ranks' shards."""
    pool = Pool(pool_bytes, LeastRecentlyUsed() if policy.eviction is Eviction.LRU else None)
    engine = _SimulatedEngine(pool, plan, policy.states)
    hit_tokens = dict.fromkeys((*PointKind, CHUNK_HIT), 0)
    count = input_tokens = shortfall_tokens = 0
    for request in requests:
        count += 1
        input_tokens += (prompt_tokens := sum(length for _, length in request.prompt))
        if prompt_tokens // plan.geometry.chunk_tokens >= MAX_KEYS:
            raise ConfigError(
                f"request {count:,} of the trace is past a pool's limit of {MAX_KEYS:,} chunks"
            )
        hit = engine.serve(request)
        hit_tokens[hit.point.kind if hit.point else CHUNK_HIT] += hit.position
        shortfall_tokens += hit.shortfall_tokens(prompt_tokens) if engine.needs_point else 0
    rate = sum(hit_tokens.values()) / max(input_tokens, 1)
    written = pool.stats().counters.stored_bytes
    return ReplayResult(
        pool_bytes, rate, written, count, input_tokens, hit_tokens, shortfall_tokens
    )


class _SimulatedEngine:
    """Makes the connector's calls to the pool, for an engine with no prefix cache of its own."""

    def __init__(self, pool: Pool, plan: DeploymentPlan, states: States) -> None:
        sparse = states is States.RESUME_POINTS
        self._schema = _schema(plan) if sparse else _schema_without_points(plan, states)
        self._geometry = self._schema.geometry
        states_tokens = [g.tokens_per_block for g in self._geometry.groups if g.is_recurrent]
        checkpoint_tokens = max(states_tokens, default=None)
        self._planner = Planner(self._geometry, EngineLimits(checkpoint_tokens=checkpoint_tokens))
        self._sampler = KindSampler()
        self.needs_point = self._geometry.needs_point
        # Under speculation, a reply leaves a state only at the last block boundary that it crossed.
        self._end_step_tokens = (plan.flags.speculative_tokens and checkpoint_tokens) or 1
        self._session = Session(pool, self._schema.scope("replay"))
        self._parts = list(range(len(self._schema.shards)))
        self._root = derive_key("replay")

    def serve(self, request: TraceRequest) -> lookup.Hit:
        geometry = self._geometry
        tokens = _tokens(request.prompt)
        if not tokens:
            return lookup.Hit()
        chain = Chain(self._root, tokens, geometry.chunk_tokens)
        hit = lookup.run(
            lookup.look_up(chain, self._schema, 0, len(tokens) - 1), self._session.answer
        )
        if hit.point:
            self._sampler.record_hit(hit.point.kind, hit.point.key)

        length = len(tokens)
        if geometry.needs_point and request.partial_block_tokens:
            # No later prompt is known to share the rest.
            length += 1 - request.partial_block_tokens
        planned = self._planner.plan(Prompt(tokens, length), hit)
        points = {position: kind for position, kind in planned.items() if self._admits(kind)}
        self._store(chain, len(tokens), hit.resident_chunks, points)
        if request.reply:
            self._store_reply(chain, tokens, request.reply)
        return hit

    def _store_reply(self, chain: Chain, tokens: "array[int]", reply: Iterable[TokenRun]) -> None:
        prompt_tokens = len(tokens)
        tokens += _tokens(reply)
        end = len(tokens) - 1  # The last token is sampled, never computed.
        end -= end % self._end_step_tokens
        if end < prompt_tokens:
            return
        wanted = self._planner.allows(end, PointKind.END) and self._admits(PointKind.END)
        if wanted or not self._geometry.needs_point:
            points = {end: PointKind.END} if wanted else {}
            self._store(chain, end, prompt_tokens // self._geometry.chunk_tokens, points)

    def _admits(self, kind: PointKind) -> bool:
        return not self._geometry.needs_point or self._sampler.admits(kind)

    def _store(self, chain: Chain, position: int, skip: int, points: dict[int, PointKind]) -> None:
        sized = [self._schema.point(chain, at, kind) for at, kind in points.items()]
        self._session.reserve(chain.keys(position), skip, sized, self._parts).commit()


def _tokens(runs: Iterable[TokenRun]) -> "array[int]":
    return array("I", b"".join(token.to_bytes(4, "little") * length for token, length in runs))


def _schema(plan: DeploymentPlan) -> Schema:
    """One shard per group, holding all ranks' bytes, since ranks store and evict together."""
    shards = []
    for index, (cache, layers) in enumerate(split_into_groups(plan.caches)):
        group = replace(cache.group, dcp=1)
        row = range(group.tokens_per_block if group.opaque else group.tokens_per_row)
        row_bytes = cache.stored_bytes(row) // cache.layers * layers
        shards.append(Shard(f"group {index}", index, group, row_bytes))
    geometry = Geometry(tuple(shard.group for shard in shards), plan.geometry.chunk_tokens)
    return Schema(geometry, tuple(shards))


def _schema_without_points(plan: DeploymentPlan, states: States) -> Schema:
    """For the baselines: each chunk holds all layers' KV, and a state padded to vLLM's page."""
    tokens = plan.tokens_per_block if states is States.WHOLE_BLOCKS else plan.geometry.chunk_tokens
    first, chunk_bytes = plan.caches[0], 0
    for cache in plan.caches:
        if cache.name == "state" and cache is not first:
            cache = replace(cache, layer_bytes=first.layer_bytes * cache.group.tokens_per_block)
        chunk_bytes += cache.stored_bytes(range(tokens))
    group = FullAttention(tokens, opaque=True)
    return Schema(Geometry((group,), tokens), (Shard("all", 0, group, chunk_bytes),))
