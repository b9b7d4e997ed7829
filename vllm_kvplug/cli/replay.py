"""`kvplug replay`: a trace's hit rate, for any model and pool size."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_kvplug.cli import deployment as flag
from vllm_kvplug.cli.options import ChunkTokens, Json
from vllm_kvplug.cli.terminal import printable
from vllm_kvplug.errors import ConfigError
from vllm_kvplug.models.contenders import Contender, Eviction, States, rivals
from vllm_kvplug.models.trace import Request, Turns, read_trace

if TYPE_CHECKING:
    from vllm_kvplug.models.plan import Plan
    from vllm_kvplug.models.replay import Outcome

_BETWEEN_SIZES = re.compile(r"(?<!\d),|,(?!\d{3}\s*[a-zA-Z])")
"""Any comma but a thousands separator, as in 1,024GiB."""

Results = dict[Contender, list["Outcome"]]


def replay(
    trace: Annotated[
        Path, typer.Argument(help="In Mooncake's, AIPerf's or kv-cache-tester's format.")
    ],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=flag.MODEL_HELP)],
    pool_size: Annotated[
        list[str], typer.Option(metavar="SIZE", help="Repeat it, or list sizes with commas.")
    ],
    tp: flag.Tp = 1,
    dcp: flag.Dcp = 1,
    pp: flag.Pp = 1,
    kv_cache_dtype: flag.KvCacheDtype = "auto",
    block_size: flag.BlockSize = None,
    speculative_tokens: flag.SpeculativeTokens = 0,
    chunk_tokens: ChunkTokens = None,
    eviction: Annotated[Eviction, typer.Option(help="The pool's, or LRU.")] = Eviction.DEFAULT,
    states: Annotated[States, typer.Option(help="Where states are kept.")] = States.RESUME_POINTS,
    replies: Annotated[
        bool, typer.Option("--replies", help="Store replies too. They hit only within a session.")
    ] = False,
    trace_block_tokens: Annotated[int, typer.Option(metavar="N", help="Tokens a hash id.")] = 512,
    turns: Annotated[Turns, typer.Option(help="What a line with a session_id lists.")] = Turns.AUTO,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw hit rate against pool size.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a trace through the pool's own lookup and eviction code, with no bytes moved.

    Example: kvplug replay trace.jsonl --model kimi-k3 --tp 8 --dcp 8 --pool-size 256GiB,1TiB
    """
    from vllm_kvplug.cli.replay_plot import check_plot, draw
    from vllm_kvplug.config.settings import Settings
    from vllm_kvplug.models.plan import Plan
    from vllm_kvplug.models.sizing import EngineFlags

    sizes_bytes = _read_sizes(pool_size)
    deployment = EngineFlags(tp, dcp, pp, kv_cache_dtype, block_size, speculative_tokens)
    plan = Plan.of(model, deployment, Settings.parse({"chunk_tokens": chunk_tokens}).chunk_tokens)
    chosen = Contender(eviction, states)
    contenders = [chosen]
    if plot is not None:
        check_plot(plot)
        contenders += [rival for rival in rivals(bool(plan.model.state)) if rival != chosen]
    requests = read_trace(trace, trace_block_tokens, replies=replies, turns=turns, warn=_warn)
    results = _run(requests, plan, sizes_bytes, contenders)
    if as_json:
        fields = [asdict(outcome) for outcome in results[chosen]]
        print(json.dumps(fields if len(fields) > 1 else fields[0]))
    else:
        _print_table(results[chosen])
    if plot is not None:
        parallelism = f"TP {tp}, DCP {dcp}, KV dtype {kv_cache_dtype}"
        draw(plot, f"{model} at {parallelism}\n{trace.name}", results)


def _warn(text: str) -> None:
    print(printable(f"kvplug: warning: {text}"), file=sys.stderr)


def _read_sizes(texts: Sequence[str]) -> list[int]:
    from vllm_kvplug.config.settings import Settings
    from vllm_kvplug.models.replay import MAX_POOL_BYTES
    from vllm_kvplug.sizes import format_size

    each = (size for text in texts for size in _BETWEEN_SIZES.split(text))
    sizes_bytes = [Settings.parse({"pool_size": size}).pool_size or 0 for size in each]
    if max(sizes_bytes) > MAX_POOL_BYTES:
        raise ConfigError(f"pool_size: replay's limit is {format_size(MAX_POOL_BYTES)}")
    return sizes_bytes


def _run(
    requests: Sequence[Request],
    plan: "Plan",
    sizes_bytes: Sequence[int],
    contenders: Sequence[Contender],
) -> Results:
    from rich.console import Console
    from rich.progress import Progress

    from vllm_kvplug.models import replay

    console = Console(stderr=True)
    total = len(requests) * len(sizes_bytes) * len(contenders)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Replaying", total=total)

        def tracked() -> Iterator[Request]:
            for request in requests:
                yield request
                progress.advance(task)

        return {
            contender: [replay.replay(tracked(), plan, size, contender) for size in sizes_bytes]
            for contender in contenders
        }


def _print_table(outcomes: "Sequence[Outcome]") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from vllm_kvplug.sizes import format_size

    first = outcomes[0]
    kinds = [kind for kind in first.hit_tokens if any(o.hit_tokens[kind] for o in outcomes)]
    headings = ("pool", "token hit rate", *(f"at {kind}" for kind in kinds), "written")
    table = Table(*(Column(text, justify="right") for text in headings), box=None, pad_edge=False)
    for outcome in outcomes:
        table.add_row(
            format_size(outcome.pool_bytes),
            f"{outcome.token_hit_rate:.1%}",
            *(f"{outcome.hit_tokens[kind] / outcome.input_tokens:.1%}" for kind in kinds),
            format_size(outcome.bytes_written),
        )
    print(f"{first.requests:,} requests, {first.input_tokens:,} input tokens\n")
    Console().print(table)
