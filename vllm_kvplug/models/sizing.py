"""The blocks and bytes of a deployed model, by the rules that vLLM sizes its cache with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from vllm_kvplug.errors import ConfigError, GeometryError
from vllm_kvplug.models.shape import ATTENTION, BOTH, STATE, WINDOW, Attention, Model, State
from vllm_kvplug.projection.kinds import FullAttention, Group, RecurrentState, SlidingWindow

DEFAULT_BLOCK_TOKENS = 16
MLA_HYBRID_ALIGNMENT_TOKENS = 128
GDN_CHECKPOINT_ALIGNMENT_TOKENS = 64
"""vLLM 0.35's GPU kernels for GDN write checkpoints this often, so blocks align to it."""

_KV_VALUE_BYTES = {
    **dict.fromkeys(("auto", "bfloat16", "float16"), 2),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), 1),
}
_DS_MLA, _DS_MLA_ROW_BYTES = "fp8_ds_mla", 656
_CONV_VALUE_BYTES = 2
_LETTERS: dict[type[Group], str] = {
    FullAttention: ATTENTION + BOTH,
    SlidingWindow: WINDOW,
    RecurrentState: STATE + BOTH,
}


@dataclass(frozen=True, slots=True)
class EngineFlags:
    """The engine's flags that decide its cache."""

    tp: int = 1
    dcp: int = 1
    pp: int = 1
    kv_cache_dtype: str = "auto"
    block_size: int | None = None
    speculative_tokens: int = 0


@dataclass(frozen=True, slots=True)
class SizedCache:
    """The cache of all layers of one kind, sized for some `EngineFlags`."""

    group: Group
    layer_bytes: int
    """One layer's bytes on one rank, for one token or one state."""
    shards: int
    """The ranks per pipeline stage that hold distinct bytes, not replicas."""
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
        return 1 if self.group.is_recurrent else math.ceil(len(tokens) / ranks)


def size_caches(model: Model, flags: EngineFlags) -> list[SizedCache]:
    """The model's caches: full attention, sliding window and recurrent state, where present."""
    if model.unknown:
        raise ConfigError(f"the geometry is unknown: {model.unknown}")
    _check_parallelism(model, flags)
    stages = _stages(model.pattern, flags.pp)
    kinds = _unsized_kinds(model, flags)
    blocks = _block_tokens(model, flags, {type(group): size for group, size, _ in kinds})
    return [
        SizedCache(
            replace(group, tokens_per_block=blocks[type(group)] * group.dcp),
            layer_bytes,
            shards,
            tuple(sum(map(stage.count, _LETTERS[type(group)])) for stage in stages),
            next(at for at, each in enumerate(model.pattern) if each in _LETTERS[type(group)]),
        )
        for group, layer_bytes, shards in kinds
    ]


def state_block_sizes(model: Model, flags: EngineFlags) -> list[int]:
    """A hybrid's possible block sizes, which vary by vLLM release and kernel. Empty for others."""
    if not model.state:
        return []
    variants = [flags]
    if model.state.family == "gdn":
        alignment = flags.block_size or model.block_size or DEFAULT_BLOCK_TOKENS
        aligned = math.lcm(alignment, GDN_CHECKPOINT_ALIGNMENT_TOKENS)
        variants.append(replace(flags, block_size=aligned))
    return sorted({size_caches(model, each)[-1].group.tokens_per_block for each in variants})


def split_into_groups(caches: Sequence[SizedCache]) -> list[tuple[SizedCache, int]]:
    """The engine's groups in its order, with layer counts that vLLM makes as equal as it can."""
    counts = [cache.layers for cache in caches]
    size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return [
        (cache, len(range(index, cache.layers, groups)))
        for cache in sorted(caches, key=lambda cache: cache.first_layer)
        for groups in [math.ceil(cache.layers / size)]
        for index in range(groups)
    ]


def _unsized_kinds(model: Model, flags: EngineFlags) -> list[tuple[Group, int, int]]:
    """For each kind of cache: its group with no block size yet, `layer_bytes` and `shards`."""
    tp, dcp = flags.tp, flags.dcp
    dtype = flags.kv_cache_dtype
    dtype = model.kv_cache_dtype if dtype == "auto" else dtype
    kinds: list[tuple[Group, int, int]] = []
    group: Group
    if mla := model.mla:
        if mla.indexer_bytes and _KV_VALUE_BYTES.get(dtype) == 1:
            raise ConfigError(
                f"the geometry is unknown: sparse MLA's {dtype} rows depend on the GPU; "
                f"use a kv-cache-dtype of {_DS_MLA} or bfloat16"
            )
        row_bytes = _DS_MLA_ROW_BYTES if dtype == _DS_MLA else mla.dim * _value_bytes(dtype)
        group = FullAttention(0, dcp, opaque=dtype == _DS_MLA or bool(mla.indexer_bytes))
        kinds.append((group, row_bytes + (mla.indexer_bytes or 0), dcp))
    if full := model.attention:
        shards = min(tp, full.kv_heads) * dcp
        kinds.append((FullAttention(0, dcp), _token_bytes(full, tp, dtype), shards))
    if window := model.window:
        # A token attends to itself, so continuing needs one token less than the window.
        group = SlidingWindow(0, window_tokens=max(window.window_tokens - 1, 1))
        kinds.append((group, _token_bytes(window, tp, dtype), min(tp, window.kv_heads)))
    if model.state:
        kinds.append((RecurrentState(0), _state_bytes(model.state, flags), tp))
    return kinds


