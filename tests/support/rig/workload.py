"""A seeded storm of requests on two replicas that share a small pool.

`python -m tests.support.rig.workload REQUESTS [SEED]` spreads that many over every blueprint, and
then gives each of `PAIRS` and `FAMILY_STORMS` a fiftieth as many.
"""

import contextlib
import random
import sys
from collections import Counter

from tests.support.chat_models import DROPS_REASONING, chat_tokenizer
from tests.support.pools import PoolProcess
from tests.support.rig.blueprint import (
    ATTENTION,
    DENSE,
    GDN_HYBRID,
    HYBRID,
    KDA_HYBRID,
    MLA_HYBRID,
    ONE_GROUP_HYBRID,
    OPAQUE,
    RECURRENT,
    STATE,
    WINDOW,
    WINDOWED,
    naming_checkpoints,
    tokens,
)
from tests.support.rig.families import FAMILIES, is_available

POOL_SIZE = "1MiB"
_MAX_PROMPT_TOKENS = 330
_IN_FLIGHT = 14
_TIGHT = {"max_model_len": 400, "max_num_batched_tokens": 128, "max_num_seqs": 8}
_FINE = {"prefix_match_unit": 16, "enable_mamba_shared_prefix_checkpoint": True}

BLUEPRINTS = {
    name: blueprint.but(chat_template=DROPS_REASONING, **_TIGHT)
    for name, blueprint in {
        "dense": DENSE.but(blocks=48, tp=2, async_scheduling=True),
        "window": WINDOWED.but(blocks=64, pp=2, layers=(WINDOW, ATTENTION) * 2),
        "hybrid": HYBRID.but(blocks=26, async_scheduling=True, **_FINE),
        "mla-hybrid": MLA_HYBRID.but(blocks=18, interleave=4),
        "checkpoints": HYBRID.but(blocks=30, checkpoint_alignment=16),
        "mtp": HYBRID.but(blocks=48, speculation="mtp", async_scheduling=True),
        "mtp-checkpoints": HYBRID.but(blocks=52, speculation="mtp", checkpoint_alignment=16),
        "multi-mtp-hybrid": HYBRID.but(blocks=52, speculation="multi-mtp", prefix_match_unit=16),
        "every-state": HYBRID.but(
            blocks=30, checkpoint_alignment=16, prefix_cache_retention_interval=48
        ),
        "ngram": WINDOWED.but(blocks=64, speculation="ngram"),
        "multi-mtp": DENSE.but(blocks=48, speculation="multi-mtp"),
        "three-kinds": HYBRID.but(blocks=32, layers=(STATE, WINDOW, ATTENTION)),
        "opaque": DENSE.but(blocks=48, layers=(OPAQUE,), scheduling_policy="priority"),
        "recurrent": RECURRENT.but(blocks=12, enable_prefix_caching=False),
        "pipeline": HYBRID.but(
            blocks=22, pp=2, layers=(STATE, ATTENTION) * 2, async_scheduling=True
        ),
    }.items()
}


def _pair(model, first, second, chunk_tokens):
    model = model.but(chat_template=DROPS_REASONING, blocks=64, **_TIGHT)
    return model.but(**first), model.but(**second).with_settings(chunk_tokens=chunk_tokens)


PAIRS = {
    "dense": _pair(DENSE, {"tp": 4, "dcp": 2, "interleave": 4}, {"pp": 2, "layout": "LBHNC"}, 24),
    "window": _pair(WINDOWED, {"tp": 2, "async_scheduling": True}, {"block": 32}, 48),
    "kda": _pair(KDA_HYBRID, {"tp": 2, "dcp": 2}, {"conv_layout": "DS", **_FINE}, 48),
    "gdn, mtp": _pair(
        GDN_HYBRID.but(speculation="mtp"), {"tp": 2, "blocks": 100}, {"async_scheduling": True}, 16
    ),
    "mamba2, ngram on one side": _pair(
        ONE_GROUP_HYBRID, {"tp": 2, "speculation": "ngram", "blocks": 100}, {"blocks": 80}, 64
    ),
}
"""Two topologies of one model, which load each other's entries."""

_FAMILY_SIZES = {
    "deepseek-v3.2": (2, 36, "8MiB"),
    "deepseek-v4": (3, 500, "12MiB"),
    "deepseek-v4.1": (2, 70, "3MiB"),
    "deepseek-v4.1 without replay": (2, 70, "6MiB"),
    "kimi-k3.1": (8, 20, "32MiB"),
    "glm5next": (8, 26, "16MiB"),
    "qwen4exp": (8, 26, "8MiB"),
    "hy-v4-flash": (3, 20, "3MiB"),
    "llama-4": (45, 6000, "128MiB"),
    "dflash": (5, 500, "16MiB"),
    "gemma with images": (6, 700, "32MiB"),
    "inline scales": (1, 48, "2MiB"),
}
"""The scale of a storm's prompts, and enough blocks and pool for only a few of them."""

_MTP = {"speculation": "mtp", "async_scheduling": True}
FAMILY_STORMS = {name: (name, {}) for name in FAMILIES} | {
    "deepseek-v3.2, small chunks, DCP": (
        "deepseek-v3.2",
        {"settings": {"chunk_tokens": 24}, "tp": 2, "dcp": 2, "interleave": 4},
    ),
    "deepseek-v3.2, small chunks, PP": (
        "deepseek-v3.2",
        {"settings": {"chunk_tokens": 96}, "block": 128, "blocks": 24, "pp": 2},
    ),
    "deepseek-v4, small chunks, MTP": ("deepseek-v4", {"settings": {"chunk_tokens": 128}, **_MTP}),
    "kimi-k3.1, small chunks, DCP, MTP": (
        "kimi-k3.1",
        {"settings": {"chunk_tokens": 384}, "tp": 2, "dcp": 2, "blocks": 40, **_MTP},
    ),
    "glm5next, MTP": ("glm5next", {"blocks": 50, **_MTP}),
}
"""Each is a family, and changes to its blueprint."""


