"""`kvplug replay`: a trace's hit rate, for any model and pool size."""

import itertools
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from vllm_kvplug.cli import deployment as flag
from vllm_kvplug.cli.options import ChunkTokens, Json
from vllm_kvplug.cli.replay_plot import check_plot, draw
from vllm_kvplug.cli.terminal import printable, table
from vllm_kvplug.config.settings import Settings
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.flags import EngineFlags
from vllm_kvplug.models.plan import DeploymentPlan
from vllm_kvplug.models.policies import CachePolicy, Eviction, States, baselines
from vllm_kvplug.models.replay import MAX_POOL_BYTES, ReplayResult
from vllm_kvplug.models.replay import replay as replay_trace
from vllm_kvplug.models.trace import Turns, read_trace
from vllm_kvplug.sizes import format_size

_BETWEEN_SIZES = re.compile(r"(?<!\d),|,(?!\d{3}\s*[a-zA-Z])")
"""Any comma but a thousands separator, as in 1,024GiB."""


def replay(
    trace: Annotated[
        Path, typer.Argument(help="A trace in Mooncake's, AIPerf's or kv-cache-tester's format.")
    ],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=flag.MODEL_HELP)],
    pool_size: Annotated[
        list[str], typer.Option(metavar="SIZE", help="Pool sizes, repeated or comma-separated.")
    ],
    tp: flag.Tp = 1,
    dcp: flag.Dcp = 1,
    pp: flag.Pp = 1,
    kv_cache_dtype: flag.KvCacheDtype = "auto",
    block_size: flag.BlockSize = None,
    speculative_tokens: flag.SpeculativeTokens = 0,
    mamba_ssm_cache_dtype: flag.StateDtype = "auto",
    chunk_tokens: ChunkTokens = None,
    eviction: Annotated[Eviction, typer.Option(help="The eviction policy.")] = Eviction.DEFAULT,
    states: Annotated[States, typer.Option(help="Where states are kept.")] = States.RESUME_POINTS,
    replies: Annotated[
        bool, typer.Option("--replies", help="Store replies too. Only their own session hits them.")
    ] = False,
    trace_block_tokens: Annotated[int, typer.Option(metavar="N", help="Tokens per hash id.")] = 512,
    turns: Annotated[Turns, typer.Option(help="What a session's trace lines list.")] = Turns.AUTO,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw hit rate against pool size.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a trace through the pool's own lookup and eviction code, with no bytes moved.

    Example: kvplug replay trace.jsonl --model kimi-k3 --tp 8 --dcp 8 --pool-size 256GiB,1TiB
    """
    sizes_bytes = _read_sizes(pool_size)
    deployment = EngineFlags(
        tp, dcp, pp, kv_cache_dtype, block_size, speculative_tokens, mamba_ssm_cache_dtype
    )
    plan = DeploymentPlan.of(
        model, deployment, Settings.parse({"chunk_tokens": chunk_tokens}).chunk_tokens
    )
    chosen = CachePolicy(eviction, states)
    policies = [chosen]
    if plot is not None:
        check_plot(plot)
        policies += [each for each in baselines(bool(plan.model.state)) if each != chosen]
    requests = read_trace(trace, trace_block_tokens, replies=replies, turns=turns, warn=_warn)
    results: dict[CachePolicy, list[ReplayResult]] = {policy: [] for policy in policies}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for policy, size_bytes in itertools.product(policies, sizes_bytes):
            label = f"{policy.label}, {format_size(size_bytes)}"
            tracked = progress.track(requests, description=label)
            results[policy].append(replay_trace(tracked, plan, size_bytes, policy))
    if as_json:
        fields = [asdict(result) for result in results[chosen]]
        print(json.dumps(fields if len(fields) > 1 else fields[0]))
    else:
        _print_table(results[chosen])
    if plot is not None:
        parallelism = f"TP {tp}, DCP {dcp}, KV dtype {kv_cache_dtype}"
        draw(plot, f"{model} at {parallelism}\n{trace.name}", results)


def _warn(text: str) -> None:
    print(printable(f"kvplug: warning: {text}"), file=sys.stderr)


def _read_sizes(texts: Sequence[str]) -> list[int]:

    each = (size for text in texts for size in _BETWEEN_SIZES.split(text))
    sizes_bytes = [Settings.parse({"pool_size": size}).pool_size or 0 for size in each]
    if max(sizes_bytes) > MAX_POOL_BYTES:
        raise ConfigError(f"pool_size: replay's limit is {format_size(MAX_POOL_BYTES)}")
    return sizes_bytes


def _print_table(results: Sequence[ReplayResult]) -> None:
    first = results[0]
    kinds = [kind for kind in first.hit_tokens if any(each.hit_tokens[kind] for each in results)]
    headings = ("pool", "token hit rate", *(f"at {kind}" for kind in kinds), "written")
    rows = []
    for each in results:
        rates = each.token_hit_rate, *(each.hit_tokens[kind] / each.input_tokens for kind in kinds)
        percents = (f"{rate:.1%}" for rate in rates)
        rows.append((format_size(each.pool_bytes), *percents, format_size(each.bytes_written)))
    print(f"{first.requests:,} requests, {first.input_tokens:,} input tokens\n")
    Console().print(table(headings, rows, text_columns=0))
