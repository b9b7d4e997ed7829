"""What a model's layers keep between tokens. These structs are the format of a geometry file."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_LAYERS = 1024
Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Letters = Annotated[str, Meta(max_length=2 * MAX_LAYERS)]

ATTENTION, WINDOW, LOCAL, STATE, BOTH, NO_CACHE = "A", "W", "L", "S", "B", "-"
"""The letters of `Model.layers`. `BOTH` is full attention and a state in one layer."""
PRESENT = "X"
"""In `Extra.layers`, a layer that has the cache."""
_FULL = ATTENTION + BOTH
TABLE_LETTERS = {
    "attention": _FULL,
    "mla": _FULL,
    "window": WINDOW,
    "local": LOCAL,
    "state": STATE + BOTH,
}
"""The tables of a geometry file, and the layers that each describes."""


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a geometry file."""


class Attention(Table, frozen=True):
    """Keys and values for each head. TP divides the heads."""

    kv_heads: Count
    head_dim: Count
    value_dim: Count | None = None
    """If values are not as wide as keys."""


class WindowAttention(Attention, frozen=True, kw_only=True):
    window_tokens: Count


class Latent(Table, frozen=True):
    """Multi-head latent attention: one vector per token, which TP does not divide."""

    dim: Count
    indexer_bytes: Count | None = None
    """A sparse-attention indexer's cache, for each token and layer."""


class State(Table, frozen=True):
    """A matrix of `head_dim` x `state_dim` for each head, behind a short convolution."""

    family: Literal["gdn", "kda", "mamba2"]
    heads: Count
    head_dim: Count
    state_dim: Count
    groups: Count
    """The number of key heads, which Mamba2 calls B and C groups."""
    conv_kernel: Count
    dtype: Literal["bfloat16", "float16", "float32"]


class Extra(Table, frozen=True):
    """A cache whose rows have one size on every rank and in every KV dtype, such as an indexer."""

    name: Annotated[str, Meta(min_length=1, max_length=80)]
    kind: Literal["full", "window", "replayed", "ring", "convolution"]
    layers: Letters
    """`X` or `-` for each layer of the whole model. White space is ignored."""
    row_bytes: Count
    tokens_per_row: Count = 1
    """Of a `full` cache: how many tokens are compressed into a row."""
    window_tokens: Count = 1
    """The rows that a window or a convolution keeps."""
    block_size: Count | None = None
    """If it is not the model's."""

    @property
    def pattern(self) -> str:
        return "".join(self.layers.split())


class Model(Table, frozen=True, kw_only=True):
    """One model's caches, for the whole model: parallelism comes from the deployment."""

    repositories: tuple[str, ...] = ()
    """Hugging Face ids. The first goes into the engine command."""
    source: str = ""
    unknown: str = ""
    """Why the geometry cannot be derived, if it cannot."""
    note: str = ""
    """Why the geometry may be wrong, if it was not derived by a rule for this family."""
    layers: Letters = ""
    """A letter for each layer, in order. White space is ignored."""
    repeat: Annotated[int, Meta(ge=1, le=MAX_LAYERS)] = 1
    query_heads: Count | None = None
    kv_cache_dtype: str = "auto"
    """The dtype that `auto` resolves to, for a quantized checkpoint."""
    block_size: Count | None = None
    """As vLLM's `--block-size`: a hybrid's block is rounded up to a multiple of it."""
    chunk_tokens: int | None = None
    config: dict[str, Any] = {}
    """Its config.json, or those keys of it that decide sharing. Only `plan --with` reads it."""
    attention: Attention | None = None
    mla: Latent | None = None
    window: WindowAttention | None = None
    local: WindowAttention | None = None
    state: State | None = None
    extra: Annotated[tuple[Extra, ...], Meta(max_length=16)] = ()

    def __post_init__(self) -> None:
        if not self.unknown:
            self._check_layers()
            self._check_extras()

    @property
    def pattern(self) -> str:
        """A letter for each layer of the whole model."""
        return "".join(self.layers.split()) * self.repeat

    @property
    def caches(self) -> dict[str, object]:
        """The fields that determine the model's caches, by their names in a geometry file."""
        tables = {name: getattr(self, name) for name in TABLE_LETTERS}
        extras = {f"extra.{e.name}": replace(e, layers=e.pattern) for e in self.extra}
        return {"layers": self.pattern} | tables | extras

    @property
    def is_sparse(self) -> bool:
        """Whether it has an indexer or another cache whose packing is the backend's choice."""
        return bool(self.extra or (self.mla and self.mla.indexer_bytes))

    @property
    def layer_counts(self) -> dict[str, int]:
        """The number of layers per table of the geometry file. A `BOTH` layer counts twice."""
        tables = (name for name in TABLE_LETTERS if getattr(self, name))
        counts = {name: sum(map(self.pattern.count, TABLE_LETTERS[name])) for name in tables}
        return counts | {each.name: each.pattern.count(PRESENT) for each in self.extra}

    def setting(self, name: str) -> Any:
        """The value in `config`, where a multimodal model nests its decoder's; or None."""
        text = self.config.get("text_config")
        return (text.get(name) if isinstance(text, dict) else None) or self.config.get(name)

    def _check_layers(self) -> None:
        letters = set(self.pattern)
        has_cache = letters - {NO_CACHE} or any(each.kind == "full" for each in self.extra)
        if not has_cache or letters - {ATTENTION, WINDOW, LOCAL, STATE, BOTH, NO_CACHE}:
            raise ValueError(
                "`layers` needs a letter for each layer: A (full attention), W (sliding window), "
                "L (chunked local attention), S (recurrent state), B (both A and S) or - (no cache)"
            )
        if len(self.pattern) > MAX_LAYERS:
            raise ValueError(f"`layers` has more than {MAX_LAYERS:,} layers")
        if self.attention and self.mla:
            raise ValueError("give [attention] or [mla], not both")
        for name, table, users in (
            ("[attention] or [mla]", self.attention or self.mla, _FULL),
            ("[window]", self.window, WINDOW),
            ("[local]", self.local, LOCAL),
            ("[state]", self.state, STATE + BOTH),
        ):
            used = letters.intersection(users)
            if used and not table:
                raise ValueError(f"`layers` has {min(used)}, which needs the table {name}")
            if table and not used:
                raise ValueError(f"the table {name} is for {users[0]}, which `layers` lacks")

    def _check_extras(self) -> None:
        for each in self.extra:
            marks = each.pattern
            if len(marks) != len(self.pattern) or set(marks) - {NO_CACHE} != {PRESENT}:
                raise ValueError(
                    f"`layers` of the [[extra]] {each.name!r} needs X or - for each of the model's "
                    f"{len(self.pattern)} layers, and at least one X"
                )
        names = [each.name for each in self.extra]
        if len({*names, *TABLE_LETTERS}) < len(names) + len(TABLE_LETTERS):
            raise ValueError("each [[extra]] needs a `name` of its own, which no table has")
