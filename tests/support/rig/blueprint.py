"""What a simulated engine is made of, as plain data."""

import random
from dataclasses import dataclass, field, replace

from tests.support.vllm_layers import Module

VOCABULARY = 50_000
DRAFT_TOKENS = 3


@dataclass(frozen=True)
class Recurrence:
    """A state of a real family, over all ranks. The model's config.json describes it."""

    family: str
    """One of "gdn", "kda" and "mamba2"."""
    heads: int
    groups: int
    """Heads of q and k, which Mamba2 calls groups of B and C."""
    head_dim: int
    state_dim: int
    kernel: int = 4


@dataclass(frozen=True)
class Layer:
    kind: str = "attention"
    """Or "mla", "window" or "state". With a `module`, also "local" for chunked local attention,
    "ring", "replayed" for a window with bounded replay, and "drafter" for DFlash's window."""
    heads: int = 2
    """KV heads, over all ranks."""
    dim: int = 8
    window: int = 0
    state_shapes: tuple = ((3, 8), (4, 8), (4,))
    """On one rank. The first tensor has 16-bit elements."""
    recurrence: Recurrence | None = None
    """With one, vLLM works out the state's shapes, and the block grows until a state fits."""
    backend: str = "FlashAttentionBackend"
    """The name of its class."""
    draft: bool = False
    module: Module | None = None
    """vLLM's own layer, which then gives the spec and the backend."""
    ratio: int = 1
    """Tokens per compressed row."""
    scale_bytes: int = 0
    """Of each row, where a kernel page has all its values and then all its scales."""


ATTENTION = Layer()
MLA = Layer("mla", heads=1, dim=32, backend="FlashMLABackend")
STATE = Layer("state", backend="GDNAttentionBackend")
WINDOW = Layer("window", window=40)
OPAQUE = Layer(backend="AiterFlashAttentionBackend")
"""It can shuffle its pages, and calls itself FLASH_ATTN too."""
CPU_BACKEND = "CPUAttentionBackend"
"""It transposes its keys, and needs the layout LBHNC."""


@dataclass(frozen=True)
class Blueprint:
    layers: tuple
    block: int = 16
    blocks: int = 200
    kernel_block: int | None = None
    layout: str = "LBNHC"
    extensible: bool = False
    """vLLM 0.35's default on a GPU: more blocks are reserved, and `blocks` are mapped later."""
    kv_dtype: str = "auto"
    state_dtype: str = "float32"
    conv_layout: str = "SD"
    """`VLLM_SSM_CONV_STATE_LAYOUT`, for layers with a `recurrence`."""
    checkpoint_alignment: int | None = None
    """Set where the state kernel can leave a checkpoint in the middle of a step."""
    tp: int = 1
    dcp: int = 1
    interleave: int = 1
    pp: int = 1
    speculation: str | None = None
    """One of "ngram", "eagle", "mtp", "multi-mtp" and "dflash", whose layers must be listed."""
    draft_layers: int = 1
    """What config.json lists, unless `speculation` is "multi-mtp"."""
    role: str | None = "kv_both"
    """None for no connector."""
    children: tuple = ()
    """A `MultiConnector`'s: each one's config, and None in kvplug's place."""
    weights: int = 0
    chat_template: str | None = None
    """With one, the model has the tokenizer of `chat_models`."""
    args: dict = field(default_factory=dict)
    """For vLLM's `EngineArgs`."""
    settings: dict = field(default_factory=lambda: {"chunk_tokens": 32, "min_resume_tokens": 1})

    def but(self, **changes):
        """A copy with other fields. Any other keyword is one more engine argument."""
        ours = {name: changes.pop(name) for name in list(changes) if name in vars(self)}
        return replace(self, **ours | {"args": self.args | changes})

    def with_settings(self, **settings):
        return replace(self, settings=self.settings | settings)

    @property
    def all_layers(self):
        """With the drafter's, which is shaped like the model's last attention layer."""
        if self.speculation in (None, "ngram", "dflash"):
            return self.layers
        last = next(layer for layer in reversed(self.layers) if layer.kind in ("attention", "mla"))
        return (*self.layers, replace(last, draft=True))

    @property
    def has_states(self):
        return any(layer.kind == "state" for layer in self.layers)

    @property
    def recurrence(self):
        return next((layer.recurrence for layer in self.layers if layer.recurrence), None)

    def with_backend(self, backend):
        """For all layers but states."""
        layers = (x if x.kind == "state" else replace(x, backend=backend) for x in self.layers)
        return replace(self, layers=tuple(layers))


DENSE = Blueprint((ATTENTION, ATTENTION))
WINDOWED = Blueprint((WINDOW, ATTENTION))
HYBRID = Blueprint((STATE, STATE, ATTENTION), block=48)
RECURRENT = Blueprint((STATE, STATE), block=48)
MLA_HYBRID = Blueprint((STATE, MLA), tp=2, dcp=2, block=32)

KDA = replace(STATE, state_shapes=((3, 4608), (12, 128, 128)))
KIMI_K3 = Blueprint(
    # One of the model's 24 attention layers, and one of the 23 in each group of states.
    (KDA, KDA, KDA, replace(MLA, dim=576)),
    block=1536,
    blocks=32,
    kv_dtype="fp8",
    tp=8,
    dcp=8,
    args={"max_model_len": 81_920, "max_num_batched_tokens": 16_384},
    settings={"chunk_tokens": 1536},
)


def _hybrid(attention, *sizes):
    state = replace(STATE, recurrence=Recurrence(*sizes))
    return Blueprint((state, attention, state, state, attention, state))


_WIDE = replace(ATTENTION, dim=16)
GDN_HYBRID = _hybrid(_WIDE, "gdn", 8, 4, 8, 12).but(state_dtype="bfloat16")
KDA_HYBRID = _hybrid(MLA, "kda", 8, 8, 8, 8)
MAMBA2_HYBRID = _hybrid(_WIDE, "mamba2", 8, 4, 4, 12)
ONE_GROUP_HYBRID = _hybrid(_WIDE, "mamba2", 8, 1, 4, 12, 3)
"""Every TP rank has the same B and C."""

_K3_STATE = replace(STATE, recurrence=Recurrence("kda", 96, 96, 128, 128))
DESCRIBED_KIMI_K3 = KIMI_K3.but(
    layers=(*[_K3_STATE] * 3, KIMI_K3.layers[-1]), block=128, settings={}, max_model_len=40_000
)
"""Its block grows to 1,536 tokens at TP8, and to 2,944 at TP4."""


def tokens(count, seed=0):
    """Prompts with one seed are prefixes of each other."""
    return random.Random(seed).choices(range(10, VOCABULARY), k=count)


def naming_checkpoints(positions):
    """The sampling parameters that the API server makes of a request's `kv_transfer_params`."""
    return {"extra_args": {"kv_transfer_params": {"kvplug": {"checkpoints": positions}}}}
