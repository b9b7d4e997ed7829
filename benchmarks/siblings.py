"""What sharing between deployments costs: `python -m benchmarks.siblings`."""

import contextlib
import ctypes
import statistics
import tempfile
import time

from benchmarks.spread import Spread
from tests.support.pools import PoolProcess
from tests.support.tiled import Spec, TiledDeployment
from vllm_kvplug.cli.bench.copy_speed import alternate, speedups
from vllm_kvplug.client.pool import PoolClient
from vllm_kvplug.connector.lookups import PendingLookup, SchedulerContext
from vllm_kvplug.connector.mover import Mover
from vllm_kvplug.connector.pools import EnginePools, HostPool
from vllm_kvplug.connector.siblings import Siblings
from vllm_kvplug.projection.tiles import StateShape
from vllm_kvplug.shm.memory import backed_memory
from vllm_kvplug.transfer.cpu import CpuCopier

LLAMA = Spec(layers=32, heads=8, dim=128, max_tokens=4096, chunk=256)
# Its rows have as many bytes as the model's in fp8. An eighth of its state layers keeps this small.
KIMI_K3 = Spec(
    layers=24,
    heads=1,
    dim=288,
    is_latent=True,
    state=StateShape("kda", 96, 128, 128, 96, 4),
    state_layers=9,
    max_tokens=18_432,
    block=1536,
    chunk=1536,
)
QWEN = Spec(
    layers=16,
    heads=4,
    dim=256,
    state=StateShape("gdn", 48, 128, 128, 16, 4),
    state_layers=48,
    max_tokens=3072,
    block=784,
    chunk=256,
)
SGLANG = {"order": "keys apart", "block": 64, "channels_first": True}
LOADS = {
    "Llama-3.1-8B, TP8 to TP2": (LLAMA.but(tp=8), LLAMA.but(tp=2)),
    "Llama-3.1-8B, TP1 to TP2": (LLAMA, LLAMA.but(tp=2)),
    "Llama-3.1-8B, token-major to head-major pages": (LLAMA, LLAMA.but(order="head-major")),
    "Llama-3.1-8B, SGLang's layout to vLLM's": (LLAMA.but(**SGLANG), LLAMA),
    "Qwen3.5-27B, vLLM's layout at TP2 to SGLang's at TP1": (QWEN.but(tp=2), QWEN.but(**SGLANG)),
    "Kimi-K3, TP8 with DCP8 to TP4": (KIMI_K3.but(tp=8, dcp=8), KIMI_K3.but(tp=4)),
    "Llama-3.1-8B on vLLM's CPU backend, TP2 to TP1": (
        LLAMA.but(order="transposed keys", block=128, tp=2),
        LLAMA.but(order="transposed keys", block=128),
    ),
    "Llama-3.1-8B, SGLang's layout to the CPU backend's": (
        LLAMA.but(**SGLANG),
        LLAMA.but(order="transposed keys", block=128),
    ),
}
PROMPT_TOKENS, SIBLINGS, LOOKUPS = (200, 32_768), (1, 3, 7), 60


def loads(writer_spec, reader_spec):
    """One rank's speed relative to memcpy: converting, and from its own records."""
    tokens, position = range(writer_spec.max_tokens), writer_spec.max_tokens - 10
    with (
        PoolProcess(size="2GiB") as pool,
        TiledDeployment(writer_spec, pool) as writer,
        TiledDeployment(reader_spec, pool) as reader,
    ):
        writer.compute(range(position))
        writer.store(tokens, position)
        converting, own = (reader.job_from(w, tokens, range(position)) for w in (writer, reader))
        assert reader.load(converting)
        assert reader.holds(range(position), reader.ranks[-1:])
        reader.store(tokens, position)

        mover, rank = reader.movers[-1], reader.ranks[-1]
        untiled = Mover(pool.settings, reader.schema, reader.scope, rank.held, CpuCopier())
        reader.callback(untiled.close)
        size_bytes = mover.load(converting).result().size_bytes
        source, target = backed_memory(size_bytes), backed_memory(size_bytes)
        seconds = alternate(
            {
                "memcpy": lambda: ctypes.memmove(target.address, source.address, size_bytes),
                "converting": lambda: _load(mover, converting),
                "own": lambda: _load(mover, own),
                "not portable": lambda: _load(untiled, own),
            }
        )
    return [
        Spread.of(speedups(seconds[name], seconds[baseline]))
        for name, baseline in (("converting", "memcpy"), ("own", "memcpy"), ("own", "not portable"))
    ]