class Storm:
    def __init__(self, engines, seed, scale=1):
        """Prompts are `scale` times as long, for blocks and windows of real sizes."""
        self._engines, self._scale = engines, scale
        self._random = random.Random(seed)
        encode = chat_tokenizer().encode
        self._user, self._reply = encode("<|im_start|> user"), encode("<|im_start|> assistant")
        self._texts = [tokens(count * scale, seed=count) for count in (70, 130, 200)]
        self._running = []
        self.counts = Counter()

    def run(self, requests):
        """Raises at the first wrong byte, and if anything is still held at the end."""
        while self.counts["requests"] < requests:
            if len(self._running) < _IN_FLIGHT:
                self._submit()
            for engine in self._engines:
                self._disturb(engine)
                engine.step()
            self._collect()
        for engine in self._engines:
            engine.finish()
        self._collect()
        assert not self._running, "a request was lost"
        for engine in self._engines:
            engine.audit()
            self.counts["layer reads checked"] += engine.model.checks
            self.counts["loads from a sibling"] += engine.executor.sibling_loads
            self.counts["failed loads"] += engine.figures["misses load_failed"]
            for name, value in engine.figures.items():
                if name.startswith("hits"):
                    self.counts[f"{name.split()[-1]} hits"] += value
        self.counts["evictions"] = self._engines[0].pools[0].stats().counters.evictions
        return self.counts

    def _submit(self):
        rng, longest = self._random, _MAX_PROMPT_TOKENS * self._scale
        text = rng.choice(self._texts[:3] + self._texts[-20:])
        if rng.random() < 0.3 or len(text) > longest - 60:
            text = text[: rng.randint(1, min(len(text), longest - 60))]
        # A resend, a prompt that ends on the grid, or something new.
        to_grid = -len(text) % (48 if self._scale == 1 else 64)
        more = rng.choice([0, to_grid, 1 + to_grid, 1, *rng.sample(range(60), 3)])
        prompt, max_tokens = text + tokens(more, rng.random()), rng.choice([1, 2, 5, 12, 30, 60])
        if rng.random() < 0.4:  # The same as a chat's turn.
            prompt = text + self._user + prompt[len(text) :] + self._reply
        named = rng.sample(range(longest), rng.choice([0, 0, 0, 1, 3]))
        engine = rng.choice(self._engines)
        job = engine.submit(
            prompt,
            max_tokens,
            stop_after=rng.choice([None, rng.randint(1, max_tokens)]),
            cache_salt=rng.choice([None] * 9 + ["tenant"]),
            sampling=naming_checkpoints(named),
            priority=rng.randrange(3),
        )
        self._running.append((engine, job))
        self._texts.append(prompt)
        self.counts["requests"] += 1

    def _disturb(self, engine):
        rng = self._random
        for copier in engine.copiers:
            for gate in (copier.loads, copier.stores):
                if rng.random() < (0.04 if gate.is_set() else 0.3):
                    (gate.clear if gate.is_set() else gate.set)()
        if rng.random() < 0.015:
            rng.choice(engine.copiers).loads_to_fail = 1
        if rng.random() < 0.02 and engine.scheduler.running:
            engine.preempt()
        if rng.random() < 0.02 and (jobs := [job for e, job in self._running if e is engine]):
            engine.abort(rng.choice(jobs))
            self.counts["aborts"] += 1

    def _collect(self):
        for _, job in self._running:
            if job.finished:
                self._texts.append(job.text)
                self.counts["preemptions"] += len(job.starts[1:])
        self._running = [(engine, job) for engine, job in self._running if not job.finished]


def storm(blueprint, requests, seed=0, scale=1, pool_size=POOL_SIZE, sibling=None):
    """On two replicas of `blueprint`, or on it and its `sibling`."""
    from tests.support.rig.engine import Engine

    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(PoolProcess(size=pool_size))
        engines = [stack.enter_context(Engine(x, pool)) for x in (blueprint, sibling or blueprint)]
        return Storm(engines, seed, scale).run(requests)


def family_storm(name, requests, seed=0):
    """At the family's real sizes, with prompts that cross its blocks and windows."""
    family, changes = FAMILY_STORMS[name]
    scale, blocks, pool_size = _FAMILY_SIZES[family]
    tight = {"max_model_len": 400 * scale + 20, "max_num_batched_tokens": 128 * scale}
    blueprint = FAMILIES[family].but(chat_template=DROPS_REASONING, blocks=blocks, **_TIGHT | tight)
    return storm(blueprint.but(**changes), requests, seed, scale, pool_size)


def main(requests, seed=0):
    total = Counter()
    for index, (name, blueprint) in enumerate(BLUEPRINTS.items()):
        counts = storm(blueprint, len(range(index, requests, len(BLUEPRINTS))), seed + index)
        print(f"{name}: {dict(counts)}", flush=True)
        total += counts
    for name, (first, second) in PAIRS.items():
        counts = storm(first, requests // 50, seed, sibling=second)
        print(f"{name}, on two topologies: {dict(counts)}", flush=True)
        total += counts
    for name in (name for name, (family, _) in FAMILY_STORMS.items() if is_available(family)):
        counts = family_storm(name, requests // 50, seed)
        print(f"{name}: {dict(counts)}", flush=True)
        total += counts
    print(f"No wrong byte was read, and nothing leaked: {dict(total)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
