"""Token hit rate compared with plain LRU: `TRACE=FILE python -m benchmarks.hit_rate`.

FILE is Mooncake's conversation trace; docs/models.md says where to get it. Without it, only the
synthetic workloads run, and docs/hit-rate.png stays as it is.
"""

import functools
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.markdown import markdown_table
from benchmarks.spread import Spread
from benchmarks.workloads import Workloads
from vllm_kvplug.cli.replay_plot import draw
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.policies import CachePolicy, Eviction, baselines
from vllm_kvplug.models.replay import replay
from vllm_kvplug.models.trace import read_trace
from vllm_kvplug.sizes import format_size

PLOT = Path(__file__).parents[1] / "docs" / "hit-rate.png"
PLANS = {
    "Kimi-K3": DeploymentPlan.of("kimi-k3", EngineFlags(tp=8, dcp=8, kv_cache_dtype="fp8")),
    "Llama-3.1-8B": DeploymentPlan.of("llama-3.1-8b", EngineFlags(), chunk_tokens=1024),
}
TRACE_POOLS_GIB = (128, 256, 512, 1024)
WORKLOADS = {
    "system prompts": Workloads.system_prompts,
    "documents": Workloads.documents,
    "agents": Workloads.agents,
    "agents, replies rewritten": functools.partial(Workloads.agents, rewrite=True),
    "steady chats": Workloads.steady_chats,
    "scans": Workloads.scans,
    "shifts": Workloads.shifts,
}
WORKLOAD_REQUESTS = 1500
WORKLOAD_POOLS = (30, 100, 300)
"""In conversations of 16,384 tokens."""


def on_trace(trace, policy, replies):
    """The outcome at each size, and the CPU time that one takes."""
    requests = read_trace(trace, replies=replies)
    outcomes, seconds = [], []
    for gib in TRACE_POOLS_GIB:
        started = time.process_time()
        outcomes.append(replay(requests, PLANS["Kimi-K3"], gib << 30, policy))
        seconds.append(time.process_time() - started)
    return outcomes, Spread.of(seconds)


def on_workload(name):
    """For each model and pool: the pool's own hit rate, and LRU's."""
    requests = WORKLOADS[name](Workloads(WORKLOAD_REQUESTS))
    return [
        [replay(requests, plan, pool_bytes, CachePolicy(each)).token_hit_rate for each in Eviction]
        for plan in PLANS.values()
        for pool_bytes in (count * plan.conversation_bytes(16_384) for count in WORKLOAD_POOLS)
    ]


def measure(trace=None):
    """With no `trace`, its part is empty."""
    runs = [(policy, False) for policy in (CachePolicy(), *baselines(has_state=True))]
    runs += [(CachePolicy(eviction), True) for eviction in Eviction]
    with ProcessPoolExecutor() as workers:
        futures = {run: workers.submit(on_trace, Path(trace), *run) for run in runs if trace}
        on_the_trace = {run: future.result() for run, future in futures.items()}
        workloads = dict(zip(WORKLOADS, workers.map(on_workload, WORKLOADS), strict=True))
    return {"trace": on_the_trace, "workloads": workloads}


# Targets on the trace, from the smallest pool to the largest: 13%, 20%, 26% and 30%.
def report():
    results = measure(os.environ.get("TRACE"))
    return f"{_report_trace(results['trace'])}\n\n{_report_workloads(results['workloads'])}"


def _report_trace(runs):
    if not runs:
        return (
            "The conversation trace was left out: [get it](models.md#traces), "
            "and set `TRACE` to its path."
        )
    drawn = {each: outcomes for (each, replies), (outcomes, _) in runs.items() if not replies}
    draw(PLOT, "Kimi-K3 at TP 8, DCP 8, fp8\nMooncake's conversation trace, prompts only", drawn)
    rows = []
    for (policy, replies), (outcomes, seconds) in runs.items():
        rates = (f"{outcome.token_hit_rate:.1%}" for outcome in outcomes)
        rows.append([policy.label + ", replies stored" * replies, *rates, f"{seconds:.1f}"])
    headings = [
        "token hit rate",
        *(format_size(gib << 30) for gib in TRACE_POOLS_GIB),
        "CPU seconds per replay",
    ]
    return f"""\
![Token hit rate against pool size]({PLOT.name})

{markdown_table(headings, rows)}

`kvplug replay` of [Mooncake's conversation trace](models.md#traces) on Kimi-K3 at TP 8, DCP 8 and
fp8. A replay is deterministic, so each rate is from one run. The trace has no ids for replies, so
the last two rows store `end` points that can never hit; the other rows store prompts only."""


def _report_workloads(workloads):
    headings = ["workload", *(f"{model}, {count}" for model in PLANS for count in WORKLOAD_POOLS)]
    rows = [
        [name, *(f"{100 * ours:.1f} / {100 * lru:.1f}" for ours, lru in rates)]
        for name, rates in workloads.items()
    ]
    return f"""\
{markdown_table(headings, rows)}

Token hit rate in percent, kvplug / LRU, on seeded synthetic workloads of {WORKLOAD_REQUESTS:,}
requests (`benchmarks/workloads.py`). The number in a heading is the pool size, in conversations of
16,384 tokens. Llama has chunks of 1,024 tokens here."""


if __name__ == "__main__":
    print(report())