def _load(mover, job):
    assert mover.load(job).result().ok


def misses(has_tier):
    """By prompt length: a miss's milliseconds, and its time with siblings relative to that."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = ("--storage", f"lmcache+fs://{folder}") if has_tier else ()
        pool, contexts = stack.enter_context(PoolProcess(*flags)), {}
        for count in (0, *SIBLINGS):
            # Each count has a model of its own, and every deployment has stored another prompt.
            model = Spec(dim=8 + count, state=StateShape("gdn", 4, 4, 4, 4, 4), chunk=256)
            specs = (model.but(block=16 * (1 + number)) for number in range(1 + count))
            own, *_ = deployments = [stack.enter_context(TiledDeployment(s, pool)) for s in specs]
            for deployment in deployments:
                deployment.store(range(200), 150)
            pools = EnginePools(None, HostPool(PoolClient(pool.settings, own.scope)))
            stack.callback(pools.close)
            siblings = Siblings(own.model, own.advert) if count else None
            contexts[count] = own, SchedulerContext(own.schema, None, pools, siblings=siblings)
        time.sleep(1)  # For the writes to the tier.

        figures = {}
        for length in PROMPT_TOKENS:
            rounds = [
                {count: _miss_s(*each, length, turn) for count, each in contexts.items()}
                for turn in range(1, 1 + LOOKUPS)
            ]
            ratios = [statistics.median(row[n] / row[0] for row in rounds) for n in SIBLINGS]
            figures[length] = 1000 * statistics.median(row[0] for row in rounds), ratios
    return figures


def _miss_s(own, context, length, seed):
    tokens = list(range(seed * length, (seed + 1) * length))
    context.pools.end_step()
    started = time.perf_counter()
    searched = own.chain(tokens), None, 0, length - 1
    lookup = PendingLookup(context, *searched, chain_of=lambda each: each.chain(tokens, None))
    while (hit := lookup.poll()) is None:
        time.sleep(0)
    seconds = time.perf_counter() - started
    assert not hit.position
    assert not lookup.failed
    return seconds


# Targets: a converting load reaches 0.5 of memcpy, a load of our own records is as fast as with
# `portable` off, and siblings at most double the time of a miss.
def report():
    lines = [
        "| load | converting / memcpy | own records / memcpy | own records / `portable` off |",
        "|---|---|---|---|",
    ]
    lines += ("| {} | {} | {} | {} |".format(name, *loads(*pair)) for name, pair in LOADS.items())
    counts = " | ".join(f"with {count} / with none" for count in SIBLINGS)
    lines += ["", LOAD_METHOD, "", f"| a miss | with no sibling, ms | {counts} |"]
    lines.append("|---" * (2 + len(SIBLINGS)) + "|")
    for has_tier, place in ((False, "memory"), (True, "memory and a disk tier")):
        for length, (ms, ratios) in misses(has_tier).items():
            cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
            lines.append(f"| {length:,} tokens, in {place} | {ms:.2f} | {cells} |")
    return "\n".join([*lines, "", MISS_METHOD])


LOAD_METHOD = """\
These are ratios of speeds. One rank loads at least 250 MB from a real pool into pages in host
memory, on one thread, and the values are checked. The time includes pinning and planning. A load of
a deployment's own records runs the same code and the same runs whether or not it has siblings.
Kimi-K3 has 9 of its 69 state layers. The last row transposes keys value by value, which only
vLLM's CPU backend needs."""
MISS_METHOD = f"""\
These are ratios of times, and medians over {LOOKUPS} lookups of a hybrid, hashing included. Each
deployment has stored another short prompt, so that a lookup has resume points to rule out."""

if __name__ == "__main__":
    print(report())
