"""The blocks and bytes of a deployed model, by the rules that vLLM sizes its cache with."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models import rows
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.shape import PRESENT, TABLE_LETTERS, Extra, Model
from vllm_kvplug.models.verdicts import with_vllm_layout
from vllm_kvplug.projection import kinds
from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState, SlidingWindow

DEFAULT_BLOCK_TOKENS = 16
NEWER_BLOCK_TOKENS = 64
"""vLLM 0.35's default, and the interval of the checkpoints that its GDN and KDA kernels write."""
MLA_HYBRID_ALIGNMENT_TOKENS = 128
PACKED_REFERENCE_TP = 16
"""Kimi-K3.1's block is sized at this TP, so that the blocks of other TP sizes are multiples."""


@dataclass(frozen=True, slots=True)
class SizedCache:
    """The cache of one table of a `Model`, or of one `Extra`, sized for some `EngineFlags`."""

    name: str
    group: Group
    layer_bytes: int
    """One layer's bytes on one rank, for one row or one state."""
    shards: int
    """The ranks per pipeline stage whose bytes are stored. The others hold replicas."""
    stage_layers: tuple[int, ...]
    first_layer: int

    @property
    def layers(self) -> int:
        return sum(self.stage_layers)

    def rank_bytes(self, tokens: range, stage: int) -> int:
        """The bytes of `tokens` on the stage's first rank, which holds no less than the others."""
        return self._rows(tokens, self.group.dcp) * self.layer_bytes * self.stage_layers[stage]

    def stored_bytes(self, tokens: range) -> int:
        """The bytes of `tokens` over all ranks, counting replicas once."""
        return (
            self._rows(tokens, 1) * self.layer_bytes * self.layers * self.shards // self.group.dcp
        )

    def _rows(self, tokens: range, ranks: int) -> int:
        if self.group.is_recurrent:
            return 1
        return self.group.is_stored * math.ceil(len(tokens) / (ranks * self.group.tokens_per_row))


def size_caches(model: Model, flags: EngineFlags) -> list[SizedCache]:
    """The model's caches. Full attention comes first, if it has any."""
    if model.unknown:
        raise ConfigError(
            f"the geometry is unknown: {model.unknown}. The connector needs no plan: it reads the "
            "running engine, and logs its geometry or why it refuses. To plan, edit the nearest of "
            "`kvplug models` (`kvplug models NAME > my-model.toml`), and give that file"
        )
    flags.check(model)
    dtype = rows.kv_dtype(model, flags)
    tables = list(_table_caches(model, flags, dtype))
    block = _block_tokens(model, flags, tables)
    extras = (_extra_cache(model, flags, each, block) for each in model.extra)
    caches = [
        replace(cache, group=with_vllm_layout(cache.group, model, dtype))
        for cache in (*_with_equal_pages(tables, block), *extras)
    ]
    return sorted(caches, key=lambda cache: not cache.group.in_chunks)


def state_block_sizes(model: Model, flags: EngineFlags) -> list[int]:
    """A hybrid's possible block sizes, which vary by vLLM release and kernel. Empty for others."""
    if not model.state:
        return []
    given = flags.block_size or model.block_size
    variants = [flags]
    if not given or model.state.family == "gdn":
        variants.append(replace(flags, block_size=math.lcm(given or 1, NEWER_BLOCK_TOKENS)))
    sized = (cache.group for each in variants for cache in size_caches(model, each))
    return sorted({group.tokens_per_block for group in sized if group.is_recurrent})


def split_into_groups(caches: Sequence[SizedCache]) -> list[tuple[SizedCache, int]]:
    """The engine's groups in its order, with layer counts that vLLM makes as equal as it can.

    vLLM packs extra caches into pages by other rules, so then each cache counts as one group.
    """
    counts = [cache.layers for cache in caches]
    if any(cache.name not in TABLE_LETTERS for cache in caches):
        return list(zip(caches, counts, strict=True))
    size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return [
        (cache, len(range(index, cache.layers, groups)))
        for cache in sorted(caches, key=lambda cache: cache.first_layer)
        for groups in [math.ceil(cache.layers / size)]
        for index in range(groups)
    ]


