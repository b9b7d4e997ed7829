"""Seeded random ways to deploy one model."""

import random
from dataclasses import replace

from tests.support.rig.blueprint import (
    ATTENTION,
    CPU_BACKEND,
    GDN_HYBRID,
    KDA_HYBRID,
    MAMBA2_HYBRID,
    MLA,
    ONE_GROUP_HYBRID,
    WINDOW,
    Blueprint,
)

WINDOW_TOKENS = 96
MODELS = {
    "dense": Blueprint((ATTENTION,) * 3),
    "four heads": Blueprint((replace(ATTENTION, heads=4),) * 3),
    "mla": Blueprint((MLA,) * 3),
    "window": Blueprint((replace(WINDOW, window=WINDOW_TOKENS), ATTENTION) * 2),
    "gdn": GDN_HYBRID,
    "kda": KDA_HYBRID,
    "mamba2": MAMBA2_HYBRID,
    "one-group mamba2": ONE_GROUP_HYBRID,
}

_MAX_RANKS = 8
_BACKENDS = "FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend", CPU_BACKEND
_MLA_BACKENDS = "FlashMLABackend", "CutlassMLABackend", "TritonMLABackend"
_LAYOUTS = "LBHNC", "LBNHC", "BLHNC", "BLNHC"
_DENSE_LAYOUTS = "LHBNC", "BHLNC"


def random_pair(name, seed):
    """Two deployments that differ in TP, DCP or PP, and can each read the other."""
    rng = random.Random(f"{name} {seed}")
    drafter = rng.choice([None] * 6 + ["mtp", "eagle", "multi-mtp"])
    while True:
        first, second = (_deployment(MODELS[name], rng, drafter) for _ in range(2))
        if (first.tp, first.dcp, first.pp) != (second.tp, second.dcp, second.pp):
            return first, second


def _deployment(model, rng, drafter):
    state, kinds = model.recurrence, {layer.kind for layer in model.layers}
    speculation = drafter or rng.choice([None, None, None, "ngram"])
    tp = rng.choice([n for n in (1, 2, 4, 8) if not state or not 1 < state.groups < n])
    # The rig cannot pass drafts between stages.
    pp = 1 if speculation else rng.choice([n for n in (1, 1, 2, 3) if n * tp <= _MAX_RANKS])
    heads = max(layer.heads for layer in model.layers if layer.kind != "state")
    replicas = 1 if "window" in kinds else max(tp // heads, 1)
    dcp = rng.choice([n for n in (1, 2, 4, 8) if n <= replicas])
    interleave = rng.choice([1, 1, 2, 4, 16]) if dcp > 1 else 1
    backend = rng.choice(_MLA_BACKENDS if "mla" in kinds else _BACKENDS)
    layout = (
        "LBHNC" if backend == CPU_BACKEND else rng.choice(_LAYOUTS + _DENSE_LAYOUTS * (not state))
    )
    chunks = [n for n in (16, 24, 32, 48, 64, 128) if n % (dcp * interleave) == 0]
    chunk_tokens = rng.choice([None, rng.choice(chunks), rng.choice(chunks)])
    return model.with_backend(backend).but(
        tp=tp,
        pp=pp,
        dcp=dcp,
        interleave=interleave,
        block=rng.choice([16, 32, 48]),
        kernel_block=rng.choice([None, 8, 16]) if layout.startswith("LB") else None,
        layout=layout,
        speculation=speculation,
        conv_layout=rng.choice(["SD", "DS"]),
        state_dtype=rng.choice(["bfloat16", "float32"]) if model is GDN_HYBRID else "float32",
        checkpoint_alignment=rng.choice([None, None, 16]) if state else None,
        settings={"min_resume_tokens": 1}
        | ({"chunk_tokens": chunk_tokens} if chunk_tokens else {}),
    )