def _value_bytes(dtype: str) -> int:
    if dtype not in _KV_VALUE_BYTES:
        raise ConfigError(
            f"the geometry is unknown for a kv-cache-dtype of {dtype!r}; "
            f"it is known for {', '.join(_KV_VALUE_BYTES)}"
        )
    return _KV_VALUE_BYTES[dtype]


def _token_bytes(attention: Attention, tp: int, dtype: str) -> int:
    return 2 * max(attention.kv_heads // tp, 1) * attention.head_dim * _value_bytes(dtype)


def _state_bytes(state: State, flags: EngineFlags) -> int:
    heads, groups = state.heads // flags.tp, max(state.groups // flags.tp, 1)
    conv_dim = heads * state.head_dim + 2 * groups * state.state_dim
    conv_rows = state.conv_kernel - 1 + flags.speculative_tokens
    value_bytes = 4 if state.dtype == "float32" else 2
    matrix_values = heads * state.head_dim * state.state_dim
    return conv_dim * conv_rows * _CONV_VALUE_BYTES + matrix_values * value_bytes


def _block_tokens(
    model: Model, flags: EngineFlags, layer_bytes: dict[type[Group], int]
) -> dict[type[Group], int]:
    """Each kind's block on one rank. vLLM wants pages of one size, so the smaller ones grow."""
    block = flags.block_size or model.block_size or DEFAULT_BLOCK_TOKENS
    token_bytes = {kind: size for kind, size in layer_bytes.items() if not kind.is_recurrent}
    widest = max(token_bytes.values(), default=0)
    if model.state and widest:
        step = max(block, MLA_HYBRID_ALIGNMENT_TOKENS if model.mla else DEFAULT_BLOCK_TOKENS)
        block = step * math.ceil(layer_bytes[RecurrentState] / (step * widest))
    grown = {k: block * widest // size for k, size in token_bytes.items() if widest % size == 0}
    return dict.fromkeys(layer_bytes, block) | grown


def _stages(pattern: str, pp: int) -> list[str]:
    """Each pipeline stage's layers. Those left over go to the stages just before the last."""
    each, extra = divmod(len(pattern), pp)
    sizes = [each + (pp - 1 - extra <= stage < pp - 1) for stage in range(pp)]
    return [pattern[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def _check_parallelism(model: Model, flags: EngineFlags) -> None:
    tp, dcp, pp = flags.tp, flags.dcp, flags.pp
    for name, value in (
        ("tp", tp),
        ("dcp", dcp),
        ("pp", pp),
        ("block-size", flags.block_size),
    ):
        if value is not None and not 1 <= value <= 1 << 24:
            raise GeometryError(f"{name} is {value}; it must be between 1 and {1 << 24:,}")
    if not 0 <= flags.speculative_tokens <= 1 << 10:
        raise GeometryError(f"speculative tokens must be between 0 and {1 << 10:,}")
    if pp > len(model.pattern):
        raise GeometryError(f"PP {pp} is more than the model's {len(model.pattern)} layers")
    if not _tp_fits(model, tp):
        fitting = (str(n) for n in range(1, 129) if _tp_fits(model, n))
        raise GeometryError(f"TP {tp} does not divide the model's heads; use {', '.join(fitting)}")
    if tp % dcp:
        raise GeometryError(f"DCP {dcp} does not divide TP {tp}, whose ranks it reuses")
    if dcp > 1 and model.window:
        raise GeometryError("vLLM has no DCP for sliding windows; use a DCP of 1")
    if dcp > 1 and model.attention and tp % (dcp * model.attention.kv_heads):
        kv_heads = model.attention.kv_heads
        raise GeometryError(
            f"DCP {dcp} over {kv_heads} KV heads needs a TP of at least {dcp * kv_heads}; "
            f"at TP {tp}, a DCP of {max(tp // kv_heads, 1)} works"
        )


def _tp_fits(model: Model, tp: int) -> bool:
    divided = [model.query_heads] if model.query_heads else []
    if state := model.state:
        copies_one_group = state.family == "mamba2" and state.groups == 1
        divided += [state.heads] if copies_one_group else [state.heads, state.groups]
    divided_or_repeated = [each.kv_heads for each in (model.attention, model.window) if each]
    return all(heads % tp == 0 for heads in divided) and all(
        heads % tp == 0 or tp % heads == 0 for heads in divided_or_repeated
    )