def _table_caches(model: Model, flags: EngineFlags, dtype: str) -> Iterator[SizedCache]:
    """Their groups have no block size yet."""
    tp, dcp = flags.tp, flags.dcp

    def cache(name: str, group: Group, layer_bytes: int, shards: int) -> SizedCache:
        present = [letter in TABLE_LETTERS[name] for letter in model.pattern]
        return SizedCache(name, group, layer_bytes, shards, *_place(present, flags.pp))

    if mla := model.mla:
        layer_bytes = rows.latent_bytes(mla, dtype) + (mla.indexer_bytes or 0)
        yield cache("mla", FullAttention(0, dcp), layer_bytes, dcp)
    if full := model.attention:
        shards = tp if model.extra else min(tp, full.kv_heads) * dcp
        yield cache(
            "attention", FullAttention(0, dcp), rows.attention_bytes(full, tp, dtype), shards
        )
    for name, table, kind in (("window", model.window, _window), ("local", model.local, _local)):
        if table:
            layer_bytes = rows.attention_bytes(table, tp, dtype)
            yield cache(name, kind(0, table.window_tokens), layer_bytes, min(tp, table.kv_heads))
    if model.state:
        yield cache("state", RecurrentState(0), rows.state_bytes(model.state, flags), tp)


def _with_equal_pages(caches: Sequence[SizedCache], block: int) -> Iterator[SizedCache]:
    """vLLM wants pages of one size, so the blocks of narrower attention layers grow."""
    widest = max((each.layer_bytes for each in caches if not each.group.is_recurrent), default=0)
    for cache in caches:
        grows = not cache.group.is_recurrent and widest % cache.layer_bytes == 0
        tokens = block * (widest // cache.layer_bytes if grows else 1) * cache.group.dcp
        yield replace(cache, group=replace(cache.group, tokens_per_block=tokens))


def _extra_cache(model: Model, flags: EngineFlags, extra: Extra, model_block: int) -> SizedCache:
    block, layer_bytes, shards = extra.block_size or model_block, extra.row_bytes, 1
    group: Group
    match extra.kind:
        case "full":
            dcp = flags.dcp
            group = FullAttention(block * dcp, dcp, tokens_per_row=extra.tokens_per_row)
            # Beside heads that TP divides, a rank's rows are stored with that rank's heads.
            shards = flags.tp if model.attention else dcp
        case "window":
            group = _window(block, extra.window_tokens)
        case "replayed":
            group = kinds.ReplayedWindow(block, step_tokens=math.lcm(block, model_block))
        case "ring":
            group = kinds.RingBuffer(block, step_tokens=block)
        case "convolution":
            group = RecurrentState(block)
            layer_bytes *= extra.window_tokens + flags.speculative_tokens
    present = [mark == PRESENT for mark in extra.pattern]
    return SizedCache(extra.name, group, layer_bytes, shards, *_place(present, flags.pp))


def _window(block: int, window_tokens: int) -> Group:
    # A token attends to itself, so continuing needs one token less than the window.
    return SlidingWindow(block, window_tokens=max(window_tokens - 1, 1))


def _local(block: int, window_tokens: int) -> Group:
    return kinds.ChunkedLocalAttention(block, window_tokens=window_tokens)


def _block_tokens(model: Model, flags: EngineFlags, caches: Sequence[SizedCache]) -> int:
    """The block of the widest attention layers on one rank. A hybrid's holds a state's bytes."""
    block = flags.block_size or model.block_size or DEFAULT_BLOCK_TOKENS
    if not model.state or len(caches) == 1:
        return block
    *attention, state = caches
    if model.mla and model.mla.indexer_bytes:
        return max(block, _packed_block_tokens(attention[0], state, flags.tp))
    widest = max(cache.layer_bytes for cache in attention)
    step = max(block, MLA_HYBRID_ALIGNMENT_TOKENS if model.mla else DEFAULT_BLOCK_TOKENS)
    return step * math.ceil(state.layer_bytes / (step * widest))


def _packed_block_tokens(sparse: SizedCache, state: SizedCache, tp: int) -> int:
    """Kimi-K3.1's rule: a block of all MLA and indexer layers holds one group of states."""
    states_per_group = math.ceil(state.layers / math.ceil(state.layers / sparse.layers))
    step = NEWER_BLOCK_TOKENS * math.lcm(PACKED_REFERENCE_TP, tp) // tp
    token_bytes = sparse.layers * sparse.layer_bytes
    return step * math.ceil(states_per_group * state.layer_bytes / (step * token_bytes))


def _place(present: Sequence[bool], pp: int) -> tuple[tuple[int, ...], int]:
    """How many of the layers that have a cache are on each pipeline stage, and the first of them.

    Layers that PP leaves over go to the stages just before the last.
    """
    each, left_over = divmod(len(present), pp)
    sizes = [each + (pp - 1 - left_over <= stage < pp - 1) for stage in range(pp)]
    stages = pairwise(accumulate(sizes, initial=0))
    return tuple(sum(present[start:stop]) for start, stop in stages), present.index(True)
